"""Where a brightfield slide has tissue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpuarrays import ndimage
from gpuarrays.color.pipeline import as_colour_image, convert
from gpuarrays.color.stages import Stage
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Derived, Stencil, apply_stencil, settled
from gpuarrays.graph.arguments import as_integer, as_number
from gpuarrays.graph.recover import source_of
from gpuarrays.model import Block, Region, along
from gpuarrays.runtime.arrays import module_of

SATURATION = 0.06
"""Glass stays below this, and pale stroma above."""

_DARKEST = 0.1
"""Below this value, saturation is noise: a black border, or the edge of the coverslip."""
_COARSE_EDGE = 1024
_SIGMA = 1.5


def tissue_mask(
    image: Any, level: int | None = None, *, threshold: float = SATURATION, channel_axis: int = -1
) -> Any:
    """Where there is stained tissue: the pixels that, once smoothed, are coloured and not black.

    Coloured pen marks count as tissue.

    Parameters
    ----------
    image
        A slide, of which the coarsest level at least 1,024 pixels long is used. Or an RGB array,
        which is used as it is.
    level
        For a slide: give the mask on this level's grid, with its chunks. Each pixel is the coarse
        one under its centre, so this level is not read.
    threshold
        The HSV saturation above which a pixel is tissue.
    channel_axis
        For an array.

    Returns
    -------
    Booleans with axes y and x; lazy, unless `image` is an eager array.

    Examples
    --------
    >>> fraction = ga.color.tissue_mask(slide).mean().compute()
    >>> nuclei = (haematoxylin > 0.05) & ga.color.tissue_mask(slide, level=0)
    """
    threshold = as_number("threshold", threshold, 0, 1)
    if not is_slide(image):
        if level is not None:
            raise ArgumentError("level is for a slide; an array is used as it is")
        return _mask(*as_plane(image, channel_axis), threshold)
    levels, axis = list(image), channel_axis_of(image)
    large = [n for n, array in enumerate(levels) if max(array.shape) >= _COARSE_EDGE]
    coarse = max(large, default=0)
    if level is not None and not -len(levels) <= as_integer("level", level) < len(levels):
        raise ArgumentError(f"the slide has levels 0 to {len(levels) - 1}, and no level {level}")
    wanted = coarse if level is None else level % len(levels)
    mask = _mask(*as_plane(levels[max(coarse, wanted)], axis), threshold)
    if wanted >= coarse:
        return mask
    source, grid = source_of(mask), levels[wanted][along(axis, 0)]
    assert source
    return _Enlarged(grid.shape, mask.dtype, source.device, source).to_dask(grid.chunks)


def is_slide(image: Any) -> bool:
    return isinstance(image, Sequence) and hasattr(image, "axes")


def channel_axis_of(slide: Any) -> int:
    if sorted(slide.axes) != [*"cxy"]:
        raise ArgumentError(f"expected an RGB slide, not one with axes {slide.axes!r}")
    return int(slide.axes.index("c"))


def as_plane(image: Any, channel_axis: int) -> tuple[Any, int]:
    array, axis = as_colour_image(image, channel_axis)
    if array.ndim != 3:
        raise ArgumentError(f"expected one RGB image, not an array of shape {array.shape}")
    return array, axis


def is_tissue(hsv: Block, axis: int, threshold: float) -> Block:
    saturation, value = (hsv[along(axis, n)] for n in (1, 2))
    return (saturation > threshold) & (value > _DARKEST)


def _mask(rgb: Any, axis: int, threshold: float) -> Any:
    unit = convert(rgb, [], axis, np.float32)
    smooth = ndimage.gaussian_filter(unit, _SIGMA, axes=[n for n in range(3) if n != axis])
    hsv = convert(smooth, [Stage("hsv")], axis, None)
    stencil = Stencil(partial(_judge, axis, threshold), np.dtype(bool), (0, 0, 0), 1, whole=(axis,))
    verdict = apply_stencil(stencil, hsv, Region.whole(hsv.shape).replace(axis, range(1)))
    return settled(verdict[along(axis, 0)])


def _judge(axis: int, threshold: float, hsv: Block, place: Region) -> Block:
    return is_tissue(hsv, axis, threshold).reshape(place.shape)


@dataclass(frozen=True)
class _Enlarged(Derived):
    def read(self, region: Region) -> Block:
        axes = zip(region, self.source.shape, self.shape, strict=True)
        key = [(2 * np.array(span, int) + 1) * coarse // (2 * fine) for span, coarse, fine in axes]
        under, indices = Region.around(tuple(key), self.source.shape)
        block = self.source.read(under)
        for axis, picked in enumerate(indices):
            block = block.take(module_of(block).asarray(picked), axis)
        return block

    def working_bytes(self, region: Region) -> int:
        scale = math.sqrt(math.prod(self.source.shape) / math.prod(self.shape))
        under = Region.whole([math.ceil(length * scale) + 1 for length in region.shape])
        return self.source.working_bytes(under.clip(self.source.shape)) + 2 * region.size
