"""Prints the table of docs/performance.md: gpuarrays beside its peers and the hardware's limits."""

import argparse
import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from benchmarks import chart, machine, slides
from benchmarks.processes import FailedError, Process
from benchmarks.report import COLUMNS, Figure, Line, Report
from benchmarks.rows import ROWS, Entry, Row, possible
from benchmarks.slides import Mosaic
from benchmarks.timing import Result, UnavailableError, bring_into_cache, row
from gpuarrays.runtime.gpus import why_no_gpu

_REHEARSED_EDGE = 1920


def _run(entry: Entry, mosaic: Mosaic) -> Result:
    """Afterwards, the GPU's memory is left to the next library."""
    result = entry.measure(mosaic)
    if entry.process.endswith("GPU") and not why_no_gpu():
        import cupy

        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
    return result


def measure(entry: Entry, mosaic: Mosaic, process: Process) -> Figure:
    part, start = mosaic.corner(entry.square or mosaic.size), time.perf_counter()
    bring_into_cache(mosaic.path)
    figure = Figure(entry.name, entry.role)
    try:
        result = process(_run, entry, part)
    except UnavailableError as reason:
        figure = replace(figure, note=f"not run: {reason}")
    except FailedError as reason:
        figure = replace(figure, note=f"failed: {reason}")
    else:
        note = f"{part.size:,} px" if part.size < mosaic.size else result.note
        figure = replace(figure, value=result.value, difference=result.difference, note=note)
    return replace(figure, seconds=round(time.perf_counter() - start, 1))


def is_right(figure: Figure, tolerance: float) -> bool:
    """Only gpuarrays has to be."""
    if figure.role != "ours":
        return True
    return (
        figure.note.startswith("not run")
        if figure.value is None
        else figure.difference <= tolerance
    )


def rehearse(rows: list[Row], mosaic: Mosaic, processes: dict[str, Process]) -> None:
    """All processes import and compile at once, and are idle before anything is timed."""
    compiling = [e for each in rows if each.compiles for e in each.entries if e.role != "limit"]

    def prepare(name: str) -> None:
        with suppress(FailedError, UnavailableError):
            processes[name](int)
            for entry in compiling:
                if entry.process == name and name.endswith("GPU"):
                    processes[name](_run, entry, mosaic.corner(_REHEARSED_EDGE))

    with ThreadPoolExecutor(len(processes)) as pool:
        list(pool.map(prepare, processes))


def _about(named: tuple[str, Mosaic]) -> str:
    name, mosaic = named
    return f"{name} {mosaic.size:,} px square, {mosaic.path.stat().st_size / 1e6:.0f} MB"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.table", description=__doc__)
    slides.add_arguments(parser, 61_440, jpeg2000=True)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--no-peers", action="store_true", help="measure only gpuarrays and the limits")
    add("--json", type=Path, metavar="FILE", help="save the figures, after each row")
    add("--chart", type=Path, metavar="FILE", help="draw them as SVG")
    add("--patience", type=float, default=90, help="seconds that one measurement may take")
    options = parser.parse_args()
    if not possible(options):
        parser.error("these rows need --jpeg2000")
    return options


def main() -> int:
    options, start, passed = _options(), time.perf_counter(), True
    rows = [ROWS[key] for key in possible(options)]
    if options.no_peers:
        rows = [replace(r, entries=tuple(e for e in r.entries if e.role != "peer")) for r in rows]
    with ExitStack() as stack:
        names = {entry.process for each in rows for entry in each.entries}
        processes = {n: stack.enter_context(closing(Process(options.patience))) for n in names}
        mosaics = stack.enter_context(slides.from_arguments(options, {r.slide for r in rows}))
        report = Report(machine.describe() | {"Slides": "; ".join(map(_about, mosaics.items()))})
        print(*(f"- {key}: {text}" for key, text in report.setting.items()), sep="\n", flush=True)
        rehearse(rows, mosaics["scanner"], processes)

        row(COLUMNS, header=True)
        known: dict[tuple[Entry, str], Figure] = {}
        for each in rows:
            for entry in each.entries:
                if (entry, each.slide) not in known:
                    known[entry, each.slide] = measure(
                        entry, mosaics[each.slide], processes[entry.process]
                    )
            line = Line(each.title, each.unit, [known[e, each.slide] for e in each.entries])
            row(line.cells())
            passed &= all(is_right(figure, each.tolerance) for figure in line.figures)
            report.lines.append(line)
            if options.json:
                report.save(options.json)
    if options.chart:
        options.chart.write_text(chart.draw(report))
    print(f"\nThis took {time.perf_counter() - start:.0f} s.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
