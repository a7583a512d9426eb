"""How everything is timed and checked."""

import ctypes
import itertools
import mmap
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

import gpuarrays as ga
from benchmarks.harness.slides import Mosaic
from gpuarrays.runtime.gpus import why_no_gpu

CHECKED_EDGE = 1920
"""Peers are compared with libjpeg-turbo on a corner of this size."""
_MOST_REPEATS = 9

Box = tuple[int, int, int, int]
"""x, y, width and height."""


class UnavailableError(Exception):
    """The reader cannot run on this machine."""


@dataclass(frozen=True)
class Result:
    value: float
    """GPix/s, unless the function says otherwise. A pixel is all three channels."""
    difference: float | None = None
    """The largest one from libjpeg-turbo, or from SciPy on its pixels."""
    note: str = ""
    failed: bool = False
    """Whether it failed a check other than that of its values."""


def require_gpu() -> None:
    if reason := why_no_gpu():
        raise UnavailableError(reason)


def host_memory(field: str = "VmRSS") -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def peak_memory() -> int:
    """This process's, on the host. `getrusage` would give its parent's, if that is higher."""
    return host_memory("VmHWM")


@contextmanager
def gpu_peak() -> Iterator[Callable[[], int]]:
    """Gives a function for the most memory that CuPy held in here, its cache included."""
    import cupy

    pool, allocator, sizes = cupy.get_default_memory_pool(), cupy.cuda.get_allocator(), {0}

    def allocate(size: int) -> Any:
        memory = allocator(size)
        sizes.add(pool.total_bytes())
        return memory

    pool.free_all_blocks()
    cupy.cuda.set_allocator(allocate)
    try:
        yield partial(max, sizes)
    finally:
        cupy.cuda.set_allocator(allocator)


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def cached_share(path: Path) -> float:
    """How much of a file is in the page cache."""
    mapped = np.memmap(path, np.uint8, "r")
    pages = np.empty(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mincore(mapped.ctypes, ctypes.c_size_t(mapped.size), pages.ctypes):
        raise OSError(ctypes.get_errno(), f"mincore fails on {path}")
    return float((pages & 1).mean())


def drop_from_cache(path: Path) -> None:
    """The kernel keeps the pages of a file in tmpfs, and those that are mapped, without a word."""
    ga.filesystem.discard_page_cache(path)
    if (share := cached_share(path)) > 0.01:
        raise UnavailableError(f"the page cache keeps {share:.0%} of the file")


def bring_into_cache(path: Path) -> None:
    if cached_share(path) < 1:
        with path.open("rb", buffering=0) as file:
            buffer = bytearray(16 << 20)
            while file.readinto(buffer):
                pass


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_seconds(
    run: Callable[[], object],
    repeats: int,
    before: Callable[[], object] = lambda: None,
    *,
    warm: bool = False,
) -> float:
    """After one run that is not timed, unless it is `warm` already. Nor is `before` timed."""
    times = []
    for _ in range(repeats + (not warm)):
        before()
        times.append(_seconds(run))
    return statistics.median(times[-repeats:])


def brief_seconds(run: Callable[[], Any], allowance: float) -> tuple[float, Any]:
    """The median of the warm runs that start within `allowance` seconds, and the last result."""
    result, times = run(), []
    while sum(times) <= allowance and len(times) < _MOST_REPEATS:
        del result
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def best_seconds(variants: Sequence[Callable[[], object]], repeats: int) -> float:
    """Try each of a peer's settings once, warm, and then time the fastest."""
    variants[-1]()
    best = min(variants, key=_seconds)
    return statistics.median(_seconds(best) for _ in range(repeats))


def cold_rate(path: Path, variants: Sequence[Callable[[], object]]) -> float:
    """GB/s of the fastest way to read all of a file that is not in the page cache."""
    drop = partial(drop_from_cache, path)
    seconds = min(median_seconds(run, 3, drop, warm=True) for run in variants)
    return path.stat().st_size / seconds / 1e9


def median_milliseconds(read: Callable[[Box], object], boxes: Sequence[Box]) -> float:
    """Of reading each region once, after a tenth of them that are not timed."""
    times = [_seconds(partial(read, box)) for box in boxes]
    return 1e3 * statistics.median(times[len(times) // 10 :])


def random_boxes(mosaic: Mosaic, edge: int, count: int) -> list[Box]:
    """The same for every reader, and not aligned with tiles."""
    edge = min(edge, mosaic.size)
    corners = np.random.default_rng(0).integers(0, mosaic.size - edge + 1, (count, 2))
    return [(x, y, edge, edge) for x, y in corners.tolist()]


def check_sum(found: float, expected: int, tolerance: float = 0) -> None:
    """The tolerance is relative."""
    if not abs(found - expected) <= tolerance * expected:
        raise AssertionError(f"the sum is {found}, not {expected}")


def largest_difference(mosaic: Mosaic, boxes: Iterable[Box], regions: Iterable[Any]) -> int:
    """Over as many boxes as there are regions."""
    return max(
        int(abs(mosaic.expected(range(y, y + h), range(x, x + w)).astype("i2") - region).max())
        for (x, y, w, h), region in zip(boxes, regions, strict=False)
    )


def corner_difference(mosaic: Mosaic, corner: Any) -> int:
    edge = min(CHECKED_EDGE, mosaic.size)
    expected = mosaic.expected(range(edge), range(edge)).astype(int)
    return int(abs(np.asarray(corner)[:edge, :edge, :3] - expected).max())


def whole_difference(pattern: Any, found: Any) -> int:
    """The largest one from a pattern that repeats. Both are (page, y, x, sample)."""
    _, height, width, _ = pattern.shape

    def difference(corner: tuple[int, int]) -> int:
        part = found[:, corner[0] : corner[0] + height, corner[1] : corner[1] + width]
        expected = pattern[:, : part.shape[1], : part.shape[2]]
        return 0 if np.array_equal(part, expected) else int(abs(part - expected.astype("i4")).max())

    corners = itertools.product(range(0, found.shape[1], height), range(0, found.shape[2], width))
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        return max(pool.map(difference, corners))


def squares(size: int, edge: int) -> list[Box]:
    """Regions that cover a square."""
    starts = range(0, size, edge)
    return [(x, y, min(edge, size - x), min(edge, size - y)) for y in starts for x in starts]
