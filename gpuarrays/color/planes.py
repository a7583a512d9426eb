"""Small images on the host, whose last two axes are y and x."""

from typing import Any, TypeAlias

import numpy as np

from gpuarrays import ndimage

Plane: TypeAlias = Any
Colours: TypeAlias = Any
"""Red, green and blue along the first axis, from 0 to 1."""


def blur(planes: Plane, sigma: float, order: tuple[int, int] = (0, 0)) -> Plane:
    return ndimage.gaussian_filter(planes, sigma, order, "f4", truncate=3, axes=(-2, -1))


def widen(area: Plane, reach: int) -> Plane:
    return ndimage.maximum_filter(area, [2 * min(reach, n) + 1 for n in area.shape])


def narrow(area: Plane, reach: int) -> Plane:
    return ~widen(~area, reach)


def shrink(planes: Plane, factor: int) -> Plane:
    """The means of squares, of which the last along an axis may be cut short."""
    planes = planes.astype("f4", copy=False)
    for _ in range(2 * (factor > 1)):
        sums = planes[..., ::factor, :].copy()
        counts = np.ones((sums.shape[-2], 1), "f4")
        for start in range(1, factor):
            rows = planes[..., start::factor, :]
            sums[..., : rows.shape[-2], :] += rows
            counts[: rows.shape[-2]] += 1
        planes = (sums / counts).swapaxes(-2, -1)
    return np.ascontiguousarray(planes)


def enlarge(planes: Plane, factor: int, shape: tuple[int, ...]) -> Plane:
    """The inverse of `shrink`, by repeating."""
    return planes.repeat(factor, -1)[..., : shape[1]].repeat(factor, -2)[..., : shape[0], :]
