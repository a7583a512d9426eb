"""The argument ``where``: which of an array's axes a mask lies along, and what has to be read."""

from collections.abc import Sequence
from typing import Any

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.masks import Mask, as_mask_array, covers, mask_for
from gpuarrays.graph.polygons import Drawn, are_shapes
from gpuarrays.model import Region
from gpuarrays.model.axes import MOST_SAMPLES

_ALIGNMENT = 16
"""A block is cropped in these steps, since the GPU handles such rows in whole words."""


def as_mask(where: Any, array: Any, reduced: Sequence[int]) -> Mask | None:
    if where is None or where is True:
        return None
    if isinstance(where, Drawn):
        return mask_for(where.shapes, array, where.plane, "where")
    if are_shapes(where):
        return mask_for(where, array, _plane_of(array.shape, reduced), "where")
    mask = as_mask_array("where", where)
    mask = mask if mask.ndim else mask[None]
    last, before = range(array.ndim)[-mask.ndim :], range(array.ndim - 1)[-mask.ndim :]

    def fit(axes: range) -> tuple[bool, bool]:
        if len(axes) != mask.ndim:
            return False, False
        lengths = [array.shape[axis] for axis in axes]
        broadcasts = all(m in (1, n) for m, n in zip(mask.shape, lengths, strict=True))
        return broadcasts, covers(mask.shape, lengths)

    # NumPy's way comes first. The other is for an image whose channels are last.
    return mask_for(mask, array, max(last, before, key=fit) if mask.ndim > 1 else last, "where")


def _plane_of(shape: Sequence[int], reduced: Sequence[int]) -> Sequence[int]:
    """The axes y and x, for shapes. They are the last two, unless channels follow them."""
    last, before = range(len(shape))[-2:], range(len(shape) - 1)[-2:]
    if len(before) == 2 and shape[-1] <= MOST_SAMPLES:
        return before
    if len(shape) == 2 or (len(before) == 2 and shape[-1] >= shape[-3]):
        return last
    if len(shape) > 2 and sorted(reduced) in ([*last], [*before]):
        return sorted(reduced)
    raise ArgumentError(
        f"where has shapes, and it is not clear which axes of {shape} are y and x; name those two "
        "in axis, or pass the mask that shapes.rasterize makes"
    )


def regions_to_read(mask: Mask, chunks: Any, kept: Sequence[int]) -> list[Region]:
    """The parts of the blocks in which the mask selects something, if that is known already.

    Every channel has at least one pixel read, so that it gets its row of a table.
    """
    if not mask.box_in:
        return []
    found: dict[tuple[range, ...], list[Region]] = {}
    blocks = [region for region in Region.grid(chunks).values() if region.size]
    for region in blocks:
        group = found.setdefault(tuple(region.spans[axis] for axis in kept), [])
        if (box := mask.box_in(region)).size:
            group.append(_cropped(region, box, kept))
    for region in blocks:
        if not (group := found[tuple(region.spans[axis] for axis in kept)]):
            group.append(_cropped(region, Region(tuple(span[:1] for span in region)), kept))
    return [region for group in found.values() for region in group]


def _cropped(region: Region, box: Region, kept: Sequence[int]) -> Region:
    for axis, (span, part) in enumerate(zip(region, box.within(region), strict=True)):
        if axis not in kept:
            start, stop = part.start - part.start % _ALIGNMENT, part.stop + -part.stop % _ALIGNMENT
            region = region.replace(axis, span[start:stop])
    return region
