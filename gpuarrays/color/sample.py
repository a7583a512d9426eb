"""The tissue pixels that a normalisation is fitted to."""

import math
from typing import Any

import dask
import numpy as np
from numpy.typing import NDArray

from gpuarrays.color.pipeline import convert
from gpuarrays.color.spaces import rgb2hsv
from gpuarrays.color.tissue import (
    SATURATION,
    as_plane,
    channel_axis_of,
    is_slide,
    is_tissue,
    tissue_mask,
)
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import to_numpy
from gpuarrays.runtime.progress import progress

_PIXELS = 1 << 21
_PATCHES, _PATCH_EDGE = 128, 128
_READ_WHOLE = 1 << 25
"""Slides of up to this many pixels are not worth picking patches from."""
_FEWEST = 16
_BRIGHTEST = 2
"""Sharpening overshoots 1 a little. Beyond this, the scale is wrong."""


@progress("sampling tissue")
def tissue_pixels(image: Any, channel_axis: int) -> NDArray[np.float64]:
    """(pixels, 3), from 0 to 1. They come from level 0, since coarser ones mix the stains."""
    if is_slide(image):
        array, axis = as_plane(image[0], channel_axis_of(image))
    else:
        array, axis = as_plane(image, channel_axis)
    if is_slide(image) and array.size > 3 * _READ_WHOLE:
        keys = _patches(tissue_mask(image), np.delete(array.shape, axis))
    else:
        keys = [[slice(None, None, _step(array.size // 3))] * 2]
    for key in keys:
        key.insert(axis, slice(None))
    parts = dask.compute(*(to_numpy(array[tuple(key)]) for key in keys))
    flat = [np.moveaxis(part, axis, -1).reshape(-1, 3) for part in parts]
    pixels = convert(np.concatenate(flat) if flat else np.empty((0, 3)), [], -1, np.float64)
    if (pixels > _BRIGHTEST).any():
        raise ArgumentError(
            f"floats have to be from 0 to 1, but these reach {np.nanmax(pixels):.4g}"
        )
    tissue: NDArray[np.float64] = pixels[is_tissue(rgb2hsv(pixels), 1, SATURATION)]
    require_enough(tissue)
    return tissue


def require_enough(pixels: NDArray[Any]) -> None:
    if len(pixels) < _FEWEST:
        raise ArgumentError("the image shows no stained tissue to fit to")


def _step(pixels: int) -> int:
    return max(1, math.ceil(math.sqrt(pixels / _PIXELS)))


def _patches(mask: Any, shape: NDArray[Any]) -> list[list[slice]]:
    """Squares at level 0, centred on pixels that are spread evenly through the mask's."""
    step = _step(mask.size)
    found = np.argwhere(to_numpy(mask[::step, ::step]).compute()) * step
    if not len(found):
        return []
    chosen = found[np.linspace(0, len(found) - 1, 2 * _PATCHES + 1, dtype=int)[1::2]]
    corners = ((chosen + 0.5) * shape / mask.shape - _PATCH_EDGE / 2).clip(0).astype(int)
    return [[slice(start, start + _PATCH_EDGE) for start in pair] for pair in corners.tolist()]
