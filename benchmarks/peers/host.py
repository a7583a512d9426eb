"""cuCIM, OpenSlide and libvips, in one process for each core. A read need not be summed.

What a process has read stays in it. The calling process loads no peer, so it is safe to fork.
"""

import functools
import multiprocessing
from collections.abc import Callable, Sequence
from multiprocessing.pool import Pool
from operator import attrgetter
from typing import Any, Literal

import numpy as np
import scipy.ndimage
from dask.system import CPU_COUNT

from benchmarks.harness.jobs import REACH, SIGMA, checked_box, smoothing_error, with_halo
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import (
    CHECKED_EDGE,
    Box,
    Result,
    best_seconds,
    cold_rate,
    corner_difference,
    squares,
)

Reader = Callable[[str, Box], Any]
"""From a path and a region to something that NumPy can turn into pixels."""

_EDGES = (3840, 1920)
"""Of regions. Both are on the grid of 240 px tiles, and one also of 256."""
_FILTERED_EDGES = (1920, 960)


@functools.cache
def _cucim(path: str) -> Any:
    from cucim import CuImage

    return CuImage(path)


def read_cucim(path: str, box: Box) -> Any:
    return _cucim(path).read_region(box[:2], box[2:], 0)


@functools.cache
def _openslide(path: str) -> Any:
    from openslide import OpenSlide

    return OpenSlide(path)


def _read_openslide(path: str, box: Box) -> Any:
    return _openslide(path).read_region(box[:2], 0, box[2:])


def _read_libvips(size: int, smoothing: str | None, path: str, box: Box) -> Any:
    """A lazy image. The whole square gets libvips's own threads, and a part of it one."""
    import pyvips

    pyvips.cache_set_max(0)  # Or it would remember results.
    pyvips.concurrency_set(CPU_COUNT if box[2:] == (size, size) else 1)
    image = pyvips.Image.tiffload(path).crop(0, 0, size, size)
    if smoothing == "default":
        image = image.gaussblur(SIGMA)
    elif smoothing == "float":
        taps = np.exp(-0.5 * (np.arange(-REACH, REACH + 1) / SIGMA) ** 2)
        mask = pyvips.Image.new_from_list([taps.tolist()], scale=float(taps.sum()))
        image = image.convsep(mask, precision="float")
    return image.crop(*box)


def _smooth_cucim(size: int, path: str, box: Box) -> Any:
    wide, inner = with_halo(box, size)
    pixels = np.asarray(read_cucim(path, wide))
    return scipy.ndimage.gaussian_filter(pixels, SIGMA, axes=(0, 1), output="f4")[inner]


def cucim(mosaic: Mosaic) -> Result:
    return _reading(read_cucim, mosaic, _EDGES)


def openslide(mosaic: Mosaic) -> Result:
    return _reading(_read_openslide, mosaic.corner(15_360), _EDGES)


def libvips(mosaic: Mosaic) -> Result:
    """It reads only what is asked for: the pixels in memory, or their mean if that is faster."""
    reader, edges = functools.partial(_read_libvips, mosaic.size, None), (mosaic.size, *_EDGES)
    ways = (_reading(reader, mosaic, edges, then) for then in ("write_to_memory", "avg"))
    return max(ways, key=attrgetter("value"))


def cucim_gaussian(mosaic: Mosaic) -> Result:
    """cuCIM has no filters for the CPU, so SciPy smooths what it reads."""
    return _smoothing(functools.partial(_smooth_cucim, mosaic.size), mosaic, _FILTERED_EDGES, "sum")


def libvips_gaussian(mosaic: Mosaic, smoothing: Literal["float", "default"]) -> Result:
    """In float it gets SciPy's 33 taps. By default it has fewer, in integers."""
    reader = functools.partial(_read_libvips, mosaic.size, smoothing)
    return _smoothing(reader, mosaic, (mosaic.size, _FILTERED_EDGES[0]), "avg")


def cucim_cold(mosaic: Mosaic) -> Result:
    """GB/s of the file."""
    _mapping(read_cucim, mosaic, squares(480, 480) * 4 * CPU_COUNT)()
    run = _mapping(read_cucim, mosaic, squares(mosaic.size, _EDGES[0]))
    return Result(cold_rate(mosaic.path, [run]))


def cucim_patches(mosaic: Mosaic, boxes: list[Box], checked: int) -> tuple[float, list[Any]]:
    """The seconds for all, and the pixels of the first few."""
    seconds = best_seconds([_mapping(read_cucim, mosaic, boxes, chunk=64)], repeats=3)
    return seconds, _processes().map(
        functools.partial(_pixels, read_cucim, str(mosaic.path)), boxes[:checked]
    )


@functools.cache
def _processes() -> Pool:
    """They last as long as this one, so that each imports its library once."""
    return multiprocessing.get_context("fork").Pool(CPU_COUNT)


def _reading(reader: Reader, mosaic: Mosaic, edges: Sequence[int], then: str = "") -> Result:
    corner = squares(mosaic.size, CHECKED_EDGE)[0]
    rate, pixels = _best(reader, mosaic, edges, then, corner, repeats=3)
    return Result(rate, corner_difference(mosaic, pixels))


def _smoothing(reader: Reader, mosaic: Mosaic, edges: Sequence[int], then: str) -> Result:
    rate, pixels = _best(reader, mosaic, edges, then, checked_box(mosaic), repeats=2)
    return Result(rate, smoothing_error(mosaic, checked_box(mosaic), pixels))


def _best(
    reader: Reader, mosaic: Mosaic, edges: Sequence[int], then: str, checked: Box, repeats: int
) -> tuple[float, Any]:
    """GPix/s with the best size of region, and the pixels of one box."""
    variants = [_mapping(reader, mosaic, squares(mosaic.size, n), then) for n in edges]
    rate = mosaic.size**2 / best_seconds(variants, repeats) / 1e9
    return rate, _processes().apply(_pixels, (reader, str(mosaic.path), checked))


def _mapping(
    reader: Reader, mosaic: Mosaic, boxes: list[Box], then: str = "", chunk: int = 1
) -> Callable[[], object]:
    task = functools.partial(_read, reader, then, str(mosaic.path))
    return functools.partial(_processes().map, task, boxes, chunk)


def _read(reader: Reader, then: str, path: str, box: Box) -> None:
    """`then` names the method that computes a lazy region or reduces it, if any."""
    region = reader(path, box)
    if then:
        getattr(region, then)()


def _pixels(reader: Reader, path: str, box: Box) -> Any:
    return np.array(reader(path, box))
