"""The distance transform of a lazy array, however far the background is, in two passes.

If a pixel's nearest background lies outside its block, then it lies beyond one of the block's
faces, and nothing on its line along that axis is nearer to the face. A profile holds that nearest
pixel for each line: its position, counted from 1 at the array's end behind it, or 0 for none.

The first pass keeps each block as bits, and finds its own profiles. These are carried along each
axis. The second pass transforms a block by itself, and then tries the profiles beyond its faces.
A face along one axis covers the block's extent along earlier axes, and the array's along later
ones, so that each pixel outside the block is behind exactly one face.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from numpy.typing import NDArray

from gpuarrays.graph.build import graph_of, new_array
from gpuarrays.graph.chunks import without_empty
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.passes import Pass
from gpuarrays.graph.windows import window_of
from gpuarrays.model import Block, Chunks, Device, Region, along
from gpuarrays.ndimage.metric import Metric
from gpuarrays.ndimage.nearest import Nearest
from gpuarrays.runtime.arrays import device_of, finish, module_for, module_of, to_host
from gpuarrays.runtime.memory import reserve
from gpuarrays.workers.tasks import task

_SURVEY_BYTES = 4
_THINNEST, _SMALL = 16, 1 << 24
"""Thinner blocks would have profiles nearly as large as the array, which matters beyond a size."""


@dataclass(frozen=True)
class _Face:
    """What lies before a block along an axis, if `side` is 1, or after it, if that is -1."""

    axis: int
    side: int
    box: Region
    """What the profile covers. Along `axis` it has one value."""


def in_two_passes(metric: Metric, array: da.Array, dtype: np.dtype[Any]) -> da.Array:
    chunks = _thickened(without_empty(array.chunks), metric)
    token, regions = tokenize(metric, array, dtype), Region.grid(chunks)
    name, last = f"edt-profiles-{token}", f"edt-{token}"
    sides = [(axis, side) for axis in metric.weights if len(chunks[axis]) > 1 for side in (1, -1)]
    inputs, tasks = Inputs(name, [array], chunks), dict[Any, Any]()
    inputs.share_reads(chunks)
    layers: defaultdict[tuple[_Face, int], list[Any]] = defaultdict(list)
    blocks = {}
    for number, (index, region) in enumerate(regions.items()):
        survey = partial(_survey, sides, array.shape, region)
        tasks[name, number] = inputs.task(survey, [window_of(region)], _SURVEY_BYTES * region.size)
        for n in range(len(sides) + 1):
            tasks[name, number, n] = (operator.getitem, (name, number), n)
        faces = {}
        for n, (axis, side) in enumerate(sides, 1):
            box = region.replace(axis, range(1))
            for later in (other for other in metric.weights if other > axis):
                box = box.replace(later, range(array.shape[later]))
            face, at = _Face(axis, side, box), index[axis]
            layers[face, at].append(((name, number, n), region.replace(axis, range(1))))
            if 0 <= at - side < len(chunks[axis]):
                faces[face] = _carried(token, face, at - side)
        # Left free, dask would take the blocks in any order, and a filter would hold most of them.
        turn = f"edt-turn-{token}", number
        tasks[turn] = (bool, (turn[0], number - 1) if number else name)
        measure = partial(_measure, metric, dtype, array.shape, region, [*faces])
        blocks[last, *index] = (measure, (name, number, 0), [*faces.values()], turn)
    for (face, at), members in layers.items():
        keys, places = zip(*members, strict=True)
        before = _carried(token, face, at - face.side) if (face, at - face.side) in layers else None
        tasks[_carried(token, face, at)] = (partial(_carry, face.box, places), [*keys], before)
    ends = {(f"edt-end-{token}", n): (len, _carried(token, *each)) for n, each in enumerate(layers)}
    tasks |= ends | {name: (len, [*ends])}  # This waits for the profiles, and gathers none.
    graph = graph_of(last, blocks, Delayed(name, inputs.graph(tasks, layer=Pass)))
    result = new_array(last, graph, chunks, dtype, device_of(array._meta))
    rechunked: da.Array = result.rechunk(array.chunks, method="tasks")
    return rechunked


def _carried(token: str, face: _Face, at: int) -> tuple[Any, ...]:
    """The key of the profile of the blocks at an index along the axis, and all behind them."""
    return f"edt-carried-{token}", face.axis, face.side, at, *face.box.start


def _thickened(chunks: Chunks, metric: Metric) -> Chunks:
    """Joins thin blocks, and cuts them along their longest axis to keep their size."""
    shape, edges = tuple(map(sum, chunks)), [max(sizes) for sizes in chunks]
    size = math.prod(edges)
    thin = [axis for axis in metric.weights if edges[axis] < min(_THINNEST, shape[axis])]
    if not thin or math.prod(shape) <= _SMALL:
        return chunks
    for axis in thin:
        edges[axis] = min(_THINNEST, shape[axis])
    while math.prod(edges) > size and max(edges) >= 2 * _THINNEST:
        edges[edges.index(max(edges))] = -(-max(edges) // 2)
    return tuple(da.core.normalize_chunks(tuple(edges), shape))


def _survey(
    sides: Sequence[tuple[int, int]], shape: tuple[int, ...], region: Region, block: Block
) -> list[Any]:
    mask = block.astype(bool, copy=False)
    found: list[Any] = [(to_host(module_of(mask).packbits(mask.ravel())), device_of(mask))]
    for axis, side in sides:
        inwards, span = mask[along(axis, slice(None, None, -side))], region.spans[axis]
        gaps = to_host(inwards.argmin(axis, keepdims=True))
        is_empty = (gaps == 0) & to_host(inwards[along(axis, slice(1))])
        edge = span.stop if side == 1 else shape[axis] - span.start
        found.append(np.where(is_empty, 0, edge - gaps).astype(np.min_scalar_type(shape[axis])))
    return found


def _carry(
    box: Region, places: Sequence[Region], own: Sequence[NDArray[Any]], before: NDArray[Any] | None
) -> NDArray[Any]:
    profile = np.empty(box.shape, own[0].dtype)
    for place, part in zip(places, own, strict=True):
        profile[place.within(box)] = part
    return profile if before is None else np.maximum(profile, before)


@task
def _measure(
    metric: Metric,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    region: Region,
    faces: Sequence[_Face],
    packed: tuple[NDArray[Any], Device],
    profiles: Sequence[NDArray[Any]],
    turn: object,
) -> Block:
    (bits, device), nearest = packed, Nearest(metric)
    xp, most = module_for(device), max([region.size, *(face.box.size for face in faces)])
    with reserve(device, most * (nearest.bytes_per_value + 2 * metric.dtype.itemsize)):
        mask = xp.unpackbits(xp.asarray(bits))[: region.size].reshape(region.shape).view(bool)
        squares = nearest(mask, Region.whole(region.shape))
        # The last axis has the smallest faces, and what they find narrows the others' search.
        for face, profile in reversed([*zip(faces, profiles, strict=True)]):
            span = region.spans[face.axis]
            edge = span.start if face.side == 1 else shape[face.axis] - span.stop
            _look_beyond(nearest, squares, region, face, profile, edge)
        return finish(metric.distances(squares, dtype))


def _look_beyond(
    nearest: Nearest, squares: Block, region: Region, face: _Face, profile: NDArray[Any], edge: int
) -> None:
    """Lower the block's `squares` where a pixel beyond the face is nearer.

    The face is `edge` pixels from the array's end. Each plane that is parallel to it starts from
    the squares of its distances to the profile, and needs only the passes along the other axes.
    """
    xp, metric, axis = module_of(squares), nearest.metric, face.axis
    others, weight = [other for other in metric.weights if other != axis], metric.weights[axis]
    if not (bound := int(squares.max())):
        return
    box = _within_reach(metric, region, face.box, bound)
    if not (top := int(profile[box.within(face.box)].max())):
        return
    # No pixel of the block is further from the profile's foremost pixel than the far corner is.
    foremost = np.unravel_index(profile[box.within(face.box)].argmax(), box.shape)
    corner = weight * (edge + region.shape[axis] - top) ** 2
    for other in others:
        at, span = box.start[other] + int(foremost[other]), region.spans[other]
        corner += metric.weights[other] * max(at - span.start, span.stop - at) ** 2
    bound, gap = min(bound, corner + 1), edge + 1 - top
    if (depth := min(metric.reach(axis, bound) - gap + 1, region.shape[axis])) <= 0:
        return
    box = _within_reach(metric, region, box, bound - weight * gap**2)
    place = region.shift([-start for start in box.start])
    beyond, part = metric.reach(axis) + 1, profile[box.within(face.box)].astype("i8")
    gaps = xp.asarray(np.where(part, np.minimum(edge + 1 - part, beyond), beyond), metric.dtype)
    inwards, step = squares[along(axis, slice(None, None, face.side))], region.size // box.size or 1
    for start in range(0, depth, step):
        steps = xp.arange(start, min(start + step, depth), dtype=metric.dtype)
        found = gaps + steps.reshape(-1, *[1] * (squares.ndim - 1 - axis))
        found *= found
        found *= weight
        xp.minimum(found, metric.limit, out=found)
        own = inwards[along(axis, slice(start, start + len(steps)))]
        xp.minimum(own, nearest.search(None, found, place, others), out=own)


def _within_reach(metric: Metric, region: Region, box: Region, square: int) -> Region:
    for axis in metric.weights:
        span, whole, reach = region.spans[axis], box.spans[axis], metric.reach(axis, square)
        if len(whole) > len(span):
            start, stop = max(span.start - reach, whole.start), min(span.stop + reach, whole.stop)
            box = box.replace(axis, range(start, stop))
    return box
