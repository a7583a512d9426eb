"""What the hardware delivers when nothing is decoded."""

import functools
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from dask.system import CPU_COUNT

from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import (
    Box,
    Result,
    UnavailableError,
    best_seconds,
    drop_from_cache,
    median_milliseconds,
    median_seconds,
    require_gpu,
)

SUM_TRAFFIC = 3 + 3
"""Bytes for each pixel that the GPU's memory has to move: the block is written, and read."""
GAUSSIAN_TRAFFIC = SUM_TRAFFIC + 12 + 12
"""The same, and a float32 block that is written and read."""

_REQUEST = 4 << 20
_COPIED = 1 << 30
_DISK_THREADS = (1, 4, 16, 64)


def _cupy() -> Any:
    require_gpu()
    import cupy

    return cupy


def _pinned(shape: int | tuple[int, ...]) -> Any:
    require_gpu()
    import cupyx

    return cupyx.empty_pinned(shape, np.uint8)


def _read_file(pool: ThreadPoolExecutor, path: Path, flags: int, buffers: Sequence[Any]) -> None:
    """With a thread for each buffer, and each takes the next request."""
    size = path.stat().st_size
    offsets, fd = iter(range(0, size, _REQUEST)), os.open(path, os.O_RDONLY | flags)
    try:
        counts = pool.map(lambda into: sum(os.preadv(fd, [into], at) for at in offsets), buffers)
        if (count := sum(counts)) != size:
            raise OSError(f"{path} gave {count} bytes of {size}")
    finally:
        os.close(fd)


@functools.cache
def page_cache_rate(path: Path) -> float:
    """Bytes a second into pinned memory, on the best number of threads."""
    buffers = list(_pinned((CPU_COUNT, _REQUEST)))
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        counts = sorted({max(1, CPU_COUNT // 2), CPU_COUNT})
        variants = [partial(_read_file, pool, path, 0, buffers[:n]) for n in counts]
        return path.stat().st_size / best_seconds(variants, repeats=5)


def _copy_rate(copy: Callable[[], object], size: int) -> float:
    device = _cupy().cuda.Device()
    return size / median_seconds(lambda: (copy(), device.synchronize()), repeats=5)


@functools.cache
def upload_rate() -> float:
    """Bytes a second from pinned memory to the GPU."""
    pinned = _pinned(_COPIED // 8)
    return _copy_rate(partial(_cupy().empty(pinned.size, np.uint8).set, pinned), pinned.size)


@functools.cache
def device_rate() -> float:
    """Bytes a second that a copy on the GPU reads and writes together."""
    source, target = _cupy().empty((2, 4 * _COPIED), np.uint8)
    copy = partial(target.data.copy_from_device, source.data, source.size)
    return _copy_rate(copy, 2 * source.size)


def stored_bytes(mosaic: Mosaic, groups: Sequence[Sequence[Box]]) -> list[int]:
    """Of the distinct tiles under each group of regions."""
    with tifffile.TiffFile(mosaic.path) as tiff:
        page = tiff.pages.first
        lengths, edge = np.reshape(page.databytecounts, page.chunked[:2]), page.tilewidth
    totals = []
    for boxes in groups:
        needed = np.zeros(lengths.shape, bool)
        for x, y, w, h in boxes:
            needed[y // edge : -(-(y + h) // edge), x // edge : -(-(x + w) // edge)] = True
        totals.append(int(lengths[needed].sum()))
    return totals


def fetch_rate(path: Path) -> float:
    """Bytes a second from the page cache to the GPU, if the two copies overlap perfectly."""
    return min(page_cache_rate(path), upload_rate())


def _fetching(mosaic: Mosaic, units_per_byte: float) -> Result:
    note = (
        f"{page_cache_rate(mosaic.path) / 1e9:.3g} GB/s, then {upload_rate() / 1e9:.3g} to the GPU"
    )
    return Result(units_per_byte * fetch_rate(mosaic.path), note=note)


def fetch_slide(mosaic: Mosaic) -> Result:
    return _fetching(mosaic, mosaic.size**2 / 1e9 / mosaic.path.stat().st_size)


def fetch_patches(mosaic: Mosaic, batch: list[Box]) -> Result:
    """Patches a second."""
    return _fetching(mosaic, len(batch) / stored_bytes(mosaic, [batch])[0])


def fetch_region(mosaic: Mosaic, boxes: list[Box]) -> Result:
    """Milliseconds for one pread of as many bytes as a region's tiles have, and their upload."""
    cupy, size = _cupy(), mosaic.path.stat().st_size
    lengths = dict(zip(boxes, stored_bytes(mosaic, [[box] for box in boxes]), strict=True))
    pinned = _pinned(max(lengths.values()))
    out, device = cupy.empty(pinned.size, np.uint8), cupy.cuda.Device()
    with mosaic.path.open("rb", buffering=0) as file:

        def fetch(box: Box) -> None:
            length = lengths[box]
            os.preadv(file.fileno(), [pinned[:length]], (size - length) * box[1] // mosaic.size)
            out[:length].set(pinned[:length])
            device.synchronize()

        return Result(median_milliseconds(fetch, boxes))


def device_memory(mosaic: Mosaic, traffic: int) -> Result:
    return Result(device_rate() / traffic / 1e9, note=f"{device_rate() / 1e9:,.0f} GB/s")


def disk(mosaic: Mosaic) -> Result:
    """GB/s with O_DIRECT. Each number of threads is tried once, and the best is timed again."""
    path, most = mosaic.path, max(_DISK_THREADS)
    drop_from_cache(path)
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError as error:
        raise UnavailableError("the file system has no O_DIRECT") from error
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    buffers = [mmap.mmap(-1, _REQUEST, flags) for _ in range(most)]
    with ThreadPoolExecutor(most) as pool:

        def seconds(threads: int, repeats: int = 1) -> float:
            run = partial(_read_file, pool, path, os.O_DIRECT, buffers[:threads])
            return median_seconds(run, repeats, warm=True)

        best = min(_DISK_THREADS, key=seconds)
        return Result(path.stat().st_size / seconds(best, 3) / 1e9, note=f"{best} at once")
