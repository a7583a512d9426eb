"""Where a brightfield slide has tissue, as a mask on any of its grids."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import numpy as np

from gpuarrays._util.progress import progress
from gpuarrays.color.overview import Picture, overview_of
from gpuarrays.color.planes import enlarge
from gpuarrays.color.section import find_section
from gpuarrays.errors import ArgumentError, GPUArraysWarning
from gpuarrays.graph import BlockOp, dataarrays, map_regions
from gpuarrays.graph.arguments import as_integer, as_number
from gpuarrays.graph.masks import picked, under_centres
from gpuarrays.graph.windows import Window
from gpuarrays.model import Block, Device, Region
from gpuarrays.runtime.arrays import module_for, to_device
from gpuarrays.workers.warn import warn

_COARSE_EDGE = 1024
_CHUNK_EDGE = 256


@dataarrays.judged
def tissue_mask(
    image: Any, level: int | None = None, *, threshold: float | None = None, channel_axis: int = -1
) -> Any:
    """Where a brightfield image has tissue: whatever is darker than its own glass.

    Pen strokes, padding, shadows and dust are left out. The image is judged now, on an overview of
    up to 4 million pixels, so the mask has no finer detail than that.

    Parameters
    ----------
    image
        A slide, of which the coarsest level at least 1,024 pixels long is used. Or an array, whose
        last two axes beside the channels are y and x. Either is RGB or RGBA, on any scale. Other
        axes, such as focal planes, are averaged.
    level
        For a slide: give the mask on this level's grid, with its chunks. Each pixel is the coarse
        one under its centre, so this level is not read.
    threshold
        The share of the glass's light that tissue absorbs at least, in some channel. By default it
        is 0.03, less on a faded slide, and more on a noisy one.
    channel_axis
        For an array.

    Returns
    -------
    Booleans with axes y and x, as a dask array unless `image` is an eager one.

    Examples
    --------
    >>> fraction = ga.color.tissue_mask(slide).mean().compute()
    >>> nuclei = (haematoxylin > 0.05) & ga.color.tissue_mask(slide, level=0)
    """
    threshold = None if threshold is None else as_number("threshold", threshold, 0, 1)
    if level is not None and not is_slide(image):
        raise ArgumentError("level is for a slide; an array is used as it is")
    if level is not None and not -len(image) <= as_integer("level", level) < len(image):
        raise ArgumentError(f"the slide has levels 0 to {len(image) - 1}, and no level {level}")
    judged = coarse_picture(image, channel_axis)
    grid = judged if level is None else Picture.with_axes(image[int(level)], image.axes)
    with progress("finding tissue"):
        overview = overview_of(judged)
        section = find_section(overview.colours, threshold)
    if not section.brightfield and section.tissue.any():
        message = "this image has a dark background, and no glass to judge tissue against"
        warn(GPUArraysWarning(f"{message}; its mask is whatever is not black"))
    if not isinstance(grid.array, da.Array):
        return to_device(enlarge(section.tissue, overview.factor, grid.shape), overview.device)
    mask, device = section.tissue, overview.device
    bits = zlib.compress(np.packbits(mask, axis=1).tobytes())
    op = _Enlarge(grid.shape, mask.dtype, device, bits, len(mask), overview.factor, judged.shape)
    return map_regions(op, chunks=[grid.array.chunks[axis] for axis in grid.plane], device=device)


def is_slide(image: Any) -> bool:
    return isinstance(image, Sequence) and hasattr(image, "axes")


def coarse_picture(image: Any, channel_axis: int) -> Picture:
    """An array as it is, or the level of a slide on which tissue is judged."""
    if not is_slide(image):
        return Picture.of(image, channel_axis)
    levels = [Picture.with_axes(level, image.axes) for level in image]
    return next((at for at in reversed(levels) if max(at.shape) >= _COARSE_EDGE), levels[0])


@dataclass(frozen=True, eq=False)
class _Enlarge(BlockOp):
    """An overview's mask on another grid. It has no input, so it joins the tasks of any chain."""

    device: Device
    bits: bytes = field(repr=False)
    """Row by row, and compressed, since they travel with every task."""
    rows: int
    factor: int
    judged: tuple[int, ...]
    """The shape of the picture that the overview was made from."""

    def needs(self, region: Region) -> Sequence[Window]:
        return ()

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(min(length, _CHUNK_EDGE) for length in self.shape)

    def apply(self, region: Region, *windows: Block) -> Block:
        xp = module_for(self.device)
        if not region.size:
            return xp.empty(region.shape, bool)
        rows, columns = (
            under_centres(span, fine, coarse) // self.factor
            for span, coarse, fine in zip(region, self.judged, self.shape, strict=True)
        )
        packed = np.frombuffer(zlib.decompress(self.bits), np.uint8).reshape(self.rows, -1)
        band = np.unpackbits(packed[rows[0] : rows[-1] + 1], axis=1).view(bool)
        under = xp.asarray(np.ascontiguousarray(band[:, columns[0] : columns[-1] + 1]))
        return picked(under, (rows, columns))

    def working_bytes(self, region: Region) -> int:
        return 3 * region.size
