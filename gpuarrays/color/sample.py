"""The tissue pixels that a normalisation is fitted to, and the glass that they lie on."""

import math
from typing import Any, NamedTuple

import dask
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.progress import progress
from gpuarrays.color.glass import USUAL_GLASS
from gpuarrays.color.overview import Picture, overview_of
from gpuarrays.color.pipeline import convert, full_scale
from gpuarrays.color.planes import Plane
from gpuarrays.color.section import LEAST_DARKNESS, find_section
from gpuarrays.color.tissue import coarse_picture, is_slide
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import to_numpy
from gpuarrays.graph.arguments import as_number, per_axis

_PIXELS = 1 << 21
_PATCHES, _PATCH_EDGE = 128, 128
_READ_WHOLE = 1 << 25
"""Slides of up to this many pixels are not worth picking patches from."""
_FEWEST = 16


class Sample(NamedTuple):
    """Its values are from 0 to 1."""

    pixels: NDArray[np.float64]
    """(pixels, 3)"""
    glass: NDArray[np.float64]


@progress("sampling tissue")
def sample_tissue(image: Any, channel_axis: int) -> Sample:
    """The pixels come from level 0, since coarser ones mix the stains."""
    coarse = coarse_picture(image, channel_axis)
    fine = Picture.with_axes(image[0], image.axes) if is_slide(image) else coarse
    scale = full_scale(fine.array.dtype)
    overview = overview_of(coarse)
    section = find_section(overview.colours)
    if not section.brightfield:
        raise ArgumentError("the image has a dark background, so no stained tissue to fit to")
    if overview.scale < scale:
        raise ArgumentError(
            f"the scale of {fine.array.dtype} is 0 to {scale}, but this image's seems to end at "
            f"{overview.scale}; divide it by that"
        )

    cells = np.divide(coarse.shape, fine.shape) / overview.factor
    if is_slide(image) and math.prod(fine.shape) > _READ_WHOLE:
        windows = _patches(section.tissue, cells)
    else:
        windows = [[slice(None, None, math.ceil(math.sqrt(math.prod(fine.shape) / _PIXELS)))] * 2]
    found = [np.empty((0, 3), fine.array.dtype)]
    parts = dask.compute(*(to_numpy(_cut(fine, window)) for window in windows))
    for window, part in zip(windows, parts, strict=True):
        axes = zip(window, fine.shape, cells, strict=True)
        under = (
            ((np.arange(length)[span] + 0.5) * ratio).astype(int) for span, length, ratio in axes
        )
        planes = np.moveaxis(part, (*fine.plane, fine.channel_axis), (-3, -2, -1))
        found.append(planes[..., section.tissue[np.ix_(*under)], :].reshape(-1, 3))
    pixels = convert(np.concatenate(found), [], -1, np.float64)

    glass = np.full(3, USUAL_GLASS) if section.glass is None else section.glass.astype(float)
    # Rounding undoes single precision, so that glass of whole levels is measured exactly.
    glass = (np.round(255 * glass, 3) / 255 * (overview.scale / scale)).clip(max=1)
    # The mask takes in the gaps between cells.
    stained = (pixels < glass * (1 - LEAST_DARKNESS)).any(axis=1) & np.isfinite(pixels).all(axis=1)
    require_enough(pixels[stained])
    return Sample(pixels[stained], glass)


def as_glass(background: Any) -> NDArray[np.float64]:
    values = per_axis("background", background, 3)
    return np.array([as_number("background", value, 1 / 255, 1) for value in values])


def require_enough(pixels: NDArray[Any]) -> None:
    if len(pixels) < _FEWEST:
        raise ArgumentError("the image shows no stained tissue to fit to")


def _cut(picture: Picture, window: list[slice]) -> Any:
    """Its red, green and blue, in the middle focal plane."""
    key = [slice(length // 2, length // 2 + 1) for length in picture.array.shape]
    key[picture.plane[0]], key[picture.plane[1]] = window
    key[picture.channel_axis] = slice(3)
    return picture.array[tuple(key)]


def _patches(mask: Plane, cells: NDArray[Any]) -> list[list[slice]]:
    """Squares at level 0, centred on pixels that are spread evenly through the mask's."""
    found = np.argwhere(mask)
    require_enough(found)
    chosen = found[np.linspace(0, len(found) - 1, 2 * _PATCHES + 1, dtype=int)[1::2]]
    corners = ((chosen + 0.5) / cells - _PATCH_EDGE / 2).clip(0).astype(int)
    return [[slice(start, start + _PATCH_EDGE) for start in pair] for pair in corners.tolist()]
