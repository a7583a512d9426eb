"""cuCIM and OpenSlide, in one process for each core. They only read; they do not sum."""

import functools
import multiprocessing
from collections.abc import Callable
from typing import Any

from dask.system import CPU_COUNT

from benchmarks.slides import Mosaic
from benchmarks.timing import CHECKED_EDGE, Result, best_seconds, corner_difference, squares

Box = tuple[int, int, int, int]


@functools.cache
def _cucim(path: str) -> Callable[[Box], Any]:
    from cucim import CuImage

    image = CuImage(path)
    return lambda box: image.read_region(box[:2], box[2:], 0)


@functools.cache
def _openslide(path: str) -> Callable[[Box], Any]:
    from openslide import OpenSlide

    image = OpenSlide(path)
    return lambda box: image.read_region(box[:2], 0, box[2:])


def cucim(mosaic: Mosaic) -> Result:
    return _in_processes(_cucim, mosaic, mosaic.size)


def openslide(mosaic: Mosaic) -> Result:
    return _in_processes(_openslide, mosaic, min(mosaic.size, 15_360))


def _read(opener: Any, path: str, box: Box) -> None:
    opener(path)(box)


def _in_processes(opener: Any, mosaic: Mosaic, size: int) -> Result:
    """The better of two region sizes, both on the grid of 240 px tiles and one also of 256."""
    path = str(mosaic.path)
    with multiprocessing.get_context("fork").Pool(CPU_COUNT) as pool:
        read = functools.partial(_read, opener, path)
        variants = [functools.partial(pool.map, read, squares(size, n), 1) for n in (3840, 1920)]
        seconds = best_seconds(variants, repeats=3)
    corner = opener(path)(squares(size, CHECKED_EDGE)[0])
    return Result(size**2 / seconds / 1e9, corner_difference(mosaic, corner))
