"""`map_instances`: a function that labels tiles, over a whole image."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import Axes, as_array, as_axes, as_integer, per_axis
from gpuarrays.graph.build import as_lazy, graph_of, new_array
from gpuarrays.graph.chunks import without_empty
from gpuarrays.graph.find_source import planned_device
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.masks import Mask, mask_for
from gpuarrays.graph.objects import number_objects
from gpuarrays.graph.passes import Pass
from gpuarrays.graph.runs import find_pieces
from gpuarrays.graph.seams import Integers
from gpuarrays.graph.windows import Grid, window_of
from gpuarrays.model import Block, Chunks, Device, Region
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.runtime.arrays import device_of, finish, module_of, to_device, to_host
from gpuarrays.runtime.memory import reserve
from gpuarrays.segmentation import sightings
from gpuarrays.segmentation.sightings import Group, Sightings, Verdict
from gpuarrays.workers.tasks import task

_MOST_ABREAST, _MOST_PIXELS = 4, 1 << 24
"""Of the tiles in one task, unless there is only one."""
_BYTES_PER_TILE_PIXEL, _BYTES_PER_PAINTED_PIXEL = 48, 8


@dataarrays.segmented
def map_instances(
    func: Callable[..., Any],
    x: Any,
    size: int | Sequence[int] = 512,
    overlap: int | Sequence[int] = 64,
    mask: Any = None,
    *,
    axes: Axes = None,
    **kwargs: Any,
) -> Any:
    """Label an image with a function that labels tiles, so that each object is there once, whole.

    Parameters
    ----------
    func
        Takes a CuPy or NumPy copy of a tile, with all its channels, and `kwargs`. It returns an
        array of whole numbers on either device: 0 for the background, and any other number for each
        object. Several threads may call it at once.
    x
        A dask, CuPy or NumPy image or volume.
    size
        The tiles' length along each of `axes`. They are never padded, so along a shorter axis they
        are as long as the image.
    overlap
        The greatest length of an object along each of `axes`. Neighbouring tiles share one pixel
        more, so that some tile has background all round each object.
    mask
        An array on any grid over the same extent, or shapes. Only tiles that touch it are
        labelled, and all their whole objects are kept.
    axes
        The axes that the labels have. The others reach `func` whole. By default they are all the
        axes, apart from a last or a first one of up to 4 colours.
    **kwargs
        Passed on to `func`.

    Returns
    -------
    labels
        int32, numbered from 1 in the order of the objects' first pixels. They are lazy if `x` or
        `mask` is, and any part of them then needs the whole image.

    Raises
    ------
    ArgumentError
        While computing, if an object is longer than `overlap` along an axis that has several tiles.

    Notes
    -----
    Tiles need not agree. Each object gets its outline from one tile: of those that see it whole,
    the one in which it is farthest from an edge. Objects of two tiles count as the same if one
    covers at least a quarter of the other, and more of it than any other object of its tile does.
    An object that only one tile finds is kept. If one tile joins what another parts, and only some
    of the parts are kept, the rest of the clump is an object too.

    Examples
    --------
    >>> def dark_spots(tile):
    ...     spots = ga.ndimage.minimum_filter(tile[..., 0], 3) == 0
    ...     return ga.ndimage.label(spots)[0]
    >>> tissue = ga.color.tissue_mask(slide)
    >>> labels = ga.segmentation.map_instances(dark_spots, slide[0], overlap=96, mask=tissue)
    """
    if not callable(func):
        raise ArgumentError(f"the first argument must be a function, not {type(func).__name__}")
    if lazy := [name for name, value in kwargs.items() if dask.is_dask_collection(value)]:
        raise ArgumentError(f"{lazy[0]} is lazy; compute it first")
    tiles = _Tiles.checked(partial(func, **kwargs), x := as_array(x), size, overlap, axes)
    chosen = None if mask is None or not x.size else mask_for(mask, x, tiles.axes)
    is_lazy = isinstance(x, da.Array) or isinstance(chosen and chosen.array, da.Array)
    if not x.size:
        return (da if is_lazy else module_of(x)).zeros(tiles.shape, dtype=np.int32)
    ranks = _lazily(tiles, as_lazy(x), chosen) if is_lazy else _at_once(tiles, x, chosen)
    return number_objects(ranks, np.int32)[0]


@dataclass(frozen=True)
class _Tiles:
    function: Callable[[Block], Any]
    whole: Region
    """The image, with its channels."""
    axes: tuple[int, ...]
    size: tuple[int, ...]
    overlap: tuple[int, ...]
    """Along an axis with one tile, it is that tile's length."""

    @classmethod
    def checked(cls, function: Any, x: Any, size: Any, overlap: Any, axes: Axes) -> "_Tiles":
        if axes is None:
            ends = (x.ndim - 1, 0) if x.ndim > 2 else ()
            colours = next((axis for axis in ends if x.shape[axis] <= MOST_SAMPLES), None)
            axes = [axis for axis in range(x.ndim) if axis != colours]
        if not (axes := as_axes(axes, x.ndim)):
            raise ArgumentError("expected at least one axis to label")
        sizes = per_axis("size", size, len(axes))
        overlaps, rows = per_axis("overlap", overlap, len(axes)), []
        for axis, edge, shared in sorted(zip(axes, sizes, overlaps, strict=True)):
            edge, shared = as_integer("size", edge, 1), as_integer("overlap", shared, 0)
            if x.shape[axis] <= edge:
                edge = shared = x.shape[axis]
            elif not 0 < shared < edge - 1:
                raise ArgumentError(f"with size={edge}, overlap must be from 1 to {edge - 2}")
            rows.append((axis, edge, shared))
        return cls(function, Region.whole(x.shape), *zip(*rows, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.whole.shape[axis] for axis in self.axes)

    @property
    def _starts(self) -> list[list[list[int]]]:
        """Along each axis, the starts of each group's tiles. The last tile ends with the image."""
        count = int((_MOST_PIXELS / math.prod(self.size)) ** (1 / len(self.size)))
        count, found = min(max(count, 1), _MOST_ABREAST), []
        for length, size, overlap in zip(self.shape, self.size, self.overlap, strict=True):
            starts = [*range(0, length - size, size - overlap - 1), length - size]
            found.append([starts[n : n + count] for n in range(0, len(starts), count)])
        return found

    @property
    def group_chunks(self) -> Chunks:
        """Blocks that each start where a group does."""
        pairs = zip(self._starts, self.shape, strict=True)
        return tuple(tuple(np.diff([s[0] for s in each], append=n).tolist()) for each, n in pairs)

    def groups(self, mask: Mask | None) -> Iterator[tuple[Region, Integers]]:
        """The box round each group that the mask may touch, and the corners of its tiles."""
        for starts in itertools.product(*self._starts):
            pairs = zip(starts, self.size, strict=True)
            box = Region(tuple(range(own[0], own[-1] + size) for own, size in pairs))
            if not (mask and mask.box_in) or mask.box_in(self.with_channels(box)).size:
                yield box, np.array([*itertools.product(*starts)])

    def with_channels(self, box: Region, shape: Sequence[int] | None = None) -> Region:
        """A box in the labels as one in the image, or in a mask that broadcasts to it."""
        spans = dict(zip(self.axes, box, strict=True))
        lengths = enumerate(shape or self.whole.shape)
        return Region(tuple(spans.get(n, range(m)) if m > 1 else range(1) for n, m in lengths))

    def label(
        self, number: int, corners: Integers, pixels: Block, mask: Block = None
    ) -> tuple[Group, tuple[Sightings, int]]:
        """Of one group, from the windows under it."""
        mask = None if mask is None else np.broadcast_to(to_host(mask), pixels.shape)
        stack = module_of(pixels).zeros((len(corners), *self.size), np.int64)
        for n, corner in enumerate((corners - corners[0]).tolist()):
            key = self.with_channels(Region.whole(self.size).shift(corner)).key
            if mask is None or mask[key].any():
                labels = self._checked(self.function(pixels[key].copy()), device_of(pixels))
                stack[n] = (labels.astype(np.int64) * len(corners) + n) * (labels != 0)
        group = Group(number, corners, find_pieces(stack, None)[0].map(to_host))
        return group, (Sightings.of(group, self.shape, self.overlap), group.checksum)

    def _checked(self, labels: Any, device: Device) -> Block:
        if (shape := tuple(getattr(labels, "shape", ()))) != self.size:
            raise ArgumentError(
                f"func must return labels of shape {self.size}, not "
                f"{shape or type(labels).__name__}. If the image has channels, give the labels' "
                "own axes as axes="
            )
        kind = (labels := to_device(labels, device)).dtype.kind
        if not (kind in "iu" or (kind == "f" and (labels % 1 == 0).all())):
            raise ArgumentError(
                f"func must return an integer for each object, not {labels.dtype}; "
                "ga.ndimage.label numbers those of a mask"
            )
        return labels


def _at_once(tiles: _Tiles, x: Block, mask: Mask | None) -> Block:
    arrays, whole, results = [x, mask.array] if mask else [x], Region.whole(tiles.shape), []
    for number, (box, corners) in enumerate(tiles.groups(None)):
        windows = (array[tiles.with_channels(box, array.shape).key] for array in arrays)
        results.append(tiles.label(number, corners, *windows))
    groups, seen = zip(*results, strict=True)
    verdicts = sightings.judge(tiles.overlap, seen, [sightings.shared_pixels(whole, groups)])
    return sightings.paint(whole, device_of(x), groups, verdicts)


def _lazily(tiles: _Tiles, x: da.Array, mask: Mask | None) -> da.Array:
    """Each group is labelled once, and waits on the host until all have been judged."""
    arrays, device = [x, as_lazy(mask.array)] if mask else [x], planned_device(x)
    chunks = without_empty(tuple(x.chunks[axis] for axis in tiles.axes))
    token = tokenize(tiles, arrays)
    name, painted = f"instances-{token}", f"instances-painted-{token}"
    inputs, tasks, boxes = Inputs(name, arrays), dict[Any, Any](), []

    def keys(kind: str, numbers: Sequence[int]) -> list[Any]:
        return [(f"instances-{kind}-{token}", number) for number in numbers]

    for number, (box, corners) in enumerate([*tiles.groups(mask)] or [next(tiles.groups(None))]):
        labelled, group, seen, verdict = (
            keys(kind, [number])[0] for kind in ("tiles", "group", "seen", "verdict")
        )
        windows = [window_of(tiles.with_channels(box, array.shape)) for array in arrays]
        size = _BYTES_PER_TILE_PIXEL * len(corners) * math.prod(tiles.size)
        tasks[labelled] = inputs.task(partial(tiles.label, number, corners), windows, size)
        tasks[group], tasks[seen] = ((operator.getitem, labelled, n) for n in range(2))
        tasks[verdict] = (operator.getitem, name, number)
        boxes.append(box)
    zones = [*_groups_over(tiles.group_chunks, boxes).values()]
    shared = keys("shared", range(len(zones)))
    for key, (region, numbers) in zip(shared, zones, strict=True):
        tasks[key] = (partial(sightings.shared_pixels, region), keys("group", numbers))
    tasks[name] = (partial(sightings.judge, tiles.overlap), keys("seen", range(len(boxes))), shared)
    blocks = {
        (painted, *index): (partial(_paint, region, device), keys("group", n), keys("verdict", n))
        for index, (region, n) in _groups_over(chunks, boxes).items()
    }
    judged = Delayed(name, inputs.graph(tasks, layer=Pass))
    return new_array(painted, graph_of(painted, blocks, judged), chunks, np.dtype("u4"), device)


def _groups_over(
    chunks: Chunks, boxes: Sequence[Region]
) -> dict[tuple[int, ...], tuple[Region, list[int]]]:
    """By a block's index, its region and the numbers of the boxes that reach into it."""
    grid, numbers = Grid(chunks), defaultdict(list)
    for number, box in enumerate(boxes):
        for index, _ in grid.cut(window_of(box))[1]:
            numbers[index].append(number)
    return {index: (region, numbers[index]) for index, region in Region.grid(chunks).items()}


@task
def _paint(region: Region, device: Device, groups: list[Group], verdicts: list[Verdict]) -> Block:
    with reserve(device, _BYTES_PER_PAINTED_PIXEL * region.size):
        return finish(sightings.paint(region, device, groups, verdicts))
