"""The analysis jobs as they are written without gpuarrays: cuCIM, CuPy and dask's `map_overlap`."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.system import CPU_COUNT

from benchmarks.harness.jobs import JOBS, SIGMA, THRESHOLD, checked_box, smoothing_error
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import (
    Box,
    Result,
    UnavailableError,
    best_seconds,
    largest_difference,
    median_milliseconds,
    require_gpu,
)

_BLOCK_EDGES = (3840, 7680)
_LARGEST = 30_720


def _level(path: str, size: int, edge: int) -> da.Array:
    """cuCIM decodes on the CPU, which is faster than its GPU reader."""
    import cupy
    from cucim import CuImage

    image = CuImage(path)

    def read(block_info: Any = None) -> Any:
        (top, bottom), (left, right), _ = block_info[None]["array-location"]
        region = image.read_region((left, top), (right - left, bottom - top), 0)
        return cupy.asarray(np.asarray(region))

    chunks = da.core.normalize_chunks((edge, edge, 3), (size, size, 3))
    return da.map_blocks(read, chunks=chunks, meta=cupy.empty((0, 0, 0), "u1"))


def _smoothed(level: da.Array) -> da.Array:
    from cucim.skimage.filters import gaussian

    options = {"sigma": SIGMA, "channel_axis": -1, "mode": "reflect", "preserve_range": True}
    depth, meta = (4 * SIGMA, 4 * SIGMA, 0), level._meta.astype("f4")
    smooth = level.map_overlap(partial(gaussian, **options), depth, "none", meta=meta)
    # CuPy sums the trimmed views far more slowly than copies of them.
    return smooth.map_blocks(lambda block: block.copy(), meta=smooth._meta)


def _histogram(level: da.Array) -> Any:
    import cupy

    def count(block: Any) -> Any:
        channels = (cupy.bincount(block[..., c].ravel(), minlength=256) for c in range(3))
        return cupy.stack(list(channels))[None, None]

    meta = cupy.empty((0,) * 4, int)
    return level.map_blocks(count, chunks=(1, 1, 3, 256), new_axis=3, meta=meta).sum(axis=(0, 1))


def _stain(level: da.Array) -> Any:
    from cucim.skimage.color import rgb2hed
    from cucim.skimage.filters import gaussian

    def smooth(block: Any) -> Any:
        return gaussian(rgb2hed(block)[..., 0], sigma=SIGMA, mode="reflect")[..., None]

    depth = {0: 4 * SIGMA, 1: 4 * SIGMA}
    wide = da.overlap.overlap(level, depth, "none")
    meta = level._meta.astype("f4")
    smoothed = wide.map_blocks(smooth, chunks=(*wide.chunks[:2], (1,)), meta=meta)
    return (da.overlap.trim_internal(smoothed, depth, "none") > THRESHOLD).sum()


_JOBS = {
    "gaussian": lambda level: _smoothed(level).sum(),
    "mean": lambda level: level.mean(axis=(0, 1)),
    "histogram": _histogram,
    "stain": _stain,
    "fft": lambda level: abs(da.fft.rfft2(level[..., 1].astype("f4").rechunk(-1))).sum(),
}


def rate(key: str, mosaic: Mosaic) -> float:
    """GPix/s with the better block size, on at most 30,720 px square."""
    if key not in _JOBS:
        raise UnavailableError("no such job")
    require_gpu()
    size = min(JOBS[key].part(mosaic).size, _LARGEST)
    results = [_JOBS[key](_level(str(mosaic.path), size, edge)) for edge in _BLOCK_EDGES]
    with ThreadPoolExecutor(CPU_COUNT) as pool, dask.config.set(pool=pool):
        seconds = best_seconds([lambda r=r: r.compute().get() for r in results], repeats=2)
    return size**2 / seconds / 1e9


def gaussian(mosaic: Mosaic) -> Result:
    speed, box = rate("gaussian", mosaic), checked_box(mosaic)
    x, y, width, height = box
    edge = min(mosaic.size, _BLOCK_EDGES[0])
    pixels = _smoothed(_level(str(mosaic.path), edge, edge)).compute().get()
    return Result(speed, smoothing_error(mosaic, box, pixels[y : y + height, x : x + width]))


def region(mosaic: Mosaic, boxes: list[Box]) -> Result:
    """Milliseconds until one is complete on the device, with the best number of threads."""
    require_gpu()
    import cupy
    from cucim import CuImage

    image = CuImage(str(mosaic.path))

    def read(threads: int, box: Box) -> Any:
        region = image.read_region(box[:2], box[2:], 0, num_workers=threads)
        pixels = cupy.asarray(np.asarray(region))
        cupy.cuda.Device().synchronize()
        return pixels

    ways = [partial(read, threads) for threads in (0, 4, 8, CPU_COUNT)]
    best = min(ways, key=partial(median_milliseconds, boxes=boxes[:20]))
    difference = largest_difference(mosaic, boxes, [best(boxes[0]).get()])
    return Result(median_milliseconds(best, boxes), difference)
