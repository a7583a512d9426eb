"""Makes two slides, checks pixels, and times gpuarrays beside the peers that are installed."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from dask.system import CPU_COUNT

from benchmarks import cucim_dask, host_peers, nvtiff, operations, ours, slides
from benchmarks.jobs import JOBS
from benchmarks.timing import UnavailableError, isolated, row

GAUSSIAN_BUDGET = 4_000_000_000
LARGEST_ERROR = 1e-5

READERS = {
    "gpu": ("gpuarrays, GPU, with sum", partial(ours.read, device="cuda", summed=True)),
    "nvtiff": ("nvTIFF", nvtiff.nvtiff),
    "cpu-sum": ("gpuarrays, CPU, with sum", partial(ours.read, device="cpu", summed=True)),
    "cpu": ("gpuarrays, CPU", partial(ours.read, device="cpu", summed=False)),
    "cpu-cluster": ("gpuarrays, CPU, on ga.cluster()", ours.read_on_cpu_workers),
    "cucim": (f"cuCIM, {CPU_COUNT} processes", host_peers.cucim),
    "openslide": (f"OpenSlide, {CPU_COUNT} processes", host_peers.openslide),
}


def compare_readers(keys: list[str], mosaics: dict[str, slides.Mosaic]) -> bool:
    """Prints the table, and returns whether all ran and gpuarrays was exact."""
    passed = True
    row(["Reader", *(f"{name}, GPix/s" for name in mosaics), "Largest difference"], header=True)
    for key in keys:
        label, measure = READERS[key]
        try:
            results = [isolated(measure, mosaic) for mosaic in mosaics.values()]
        except (ImportError, UnavailableError) as reason:
            row([label, *("" for _ in mosaics), f"not run: {reason}"])
        except Exception as error:
            row([label, *("" for _ in mosaics), f"failed: {error!r}"])
            passed = False
        else:
            differences = [result.difference for result in results]
            row([label, *(f"{r.value:.3g}" for r in results), "; ".join(map(str, differences))])
            passed &= not label.startswith("gpuarrays") or not any(differences)
    return passed


def compare_operations(keys: list[str], mosaic: slides.Mosaic, peers: bool) -> bool:
    """Prints the tables, and returns whether gpuarrays was right and kept to the budgets."""
    measured = []
    row(["Job", "gpuarrays, GPix/s", "Relative error", "cuCIM and dask, GPix/s"], header=True)
    for key in keys:
        measured.append(figures := isolated(operations.ours, key, mosaic))
        try:
            peer = f"{isolated(cucim_dask.rate, key, mosaic):.3g}" if peers else ""
        except (ImportError, UnavailableError):
            peer = "not run"
        except Exception as error:
            peer = f"failed: {error!r}"
        row([JOBS[key].title, f"{figures.rate:.3g}", f"{figures.error:.1g}", peer])

    half_the_spectrum = JOBS["fft"].part(mosaic).size ** 2 * 2
    budgets = {"gaussian": GAUSSIAN_BUDGET, "fft": half_the_spectrum}
    row(["Job", "Budget, GB", "Peak, GB", "GPix/s", "Relative error"], header=True)
    kept = True
    for key in filter(budgets.get, keys):
        try:
            measured.append(
                figures := isolated(operations.within_budget, key, mosaic, budgets[key])
            )
        except UnavailableError as reason:
            row([JOBS[key].title, "", "", "", f"not run: {reason}"])
            continue
        kept &= figures.peak <= budgets[key]
        numbers = (budgets[key] / 1e9, figures.peak / 1e9, figures.rate)
        row([JOBS[key].title, *(f"{number:.3g}" for number in numbers), f"{figures.error:.1g}"])
    return kept and all(figures.error < LARGEST_ERROR for figures in measured)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("source", nargs="?", type=Path, help="a small slide of JPEG tiles; by default, generated")
    add("--size", type=int, default=61_440, help="the slides' edge in pixels")
    add("--readers", nargs="*", choices=READERS, default=list(READERS))
    add("--operations", nargs="*", choices=JOBS, default=list(JOBS))
    add("--no-peers", action="store_true", help="time the operations without cuCIM and dask")
    add(
        "--job",
        nargs="*",
        choices=["scanner", "ycbcr"],
        default=[],
        help="slides on which to run the README's job, which writes 16 bytes a pixel",
    )
    add("--scratch", type=Path, help="where to make the temporary folder")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder = Path(scratch)
        mosaics = slides.both(options.source, folder, options.size)
        subprocess.run([sys.executable, "-m", "gpuarrays", "doctor", mosaics["scanner"].path])
        for name, mosaic in mosaics.items():
            print(f"{name}: {mosaic.size:,} px square, {mosaic.path.stat().st_size / 1e6:.0f} MB")
        seconds = isolated(ours.graph_seconds, folder)
        print(f"Opening a 200,000 x 100,000 slide and building a filter's graph: {seconds:.2f} s")
        passed = not options.readers or compare_readers(options.readers, mosaics)
        if options.operations:
            passed &= compare_operations(
                options.operations, mosaics["scanner"], not options.no_peers
            )
        for index, name in enumerate(options.job):
            figures = isolated(ours.main_job, mosaics[name], folder)
            if index == 0:
                row(["Main job", *figures], header=True)
            row([name, *(f"{figure:.3g}" for figure in figures.values())])
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
