"""gpuarrays, with default settings."""

import shutil
import time
from pathlib import Path
from typing import Any

import dask
import numpy as np
import scipy.ndimage

import gpuarrays as ga
from benchmarks import slides
from benchmarks.slides import Mosaic
from benchmarks.timing import Result, UnavailableError, median_seconds


def read(mosaic: Mosaic, device: str, summed: bool, trusted: bool = False) -> Result:
    if device == "cuda" and ga.open(mosaic.path).device != "cuda":
        raise UnavailableError("no GPU")
    level = ga.open(mosaic.path, device=device, trusted=trusted)[0]
    total, nothing = mosaic.total(), np.zeros((1, 1, 1), int)

    def run() -> None:
        if not summed:
            dropped = level.map_blocks(lambda block: nothing, chunks=(1, 1, 1), meta=nothing)
            dropped.compute()
        elif (found := int(level.sum().compute())) != total:
            raise AssertionError(f"the sum is {found}, not {total}")

    seconds = median_seconds(run, repeats=9 if device == "cuda" else 3)

    def difference(block: Any, mosaic: Mosaic, block_info: Any = None) -> Any:
        rows, columns, _ = (range(*span) for span in block_info[0]["array-location"])
        found, expected = ga.to_numpy(block), mosaic.expected(rows, columns)
        if np.array_equal(found, expected):
            return nothing
        return abs(found - expected.astype("i2")).max(keepdims=True)

    shared = dask.delayed(mosaic, traverse=False)
    every_pixel = level.map_blocks(difference, shared, chunks=(1, 1, 1), meta=nothing)
    return Result(mosaic.size**2 / seconds / 1e9, int(every_pixel.compute().max()))


def read_on_cpu_workers(mosaic: Mosaic) -> Result:
    with ga.cluster(device="cpu"):
        return read(mosaic, "cpu", summed=False)


def graph_seconds(folder: Path) -> float:
    """To open a 200,000 x 100,000 slide for the first time, and build a filter's graph."""
    path = slides.index_only(folder / "huge.tif")
    start = time.perf_counter()
    ga.ndimage.gaussian_filter(ga.open(path)[0], 4, axes=(0, 1), output="float32")
    return time.perf_counter() - start


def main_job(mosaic: Mosaic, folder: Path) -> dict[str, float]:
    """The README's job on a cluster: the seconds of each step, and its errors against SciPy."""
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
    figures = dict(
        zip(("start, s", "filter and FFT, s", "to_zarr, s"), np.diff(marks), strict=True)
    )
    figures["written, GB"] = sum(f.stat().st_size for f in out.rglob("*") if f.is_file()) / 1e9
    figures["relative error of power"] = abs(
        power / abs(np.fft.rfft2(reference(0, min(8192, mosaic.size), 1))).mean() - 1
    )
    figures["largest error in Zarr"] = max(
        abs(written[c, a:b, a:b] - reference(a, b, c)).max() for a, b, c in windows
    )
    shutil.rmtree(out)
    return figures
