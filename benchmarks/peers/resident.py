"""CuPy and cuCIM on pixels that are already on the GPU, so that they pay for no read."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import scipy.ndimage

from benchmarks.harness.operations import Expression, Filter, error
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import Result, brief_seconds, require_gpu, whole_difference
from benchmarks.harness.transforms import Transform

EDGE, TRIAL_EDGE = 7680, 1920
_SLOW = 0.05
"""GPix/s. A filter that is slower than this in its trial would take seconds at the full size."""
_CHECKED_EDGE = 128
_SECONDS = 0.3

Ways = Callable[[Filter], list[Callable[[Any], Any]]]
"""A library's ways to filter a plane."""


def _upload(mosaic: Mosaic) -> Any:
    require_gpu()
    import cupy

    periods = (cupy.arange(mosaic.size) % length for length in mosaic.pattern.shape[:2])
    return cupy.asarray(mosaic.pattern).take(next(periods), 0).take(next(periods), 1)


def _timed(function: Callable[[Any], Any], image: Any) -> tuple[float, Any]:
    def run() -> Any:
        result = function(image)
        image.device.synchronize()
        return result

    seconds, result = brief_seconds(run, _SECONDS)
    return len(image) ** 2 / seconds / 1e9, result


def expression(operation: Expression, mosaic: Mosaic) -> Result:
    part = mosaic.corner(EDGE)
    rate, found = _timed(operation.apply, _upload(part))
    return Result(rate, error([each.get() for each in found], operation.expected(part)))


def download(mosaic: Mosaic) -> Result:
    rate, found = _timed(lambda image: image.get(), _upload(mosaic.corner(EDGE)))
    return Result(rate, whole_difference(mosaic.pattern[None], found[None]))


def filtered(ways: Ways, operation: Filter, mosaic: Mosaic) -> Result:
    """The fastest way, or a slower one that is more exact. The result is not summed."""
    part = mosaic.corner(EDGE)
    plane = operation.plane(_upload(part)).copy()
    trial = plane[:TRIAL_EDGE, :TRIAL_EDGE].copy()
    inner = (slice(operation.width, operation.width + _CHECKED_EDGE),) * 2
    corner = range(min(part.size, _CHECKED_EDGE + 2 * operation.width))
    expected = operation.bound(scipy.ndimage)(operation.plane(part.expected(corner, corner)))

    def measure(way: Callable[[Any], Any]) -> Result:
        (rate, found), note = _timed(way, trial), f"{len(trial):,} px"
        if rate > _SLOW:
            (rate, found), note = _timed(way, plane), ""
        return Result(rate, error([found[inner].get()], [expected[inner]]), note)

    return min(map(measure, ways(operation)), key=lambda each: (each.difference, -each.value))


def transformed(operation: Transform, mosaic: Mosaic) -> Result:
    """The fastest way. The result is not summed."""
    image = _upload(part := mosaic.corner(EDGE))
    ways = operation.ways(operation.prepare(image))
    rate, found = max((_timed(lambda _, way=way: way(), image) for way in ways), key=itemgetter(0))
    found = np.dstack(found) if isinstance(found, list) else found
    return Result(rate, operation.difference(part, found))


def cupyx_ways(operation: Filter) -> list[Callable[[Any], Any]]:
    import cupy
    from cupyx.scipy import ndimage

    return [operation.bound(ndimage, cupy)]


def cucim_ways(operation: Filter) -> list[Callable[[Any], Any]]:
    from cucim.skimage import filters, morphology

    square = (operation.width, operation.width)
    if operation.function == "median_filter":
        median = partial(filters.median, footprint=square, mode="reflect")
        if operation.plane(np.zeros((1, 1, 3), np.uint8)).itemsize > 1:
            return [median]  # It sorts, since its histograms cannot hold 16 bits.
        bands = ({"partitions": count} for count in (512, 1024))
        return [
            median,
            *(partial(median, algorithm="histogram", algorithm_kwargs=b) for b in bands),
        ]
    opening = morphology.opening
    if operation.function == "binary_opening":
        opening = partial(morphology.binary_opening, mode="min")
    discs = (morphology.disk(operation.width // 2, decomposition=d) for d in (None, "crosses"))
    return [partial(opening, footprint=each) for each in (discs if operation.disc else [square])]
