"""gpuarrays, with default settings."""

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
import scipy.ndimage

import gpuarrays as ga
from benchmarks.harness import slides
from benchmarks.harness.jobs import checked_box, smoothed, smoothing_error
from benchmarks.harness.multiplex import Multiplex
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import (
    Box,
    Result,
    check_sum,
    cold_rate,
    folder_size,
    gpu_peak,
    largest_difference,
    median_milliseconds,
    median_seconds,
    require_gpu,
)
from gpuarrays.runtime.arrays import module_for, module_of

_LARGEST_ERROR = 1e-5
"""Of a float32 sum, relative."""
_NOTHING = np.zeros((1, 1, 1), int)

Timer = Callable[[Callable[[], object], int], float]
"""Gives the seconds of a job, from so many runs."""


def open_on(device: str, mosaic: Mosaic | Multiplex) -> Any:
    if device == "cuda":
        require_gpu()
    return ga.open(mosaic.path, device=device)


def _level(mosaic: Mosaic | Multiplex, device: str) -> Any:
    level = open_on(device, mosaic)[0]
    return level[: mosaic.size, : mosaic.size] if isinstance(mosaic, Mosaic) else level


def _sum(level: Any, total: int) -> None:
    check_sum(int(level.sum().compute()), total)


def read(
    mosaic: Mosaic | Multiplex, device: str, summed: bool, timer: Timer = median_seconds
) -> Result:
    """GPix/s, or decoded GB/s of a multiplex image. Every pixel is compared."""
    level, total = _level(mosaic, device), mosaic.total()
    ones = {"chunks": (1,) * level.ndim, "meta": np.zeros((1,) * level.ndim, int)}

    def run() -> None:
        if summed:
            _sum(level, total)
        else:
            level.map_blocks(lambda block: _NOTHING, **ones).compute()

    seconds = timer(run, 9 if device == "cuda" else 3)
    every_pixel = level.map_blocks(_difference, dask.delayed(mosaic, traverse=False), **ones)
    # Each task holds three arrays of its block's size.
    differences = every_pixel.compute(**{"num_workers": 2} if device == "cuda" else {})
    amount = mosaic.size**2 if isinstance(mosaic, Mosaic) else mosaic.nbytes
    return Result(amount / seconds / 1e9, int(differences.max()))


def _difference(block: Any, mosaic: Mosaic | Multiplex, block_info: Any = None) -> Any:
    """Compares on the block's device, since fetching it would take longer than all the timing."""
    xp, spans, pattern = module_of(block), block_info[0]["array-location"], mosaic.pattern
    if block.ndim == 5:
        pattern = pattern[None, :, None]
    inside = [stop <= period for (_, stop), period in zip(spans, pattern.shape, strict=True)]
    cut = (slice(*span) if fits else slice(None) for span, fits in zip(spans, inside, strict=True))
    expected = xp.asarray(np.ascontiguousarray(pattern[tuple(cut)]))
    for axis, span in enumerate(spans):
        if not inside[axis]:
            expected = expected.take(xp.asarray(np.arange(*span) % expected.shape[axis]), axis)
    # As bytes, these need no other kind of reduction, which CuPy would take seconds to compile.
    if not int((block != expected).view(np.uint8).sum()):
        return np.zeros((1,) * block.ndim, int)
    return abs(ga.to_numpy(block) - ga.to_numpy(expected).astype("i4")).max(keepdims=True)


def cold(mosaic: Mosaic) -> Result:
    """GB/s of the file, while it is summed. The sum is compared."""
    run = partial(_sum, _level(mosaic, "cuda"), mosaic.total())
    run()
    return Result(cold_rate(mosaic.path, [run]), 0)


def gaussian(mosaic: Mosaic, device: str, timer: Timer = median_seconds) -> Result:
    """The sum is compared, and so are four windows: one is where the first blocks meet."""
    level, total = _level(mosaic, device), mosaic.total()

    def run() -> None:
        check_sum(float(smoothed(level).sum().compute()), total, _LARGEST_ERROR)

    seconds = timer(run, 7 if device == "cuda" else 2)
    result, edge = smoothed(level), min(256, mosaic.size)
    last = mosaic.size - edge
    top, left = (int(np.clip(along[0] - edge // 2, 0, last)) for along in result.chunks[:2])
    boxes = [(0, 0, edge, edge), (left, top, edge, edge), (last, last, edge, edge)]
    boxes.append(checked_box(mosaic))
    # Without a step between them, the slices would be smoothed in place of the timed blocks.
    blocks = result.map_blocks(lambda block: block, meta=result._meta)
    windows = dask.compute(
        *(
            blocks[y : y + h, x : x + w].map_blocks(ga.to_numpy, meta=_NOTHING)
            for x, y, w, h in boxes
        )
    )
    error = np.max([*map(partial(smoothing_error, mosaic), boxes, windows)])
    return Result(mosaic.size**2 / seconds / 1e9, float(error))


def within_budget(measure: Callable[..., Result], budget: int, mosaic: Mosaic) -> Result:
    """`read` or `gaussian`. The peak is that of the timed runs, without their checks."""
    peaks = []

    def timer(run: Callable[[], object], repeats: int) -> float:
        with gpu_peak() as peak:
            peaks.append(peak)
            return median_seconds(run, repeats)

    with dask.config.set({"gpuarrays.device-budget": budget}):
        result = measure(mosaic, timer=timer)
    held = peaks[0]()
    return replace(result, note=f"peak {held / 1e9:.3g} GB", failed=held > budget)


def region(mosaic: Mosaic, boxes: list[Box], device: str = "cuda") -> Result:
    """Milliseconds until one is complete on the device."""
    slide = open_on(device, mosaic)
    wait = module_for(device).cuda.Device().synchronize if device == "cuda" else lambda: None

    def read(box: Box) -> Any:
        pixels = slide.read_region(box[:2], box[2:])
        wait()
        return pixels

    milliseconds = median_milliseconds(read, boxes)
    regions = (ga.to_numpy(read(box)) for box in boxes[:8])
    return Result(milliseconds, largest_difference(mosaic, boxes, regions))


def read_on_cpu_workers(mosaic: Mosaic) -> Result:
    with ga.cluster(device="cpu"):
        return read(mosaic, "cpu", summed=False)


def graph_seconds(folder: Path) -> float:
    """To open a 200,000 x 100,000 slide for the first time, and build a filter's graph."""
    path = slides.index_only(folder / "huge.tif")
    start = time.perf_counter()
    ga.ndimage.gaussian_filter(ga.open(path)[0], 4, axes=(0, 1), output="float32")
    return time.perf_counter() - start


def main_job(mosaic: Mosaic, folder: Path) -> dict[tuple[str, str], float]:
    """The README's job on a cluster: the seconds of each step, and its errors against SciPy.

    The keys are names and units.
    """
    import zarr

    out, marks = folder / "smooth.ome.zarr", [time.perf_counter()]
    with ga.cluster():
        marks.append(time.perf_counter())
        x = ga.open(mosaic.path)[0]
        y = ga.ndimage.gaussian_filter(x, 4, axes=(0, 1), output="float32")
        power = float(abs(ga.fft.rfft2(y[:8192, :8192, 1])).mean().compute())
        marks.append(time.perf_counter())
        ga.to_zarr(y, out, axes="yxc", overwrite=True)
        marks.append(time.perf_counter())

    def reference(start: int, stop: int, channel: int) -> Any:
        wide = range(max(start - 16, 0), min(stop + 16, mosaic.size))
        inner = slice(start - wide.start, stop - wide.start)
        pixels = mosaic.expected(wide, wide)[..., channel]
        return scipy.ndimage.gaussian_filter(pixels, 4, output="f8")[inner, inner]

    written = zarr.open_array(out / "0", mode="r")
    windows = [
        (at, at + 600, n % 3)
        for n, at in enumerate(np.linspace(0, mosaic.size - 600, 12, dtype=int))
    ]
    steps = [("Start", "s"), ("Filter and FFT", "s"), ("`to_zarr`", "s")]
    figures = dict(zip(steps, np.diff(marks), strict=True))
    figures["Written", "GB"] = folder_size(out) / 1e9
    figures["Relative error of the power", ""] = abs(
        power / abs(np.fft.rfft2(reference(0, min(8192, mosaic.size), 1))).mean() - 1
    )
    figures["Largest error in the Zarr", ""] = max(
        abs(written[c, a:b, a:b] - reference(a, b, c)).max() for a, b, c in windows
    )
    shutil.rmtree(out)
    return figures
