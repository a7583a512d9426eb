"""Times reading and filtering, beside the peers and the limits of the hardware."""

import argparse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.harness import limits, ours, slides, starting
from benchmarks.harness.jobs import JOBS
from benchmarks.harness.processes import FailedError, Process, attempt, leave_gpu_memory
from benchmarks.harness.records import Figure, Role
from benchmarks.harness.slides import JPEG2000, Mosaic
from benchmarks.harness.tables import COMPARISON
from benchmarks.harness.timing import Box, Result, UnavailableError, bring_into_cache, random_boxes
from benchmarks.peers import cucim_dask, host, nvjpeg2k, nvtiff
from benchmarks.suites import patches

REGION_EDGE = 1024
BATCH = 2048
BUDGET = 8_000_000_000
"""What a card of 16 GB has by default."""
_REHEARSED_EDGE = 1920


@dataclass(frozen=True)
class Entry:
    name: str
    role: Role
    process: str
    """Entries that name the same one share it. The name of one that uses the GPU ends in "GPU"."""
    measure: Callable[[Mosaic], Result]
    square: int | None = None
    """A slow reader gets no more than the top left square of this edge."""


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    entries: tuple[Entry, ...]
    slide: str = "scanner"
    tolerance: float = 0
    """The largest difference that gpuarrays may have, in grey levels."""
    compiles: bool = False
    """Whether its entries need kernels of CuPy's that take seconds to compile."""


def regions(mosaic: Mosaic) -> list[Box]:
    return random_boxes(mosaic, REGION_EDGE, 220)


def _on_regions(measure: Callable[[Mosaic, list[Box]], Result], mosaic: Mosaic) -> Result:
    return measure(mosaic, regions(mosaic))


def _patches_limit(mosaic: Mosaic) -> Result:
    return limits.fetch_patches(mosaic, patches.boxes_of(mosaic, BATCH))


_ours = partial(Entry, "gpuarrays", "ours", "our GPU")
_libvips_gaussian = partial(partial, host.libvips_gaussian)


def _limit(name: str, measure: Callable[[Mosaic], Result]) -> Entry:
    return Entry(name, "limit", "our GPU", measure)


def _within_budget(entry: Entry) -> tuple[Entry]:
    return (replace(entry, measure=partial(ours.within_budget, entry.measure, BUDGET)),)


_PAGE_CACHE = _limit("page cache", limits.fetch_slide)
_CUCIM_READ = Entry("cuCIM", "peer", "cuCIM", host.cucim, 30_720)
_CUCIM_JPEG2000 = replace(_CUCIM_READ, square=15_360)
_OUR_SUM = _ours(partial(ours.read, device="cuda", summed=True))
_SUM = (
    _OUR_SUM,
    Entry("nvTIFF", "peer", "nvTIFF's GPU", nvtiff.nvtiff, 30_720),
    _CUCIM_READ,
    _PAGE_CACHE,
    _limit("GPU memory", partial(limits.device_memory, traffic=limits.SUM_TRAFFIC)),
)
_JPEG2000 = (
    _OUR_SUM,
    Entry("nvJPEG2000", "peer", "nvJPEG2000's GPU", nvjpeg2k.direct, 7680),
    Entry("nvImageCodec", "peer", "nvImageCodec's GPU", nvjpeg2k.nvimagecodec, 7680),
    _CUCIM_JPEG2000,
    _PAGE_CACHE,
)
_GAUSSIAN = (
    _ours(partial(ours.gaussian, device="cuda")),
    Entry("cuCIM and dask", "peer", "cuCIM's GPU", cucim_dask.gaussian, 30_720),
    _PAGE_CACHE,
    _limit("GPU memory", partial(limits.device_memory, traffic=limits.GAUSSIAN_TRAFFIC)),
)
_PATCHES = (
    _ours(partial(patches.ours, "loader", "cuda", batch=BATCH, batches=32)),
    Entry(
        "nvTIFF", "peer", "nvTIFF's GPU", partial(patches.nvtiff_batched, batch=BATCH, batches=4)
    ),
    Entry(
        "cuCIM, processes",
        "peer",
        "cuCIM",
        partial(patches.cucim_processes, batch=BATCH, batches=2),
    ),
    Entry(
        "cuCIM, batched",
        "peer",
        "cuCIM's GPU",
        partial(patches.cucim_batched, batch=BATCH, batches=2),
    ),
    _limit("page cache", _patches_limit),
)
_REGION = (
    _ours(partial(_on_regions, ours.region)),
    Entry("nvTIFF", "peer", "nvTIFF's GPU", partial(_on_regions, nvtiff.region)),
    Entry("cuCIM", "peer", "cuCIM's GPU", partial(_on_regions, cucim_dask.region)),
    _limit("pread and upload", partial(_on_regions, limits.fetch_region)),
)
_COLD = (
    # A virtual disk may cache or ration, so the limit goes first and meets it at its freshest.
    _limit("O_DIRECT", limits.disk),
    _ours(ours.cold),
    Entry("nvTIFF", "peer", "nvTIFF's GPU", nvtiff.cold),
    Entry("cuCIM", "peer", "cuCIM", host.cucim_cold),
)
_START = (
    _ours(starting.ours),
    Entry("cuCIM", "peer", "our GPU", starting.cucim),
    _limit("CuPy alone", starting.bare),
)
_UNCACHED = (
    _ours(starting.ours_uncached),
    Entry("cuCIM and CuPy", "peer", "our GPU", starting.cucim_uncached, 7680),
)
_CPU_READ = (
    Entry("gpuarrays", "ours", "our CPU", partial(ours.read, device="cpu", summed=False), 30_720),
    _CUCIM_READ,
    Entry("libvips", "peer", "libvips", host.libvips, 15_360),
)
_CPU_JPEG2000 = (replace(_CPU_READ[0], square=15_360), _CUCIM_JPEG2000)
_CPU_GAUSSIAN = (
    Entry("gpuarrays", "ours", "our CPU", partial(ours.gaussian, device="cpu"), 15_360),
    Entry("cuCIM and SciPy", "peer", "cuCIM", host.cucim_gaussian, 7680),
    Entry("libvips in float", "peer", "libvips", _libvips_gaussian(smoothing="float"), 7680),
    Entry("libvips in 8 bits", "peer", "libvips", _libvips_gaussian(smoothing="default"), 15_360),
)
_SMOOTH, _FLOAT_ERROR = JOBS["gaussian"].title, 1e-3

ROWS = {
    "scanner": Row("Read and sum, scanner", "GPix/s", _SUM, compiles=True),
    "scanner-budget": Row("Read and sum within 8 GB", "GPix/s", _within_budget(_OUR_SUM)),
    "tissue": Row("Read and sum, tissue", "GPix/s", _SUM, slide="tissue"),
    "ycbcr": Row("Read and sum, ycbcr", "GPix/s", _SUM, slide="ycbcr"),
    "jpeg2000": Row("Read and sum, JPEG 2000", "GPix/s", _JPEG2000, slide="jpeg2000"),
    "jpeg2000-distinct": Row(
        "The same, with distinct tiles", "GPix/s", (_OUR_SUM,), slide="jpeg2000-distinct"
    ),
    "gaussian": Row(_SMOOTH, "GPix/s", _GAUSSIAN, tolerance=_FLOAT_ERROR, compiles=True),
    "gaussian-budget": Row(
        "Gaussian within 8 GB", "GPix/s", _within_budget(_GAUSSIAN[0]), tolerance=_FLOAT_ERROR
    ),
    "gaussian-tissue": Row("Gaussian, tissue", "GPix/s", _GAUSSIAN, "tissue", _FLOAT_ERROR),
    "patches": Row(f"Random {patches.EDGE} px patches, {BATCH:,} a batch", "patches/s", _PATCHES),
    "region": Row(f"One {REGION_EDGE:,} px `read_region`", "ms", _REGION),
    "cold": Row("Cold read, page cache dropped", "GB/s", _COLD),
    "start": Row("New process to first block, kernels cached", "s", _START),
    "uncached": Row("First read and sum, no kernels cached", "s", _UNCACHED),
    "cpu-read": Row("CPU: read", "GPix/s", _CPU_READ),
    "cpu-jpeg2000": Row("CPU: read JPEG 2000", "GPix/s", _CPU_JPEG2000, slide="jpeg2000"),
    "cpu-gaussian": Row(f"CPU: {_SMOOTH}", "GPix/s", _CPU_GAUSSIAN, tolerance=_FLOAT_ERROR),
}


def possible(options: argparse.Namespace) -> list[str]:
    """Those of ``--rows`` whose slide has a source."""
    sources = dict.fromkeys(JPEG2000, "jpeg2000") | {"tissue": "tissue"}
    needs = {key: sources.get(ROWS[key].slide) for key in options.rows}
    keys = [key for key, option in needs.items() if not option or getattr(options, option)]
    if not keys:
        raise SystemExit(f"these rows need --{needs[options.rows[0]]}")
    return keys


def _run(entry: Entry, mosaic: Mosaic) -> Result:
    """Afterwards, the GPU's memory is left to the next library."""
    result = entry.measure(mosaic)
    if entry.process.endswith("GPU"):
        leave_gpu_memory()
    return result


def _import() -> None:
    """A process has to import this module to call this."""


def rehearse(rows: list[Row], mosaic: Mosaic, processes: dict[str, Process]) -> None:
    """All processes import and compile at once, and are idle before anything is timed."""
    compiling = [e for each in rows if each.compiles for e in each.entries if e.role != "limit"]

    def prepare(name: str) -> None:
        with suppress(FailedError, UnavailableError):
            processes[name](_import)
            for entry in compiling:
                if entry.process == name and name.endswith("GPU"):
                    processes[name](_run, entry, mosaic.corner(_REHEARSED_EDGE))

    with ThreadPoolExecutor(len(processes)) as pool:
        list(pool.map(prepare, processes))


def measure(row: Row, entry: Entry, mosaic: Mosaic, process: Process) -> Figure:
    part = mosaic.corner(entry.square or mosaic.size)
    bring_into_cache(mosaic.path)
    note = f"{part.size:,} px" if part.size < mosaic.size else ""
    figure = Figure(COMPARISON, row.title, entry.name, row.unit, role=entry.role, note=note)
    return attempt(figure, partial(process, _run, entry, part), row.tolerance)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 61_440, others=True)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--no-peers", action="store_true", help="leave out the other libraries")
    add("--no-limits", action="store_true", help="leave out the limits of the hardware")
    add("--patience", type=float, default=90, help="seconds that one measurement may take")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    wanted = {"ours": True, "peer": not options.no_peers, "limit": not options.no_limits}
    rows = [ROWS[key] for key in possible(options)]
    rows = [replace(r, entries=tuple(e for e in r.entries if wanted[e.role])) for r in rows]
    with ExitStack() as stack:
        names = {entry.process for row in rows for entry in row.entries}
        processes = {n: stack.enter_context(closing(Process(options.patience))) for n in names}
        mosaics = slides.from_arguments(options, scratch, {row.slide for row in rows})
        yield from slides.sizes(mosaics)
        rehearse(rows, mosaics["scanner"], processes)

        known: dict[tuple[Entry, str], Figure] = {}  # Some rows share an entry.
        for row in rows:
            for entry in row.entries:
                if (entry, row.slide) not in known:
                    process = processes[entry.process]
                    known[entry, row.slide] = measure(row, entry, mosaics[row.slide], process)
                yield replace(known[entry, row.slide], row=row.title)
