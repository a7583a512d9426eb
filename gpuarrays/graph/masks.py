"""Brings a mask onto an image's grid: shapes, or an array on any grid over the same extent.

Each pixel takes the value of the mask's pixel under its centre, and whatever is not zero selects.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_array
from gpuarrays.graph.build import as_lazy
from gpuarrays.graph.find_source import chain_of, planned_device, source_of
from gpuarrays.graph.named_axes import is_dataarray
from gpuarrays.graph.pieces import Piecewise
from gpuarrays.graph.polygons import Polygons, are_shapes, as_geometries
from gpuarrays.graph.raster import paint, raster_of
from gpuarrays.graph.regions import held, map_regions
from gpuarrays.graph.windows import Window, count_values
from gpuarrays.model import Block, Device, Region
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import address_of, device_of, finish, module_of, to_device, to_host
from gpuarrays.workers.target import block_size

_SMALL = 1 << 26
"""A mask of up to this many pixels is sent whole to each worker that needs it."""


class Mask(NamedTuple):
    array: Any
    """Booleans with all the image's axes. Along each, it has the image's length or else 1."""
    box_in: Callable[[Region], Region] | None = None
    """A box, perhaps empty, round what is selected in a region, if that is known already."""


def mask_for(mask: Any, image: Any, plane: Sequence[int], name: str = "mask") -> Mask:
    """A mask on an image's grid and device. It is lazy if either of them is.

    `plane` has the positions of the image's y and x, with z before them for a volume. The mask has
    those axes, or y and x alone, or all the image's axes, and may have a length of 1 along any.
    Shapes are in the image's pixels.
    """
    if are_shapes(mask):
        return _of_shapes(as_geometries(name, mask), image, plane[-2:])
    mask = as_mask_array(name, mask)
    own = range(image.ndim) if mask.ndim == image.ndim else plane[-mask.ndim :]
    if mask.ndim != len(own) or not covers(mask.shape, [image.shape[axis] for axis in own]):
        raise ArgumentError(
            f"{name} has the shape {mask.shape}, which cannot cover an image of {image.shape}. It "
            "may be coarser or finer, but not transposed or cropped"
        )
    mask = _on_axes(mask, own, image.ndim)
    is_lazy = isinstance(image, da.Array) or isinstance(mask, da.Array)
    device = planned_device(image) if isinstance(image, da.Array) else device_of(image)
    shape = tuple(n if m > 1 else 1 for m, n in zip(mask.shape, image.shape, strict=True))
    op = _Nearest(shape, np.dtype(bool), mask.shape, device, block_size(device) if is_lazy else 0)
    if not is_lazy:
        return Mask(map_regions(op, mask))
    chunks, box_in = _chunks_of(image, shape), None
    if (known := _if_known(mask)) is not None:
        mask, box_in = held(known, device), partial(_box_of_array, known, image.shape)
    elif mask.size >= math.prod(shape) and not chain_of(mask := as_lazy(mask)):
        # A task could not hold all the blocks that lie under one of the image's.
        chunks = tuple(map(_blocks_over, mask.chunks, shape))
    return Mask(map_regions(op, mask, chunks=chunks, device=device), box_in)


def as_mask_array(name: str, mask: Any) -> Any:
    mask = mask.data if is_dataarray(mask) else mask
    try:
        return as_array(np.array(mask) if np.isscalar(mask) else mask)
    except ArgumentError as error:
        raise ArgumentError(f"{name} must be an array or shapes: {error}") from None


def covers(shape: Sequence[int], image: Sequence[int]) -> bool:
    """Whether a mask of this shape broadcasts to an image, or is its extent on another grid."""
    pairs = [(m, n) for m, n in zip(shape, image, strict=True) if m not in (1, n)]
    if len(pairs) not in (2, 3) or not all(shape) or len({m < n for m, n in pairs}) > 1:
        return not pairs
    # A volume's levels have a step of their own along z.
    return is_scaled([*map(max, pairs[-2:])], [*map(min, pairs[-2:])])


def is_scaled(extent: Iterable[float], size: Sequence[int]) -> bool:
    """Whether one step, with lengths rounded up or down, takes an extent to a size."""
    pairs = list(zip(extent, size, strict=True))
    least = max(length / (n + 1) for length, n in pairs)
    return least < min(length / (n - 1) if n > 1 else math.inf for length, n in pairs)


def under_centres(span: range, length: int, other: int) -> Column:
    """For some of `length` pixels, which of `other` pixels over that extent lie under them."""
    return (2 * np.arange(span.start, span.stop) + 1) * other // (2 * length)


def picked(block: Block, indices: Sequence[Column]) -> Block:
    """Booleans at these rising indices along each axis, counted from the first of them."""
    xp = module_of(block)
    # Shrinking goes first. Enlarging goes from the last axis, so that most of it copies rows.
    axes = sorted(range(block.ndim), key=lambda n: (len(indices[n]) > block.shape[n], -n))
    for axis in (axis for axis in axes if (np.diff(indices[axis]) != 1).any()):
        before, after = block.shape[:axis], block.shape[axis + 1 :]
        rows = xp.ascontiguousarray(block).reshape(*before, block.shape[axis], -1)
        if rows.shape[-1] % 8 == address_of(rows) % 8 == 0:  # A GPU reads only aligned words.
            rows = rows.view("u8")
        rows = rows.take(xp.asarray(indices[axis] - indices[axis][0]), axis)
        block = rows.view(bool).reshape(*before, -1, *after)
    return block


@dataclass(frozen=True, eq=False)
class _Nearest(Piecewise):
    given: tuple[int, ...]
    device: Device
    most_values: int
    """In a window of a finer mask."""

    def needs(self, region: Region) -> Sequence[Window]:
        ends = [self._under(Region(tuple(s[at] for s in region))) for at in np.s_[:1, -1:]]
        pairs = zip(*ends, strict=True)
        return [[[range(a[0], b[0] + 1) if len(a) else range(0)] for a, b in pairs]]

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        sizes = zip(inputs[0], self.shape, self.given, strict=True)
        return tuple(max(1, edge * n // max(m, n)) for edge, n, m in sizes)

    def axis_to_halve(self, region: Region) -> int | None:
        fits = count_values(self.needs(region)[0]) <= max(region.size, self.most_values)
        return None if fits else int(np.argmax(region.shape))

    def apply(self, region: Region, *windows: Block) -> Block:
        block = to_device(windows[0].astype(bool, copy=False), self.device)
        if not region.size:
            return module_of(block).empty(region.shape, bool)
        return finish(picked(block, self._under(region)))

    def working_bytes(self, region: Region) -> int:
        return 2 * (region.size + count_values(self.needs(region)[0]))

    def _under(self, region: Region) -> list[Column]:
        return list(map(under_centres, region, self.shape, self.given))


def _of_shapes(geometries: NDArray[Any], image: Any, plane: Sequence[int]) -> Mask:
    shape = tuple(image.shape[axis] for axis in plane)
    polygons, values = Polygons.of(geometries, shape, (1, 1)), np.arange(len(geometries) + 1) > 0
    if not isinstance(image, da.Array):
        painted = paint(polygons, values, Region.whole(shape), device_of(image))
        return Mask(_on_axes(painted, plane, image.ndim))
    chunks = tuple(image.chunks[axis] for axis in plane)
    painted = raster_of(polygons, values, shape, planned_device(image), chunks)
    return Mask(_on_axes(painted, plane, image.ndim), partial(_box_of_shapes, polygons, plane))


def _on_axes(mask: Any, axes: Sequence[int], ndim: int) -> Any:
    mask = mask if sorted(axes) == [*axes] else mask.transpose(np.argsort(axes).tolist())
    return mask[tuple(slice(None) if n in axes else None for n in range(ndim))] if ndim else mask


def _chunks_of(image: Any, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    chunks = getattr(image, "chunks", [(length,) for length in shape])
    return tuple(own if length > 1 else (1,) for own, length in zip(chunks, shape, strict=True))


def _blocks_over(sizes: Sequence[int], length: int) -> tuple[int, ...]:
    """Blocks of `length` pixels in all, whose centres each lie in one of another grid's blocks."""
    ends = np.searchsorted(under_centres(range(length), length, sum(sizes)), np.cumsum(sizes))
    return tuple(filter(None, np.diff(ends, prepend=0).tolist()))


def _if_known(mask: Any) -> NDArray[np.bool_] | None:
    """A small mask that costs next to nothing to compute, as a mask of tissue does."""
    if mask.size > _SMALL:
        return None
    if isinstance(mask, da.Array):
        source = source_of(mask)
        if not source or source.origins or (source.device == "cuda" != device_of(mask._meta)):
            return None
        mask = source[Region.whole(mask.shape).key]
    return np.array(to_host(mask), bool)


def _box_of_array(mask: NDArray[np.bool_], shape: tuple[int, ...], region: Region) -> Region:
    under = list(map(under_centres, region, shape, mask.shape))
    window = mask[tuple(slice(each[0], each[-1] + 1) for each in under)]
    for axis, (span, indices) in enumerate(zip(region, under, strict=True)):
        others = tuple(n for n in range(mask.ndim) if n != axis)
        found = np.flatnonzero(np.ravel(window.any(others))[indices - indices[0]])
        region = region.replace(axis, span[found[0] : found[-1] + 1] if len(found) else range(0))
    return region


def _box_of_shapes(polygons: Polygons, plane: Sequence[int], region: Region) -> Region:
    box = polygons.box_in(Region(tuple(region.spans[axis] for axis in plane)))
    return region.replace(plane[0], box.spans[0]).replace(plane[1], box.spans[1])
