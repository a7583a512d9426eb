"""The demo's rates, which are of warm work on so many pixels that fixed costs matter little."""

import itertools
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import dask.array as da
import numpy as np
import tifffile
from dask.system import CPU_COUNT

from gpuarrays import slide
from gpuarrays._util.progress import progress

_PIXELS = {"cuda": 3_600_000_000, "cpu": 25_000_000 * CPU_COUNT}
"""Enough for a tenth of a second on the fastest GPU, and for a block or two on each core."""


def show(opened: slide.Slide, smooth: Callable[[da.Array], da.Array], sample: Path | None) -> None:
    """`sample` is the slide's file if that was generated, and so is far too small as it is."""
    wanted, axes, x = _PIXELS[opened.device], opened.axes, opened[0]
    height, width = (x.shape[axes.index(axis)] for axis in "yx")
    with tempfile.TemporaryDirectory() as scratch:
        if sample:
            times = math.ceil(math.sqrt(wanted / (height * width)))
            x = slide.open(repeat(sample, Path(scratch, "repeated.tif"), times))[0]
            height, width = times * height, times * width
            what = "of the sample's tiles, stored once and decoded many times"
        else:
            is_small = height * width < wanted // 4
            height = min(height, math.ceil(wanted / width))
            stops = {"y": height, "x": width, "c": None}
            x = x[tuple(slice(stops.get(axis, 1)) for axis in axes)]
            what = "of the slide" + ", so few that fixed costs lower the rates" * is_small
        print(f"Warm, on {width:,} x {height:,} pixels {what}:")
        for step, job in {"read and sum": x.sum(), "smooth and sum": smooth(x).sum()}.items():
            with progress(step):
                if opened.device == "cuda":
                    job.compute()  # It may need more kernels, and fills CuPy's pool of memory.
                start = time.perf_counter()
                job.compute()
                seconds = time.perf_counter() - start
            rate = height * width / seconds / 1e9
            print(f"  {step:<18}{seconds:6.2f} s  {rate:8.3f} GPix/s", flush=True)


def repeat(source: Path, path: Path, times: int) -> Path:
    """Write a TIFF whose index lists the source's JPEG tiles `times` over, down and across."""
    with tifffile.TiffFile(source) as tiff:
        page, data = tiff.pages.first, source.read_bytes()
        spans = zip(page.dataoffsets, page.databytecounts, strict=True)
        streams = [data[offset : offset + length] for offset, length in spans]
    numbers = np.tile(np.arange(len(streams)).reshape(page.chunked[:2]), (times, times)).ravel()
    tiles = itertools.chain(streams, itertools.repeat(b"", len(numbers) - len(streams)))
    shape = (times * page.imagelength, times * page.imagewidth, page.samplesperpixel)
    tifffile.imwrite(
        path,
        tiles,
        shape=shape,
        dtype=page.dtype,
        tile=page.tile,
        compression="jpeg",
        metadata=None,
    )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("TileOffsets", "TileByteCounts"):
            tag = tiff.pages.first.tags[name]
            tag.overwrite(np.take(tag.value, numbers).tolist())
    return path
