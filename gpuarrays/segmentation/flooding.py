"""`watershed`: regions that grow from markers.

A flood has three stages, on either device. Each has one answer, in whatever order it is worked out.

1. A pixel's level is the least, over all paths from markers, of the highest value on the path.
2. Its steps are 0 at a marker and beside a lower level, and else count the way to such a pixel.
3. Its parent is the first neighbour with the least level and steps. Parents lead to a marker.

A block is flooded with a halo, whose outermost pixels stand in for all markers beyond it. Nothing
from outside could arrive sooner than they do, so a pixel that they do not take has its true label.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import BlockOp, dataarrays, map_regions, small_array
from gpuarrays.graph.arguments import Axes, as_axes, as_integer, as_real_array
from gpuarrays.graph.find_source import planned_device
from gpuarrays.graph.halo import Halo
from gpuarrays.graph.windows import Window, count_values, join
from gpuarrays.model import Block, Chunks, Device, Region, along
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.kernel import Kernel
from gpuarrays.segmentation import flood_graph, flood_tiles
from gpuarrays.workers.target import block_size

_OVERLAPS = {1: 4096, 2: 1024, 3: 64}
"""The default, by the number of axes."""
_PIECES = {1: 2**22, 2: 2048, 3: 192}
"""The edge of what the host floods at once, likewise."""
_MOST_PIXELS = 2**32 - 2


@dataarrays.flooded
def watershed(
    image: Any,
    markers: Any,
    connectivity: Any = 1,
    *,
    mask: Any = None,
    axes: Axes = None,
    overlap: int | None = None,
) -> Any:
    """Grow a region from each marker, as `skimage.segmentation.watershed` on the whole array.

    The image is a landscape, into which water rises from the markers. Each pixel goes to the marker
    whose water reaches it first.

    Parameters
    ----------
    image
        A dask, CuPy or NumPy array of heights, such as a gradient or a negated distance. NaN is
        higher than any number. As in scikit-image, 64-bit integers are compared as float64.
    markers
        Integers or booleans of the image's shape. Each pixel that is not 0 starts a region with
        that number, which may be negative.
    connectivity
        How many axes one step may move along: 1 joins the pixels that share a face, and 2 adds the
        diagonals of a plane. It may also be a symmetric array of length 3 along each of `axes`.
    mask
        An array of the image's shape. The water stays where it is not 0, and markers elsewhere are
        left out.
    axes
        The one to three axes along which the water spreads; by default all. With ``(1, 2)``, each
        plane of a stack is flooded by itself.
    overlap
        For a lazy array that is larger than one automatic block, how many pixels each block looks
        beyond its edges. It should be more than the width of the largest region. By default it is
        1,024 in a plane, 64 in a volume and 4,096 on a line. It never changes a label.

    Returns
    -------
    labels
        They have the markers' dtype, and are 0 outside the mask and where no water comes. They are
        on the image's device, and are lazy if any input is.

    Raises
    ------
    ArgumentError
        When a lazy result is computed, if something beyond `overlap` could change a block's labels.

    Notes
    -----
    The water reaches a pixel at the lowest level at which a path leads there from a marker. Across
    a plateau or a lake it then moves one step at a time, so those are split midway. A pixel takes
    the label of the neighbour that was reached first. If several were reached together, it prefers
    one that shares a face to a diagonal one, and then the one that comes first in the array.

    Only that last choice differs from scikit-image's, which follows the order of its queue. Ours
    depends on neither the chunks, the device, the markers' numbers nor the position in the image,
    and it keeps each region connected to its marker.

    There is no `compactness` or `watershed_line`, and markers have to be given.

    Examples
    --------
    >>> stained = haematoxylin > 0.05
    >>> distance = ga.ndimage.distance_transform_edt(stained)
    >>> peaks = stained & (distance == ga.ndimage.maximum_filter(distance, 15))
    >>> markers, count = ga.ndimage.label(peaks)
    >>> labels = ga.segmentation.watershed(-distance, markers, mask=stained)
    """
    if markers is None or np.isscalar(markers):
        raise ArgumentError(f"markers must be an array, as from ga.ndimage.label, not {markers!r}")
    arrays = [as_real_array(each) for each in (image, markers, mask)[: 2 if mask is None else 3]]
    shape, dtype = arrays[0].shape, arrays[1].dtype
    for name, other in zip(("markers", "mask"), arrays[1:], strict=False):
        if other.shape != shape:
            raise ArgumentError(f"{name} has shape {other.shape}, but the image has {shape}")
    if dtype.kind == "f":
        raise ArgumentError(f"markers must be integers or booleans, not {dtype}")
    axes = as_axes(axes, len(shape))
    if len(axes) not in _OVERLAPS:
        raise ArgumentError(f"a watershed works along 1 to 3 axes, not {len(axes)}; give axes=")
    offsets = _offsets(connectivity, axes)
    overlap = as_integer("overlap", _OVERLAPS[len(axes)] if overlap is None else overlap, 1)
    lazy = next((each for each in arrays if isinstance(each, da.Array)), None)
    depth = tuple(overlap if axis in axes else 0 for axis in range(len(shape)))
    if lazy is None or not lazy.size:
        halo = Halo(shape, depth, (), axes)
        return map_regions(
            _Watershed(shape, dtype, offsets, axes, halo, len(arrays), "cpu"), *arrays
        )
    device = planned_device(lazy)
    pixels = max(1, block_size(device) // arrays[0].itemsize)
    halo = Halo(shape, depth, (), axes if math.prod(shape[n] for n in axes) <= pixels else ())
    op = _Watershed(shape, dtype, offsets, axes, halo, len(arrays), device)
    labels = map_regions(op, *arrays, chunks=_blocks(lazy.chunks, halo, pixels))
    return labels.rechunk(lazy.chunks, method="tasks")


def _offsets(connectivity: Any, axes: tuple[int, ...]) -> NDArray[np.int64]:
    """From a pixel to each neighbour, in the order that settles ties, along the sorted axes."""
    offsets = np.array([*itertools.product((-1, 0, 1), repeat=len(axes))])
    moves = np.count_nonzero(offsets, axis=1)
    if isinstance(connectivity, list | tuple) or np.ndim(connectivity):
        members = small_array("connectivity", connectivity).astype(bool)
        if members.shape != (3,) * len(axes) or (members != np.flip(members)).any():
            raise ArgumentError(
                f"connectivity must be a number, or symmetric and {(3,) * len(axes)}"
            )
        chosen = members.transpose(np.argsort(axes)).ravel()
    else:
        chosen = moves <= as_integer("connectivity", connectivity, 1)
    return np.concatenate([offsets[chosen & (moves == count)] for count in (1, 2, 3)])


def _blocks(chunks: Chunks, halo: Halo, pixels: int) -> Chunks:
    """The array's own chunks, unless most of the work on those would go into their halos."""
    shape = halo.shape
    least = [n if a in halo.whole else min(n, 2 * halo.depth[a]) for a, n in enumerate(shape)]
    if all(max(sizes) >= edge for sizes, edge in zip(chunks, least, strict=True)):
        return chunks
    edges = [max(1, edge) for edge in least]
    for left, axis in zip(range(len(shape), 0, -1), np.argsort(shape), strict=True):
        most = shape[axis] if halo.depth[axis] else max(chunks[axis])
        edges[axis] = min(most, int(edges[axis] * max(1, pixels / math.prod(edges)) ** (1 / left)))
    return tuple(normalize_chunks(tuple(edges), shape))


def _around(region: Region, halo: Halo) -> Region:
    return Region(tuple(spans[0] for spans in halo.window(region)[0]))


@dataclass(frozen=True, eq=False)
class _Watershed(BlockOp):
    offsets: NDArray[np.int64]
    axes: tuple[int, ...]
    halo: Halo
    inputs: int
    device: Device

    def needs(self, region: Region) -> Sequence[Window]:
        return [self.halo.window(region)[0]] * self.inputs

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        return self.halo.native_chunks(inputs[0])

    def working_bytes(self, region: Region) -> int:
        size = count_values(self.needs(region)[0])
        route = flood_tiles if self.device == "cuda" else flood_graph
        return int(size * (route.bytes_per_value(len(self.offsets)) + 24))

    def apply(self, region: Region, *windows: Block) -> Block:
        xp = module_of(windows[0])
        if not region.size:
            return xp.zeros(region.shape, self.dtype)
        # The host takes much memory for each pixel, so it floods a large block in pieces.
        is_split = self.device == "cpu" and not self.halo.whole
        edges = [max(n, _PIECES[len(self.axes)]) if n and is_split else -1 for n in self.halo.depth]
        chunks, held = normalize_chunks(tuple(edges), region.shape), _around(region, self.halo)
        pieces = (piece.shift(region.start) for piece in Region.grid(chunks).values())
        return join(chunks, (self._labels(piece, held, windows) for piece in pieces))

    def _labels(self, region: Region, held: Region, windows: Sequence[Block]) -> Block:
        """A part of the halo is mostly enough, so that is tried first."""
        xp, narrow = module_of(windows[0]), tuple(-(-n // 4) for n in self.halo.depth)
        for halo in (replace(self.halo, depth=narrow), self.halo):
            box = _around(region, halo)
            image, markers, *mask = (window[box.within(held)] for window in windows)
            cuts = [
                along(axis, end)
                for axis in self.axes
                for end, edge in ((0, 0), (-1, self.shape[axis] - 1))
                if box.spans[axis][end] != edge
            ]
            if not cuts:
                return self._flood(image, markers, *mask)[region.within(box)]
            # No number is sure to be free for the stand-ins, so each marked pixel gets its own.
            marked, numbers = xp.flatnonzero(markers), xp.zeros(box.shape, "u4")
            names = xp.concatenate([xp.zeros(2, self.dtype), markers.take(marked)])
            for cut in cuts:
                numbers[cut] = 1
            numbers.ravel()[marked] = xp.arange(2, len(names), dtype="u4")
            del marked
            numbers = self._flood(image, numbers, *mask)[region.within(box)]
            if not (doubtful := xp.flatnonzero(numbers == 1)[:1].tolist()):
                return names[numbers]
        at = np.add(np.unravel_index(doubtful[0], region.shape), region.start)
        raise ArgumentError(
            f"the watershed's label at {tuple(at.tolist())} may depend on pixels that are more "
            f"than overlap={max(self.halo.depth)} away. Give a larger overlap, more markers or a "
            "tighter mask, or use a coarser level"
        )

    def _flood(self, image: Block, markers: Block, mask: Block | None = None) -> Block:
        """Both routes take a stack of volumes in C order, with values of 4 or 8 bytes."""
        if image.size > _MOST_PIXELS:
            raise ArgumentError(f"one flood takes {_MOST_PIXELS:,} pixels; use smaller chunks")
        count = len(self.axes)
        order = [a for a in range(image.ndim) if a not in self.axes] + sorted(self.axes)
        moved = tuple(image.shape[axis] for axis in order)
        shape = (-1, *moved[-3:]) if count == 3 else (1, *(1,) * (2 - count), -1, *moved[-count:])

        def stacked(array: Block, dtype: Any) -> Block:
            return array.transpose(order).astype(dtype, order="C", copy=False).reshape(shape)

        image, dtype = stacked(image, np.promote_types(image.dtype, "f4")), markers.dtype
        markers = stacked(markers, dtype if dtype.itemsize >= 4 else "i4")
        mask = None if mask is None else stacked(mask, bool)
        offsets = np.pad(self.offsets, ((0, 0), (3 - count, 0)))
        offsets = offsets[(abs(offsets) < image.shape[1:]).all(axis=1)]
        if not len(offsets):
            offsets = np.zeros((1, 3), int)
        route = flood_tiles if Kernel.takes(image) else flood_graph
        labels = route.flood(image, markers, mask, offsets)
        return labels.astype(dtype, copy=False).reshape(moved).transpose(np.argsort(order).tolist())
