"""Interpolation at listed points, where only a running task knows which pixels it needs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.chunk import getitem
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Source, map_regions
from gpuarrays.graph.arguments import unmasked
from gpuarrays.graph.build import as_lazy, new_array
from gpuarrays.graph.find_source import planned_device, source_of
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.pieces import Piecewise, read_window
from gpuarrays.graph.windows import Window, count_values, cut_window, window_of
from gpuarrays.model import Block, Chunks, Device, Region
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.ndimage.affine import largest_window
from gpuarrays.ndimage.spline import Spline
from gpuarrays.runtime.arrays import device_of, module_for, module_of, to_device, to_host
from gpuarrays.runtime.memory import reserve
from gpuarrays.workers.target import block_size

_READ_COST = {"cpu": 1 << 18, "cuda": 1 << 24}
"""Starting a read takes about as long as decoding this many values."""
_DENSE, _WORTH_HALVING = 4, 0.75
"""With up to so many pixels for each point, no smaller windows are sought."""
_BLOCK_BYTES_PER_POINT = 16


def stacked(rows: Sequence[Any]) -> Any:
    """Coordinates from one array for each axis.

    dask fuses the work on lazy ones into this step. After its own `stack` it may compute all the
    blocks of one axis first, and hold them.
    """
    if len({row.shape for row in rows}) != 1:
        raise ArgumentError(f"coordinates differ in shape: {[row.shape for row in rows]}")
    if not any(isinstance(row, da.Array) for row in rows):
        return _stack(*rows)
    axes = tuple(range(rows[0].ndim + 1))
    meta = np.empty((0,) * len(axes), np.result_type(*(row.dtype for row in rows)))
    pairs = (item for row in rows for item in (as_lazy(row), axes[1:]))
    return da.blockwise(_stack, axes, *pairs, new_axes={0: len(rows)}, meta=meta)


def _restacked(coordinates: da.Array) -> da.Array:
    """The same values. If they are a result of dask's `stack`, they become one of `stacked`."""
    graph, name, rows = coordinates.dask, coordinates.name, []
    if not name.startswith("stack-") or set(coordinates.chunks[0]) != {1}:
        return coordinates
    parts = (graph.layers, graph.dependencies)
    below = HighLevelGraph(*({k: v for k, v in part.items() if k != name} for part in parts))
    for n in range(len(coordinates)):
        match graph.get((name, n, *(0,) * (coordinates.ndim - 1))):
            case (function, (str(row), *_), (None, *_)) if function is getitem:
                rows.append(new_array(row, below, coordinates.chunks[1:], coordinates.dtype, "cpu"))
            case _:
                return coordinates
    return stacked(rows)  # type: ignore[no-any-return]


def _stack(*rows: Block) -> Block:
    device: Device = "cuda" if "cuda" in map(device_of, rows) else "cpu"
    # Or every thread would hold its rows twice at the same moment.
    with reserve(device, 2 * sum(row.nbytes for row in rows)):
        return module_for(device).stack([to_device(unmasked(row), device) for row in rows])


def sample(array: Any, coordinates: Any, spline: Spline) -> Any:
    """The values at `coordinates`, whose first axis is for the spline's adjacent axes."""
    shape = _in_result(spline, array.shape, coordinates.shape)
    op = _Sampled(shape, spline.dtype, spline, None, array.size, math.prod(shape))
    if not isinstance(array, da.Array) and not isinstance(coordinates, da.Array):
        return map_regions(op, array, coordinates)
    array = as_lazy(array)
    batch = max(1, block_size(planned_device(array)) // _BLOCK_BYTES_PER_POINT)
    if not isinstance(coordinates, da.Array):
        auto = normalize_chunks("auto", coordinates.shape[1:], batch, np.dtype("u1"))
        coordinates = da.from_array(coordinates, (-1, *auto), name=False)
    coordinates = _restacked(coordinates)
    op = replace(op, source=source_of(array), most=largest_window(array, spline), batch=batch)
    chunks = _in_result(spline, array.chunks, coordinates.chunks)
    if op.source or array.size <= op.most:
        return map_regions(op, array, coordinates, chunks=chunks)
    return _from_blocks(op, array, coordinates, chunks)


def _in_result(spline: Spline, own: Sequence[Any], points: Sequence[Any]) -> tuple[Any, ...]:
    """An item for each axis of the result, from those of the array and of the coordinates."""
    return (*own[: spline.axes[0]], *points[1:], *own[spline.axes[-1] + 1 :])


@dataclass(frozen=True, eq=False)
class _Sampled(Piecewise):
    """Its inputs are the array and the coordinates."""

    spline: Spline
    source: Source | None
    """The array's. With one, a task is given none of the array, and reads what its points need."""
    most: int
    """The values in a window."""
    batch: int
    """The points that are computed at a time."""

    @property
    def point_axes(self) -> slice:
        return slice(self.spline.axes[0], self.spline.axes[-1] + 1 - len(self.spline.shape) or None)

    def kept(self, region: Region) -> Region:
        """The part of the array that a region of the result may depend on."""
        spans = list(region)
        spans[self.point_axes] = (range(self.spline.shape[axis]) for axis in self.spline.axes)
        return Region(tuple(spans))

    def needs(self, region: Region) -> Sequence[Window]:
        points = Region((range(len(self.spline.axes)), *region.spans[self.point_axes]))
        pixels = self.spline.nothing if self.source else window_of(self.kept(region))
        return pixels, window_of(points)

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        return _in_result(self.spline, *inputs)

    def axis_to_halve(self, region: Region) -> int | None:
        lengths = region.shape[self.point_axes]
        if max(math.prod(lengths), region.size / MOST_SAMPLES) <= self.batch or max(lengths) == 1:
            return None
        return self.spline.axes[0] + lengths.index(max(lengths))

    def working_bytes(self, region: Region) -> int:
        whole = self.kept(region)
        share = min(1, self.most / max(1, whole.size)) ** (1 / len(self.spline.axes))
        for axis in self.spline.axes:
            whole = whole.replace(axis, range(math.ceil(self.spline.shape[axis] * share)))
        reading = self.source.working_bytes(whole) if self.source else 0
        reading += whole.size * (self.spline.given.itemsize + self.spline.bytes_per_input)
        return reading + self.point_bytes(region, self.batch)

    def point_bytes(self, region: Region, batch: float = math.inf) -> int:
        """For the results, and for copies of the points and of their indices."""
        points = min(batch, math.prod(region.shape[self.point_axes]))
        results = region.size * (2 * self.dtype.itemsize + self.spline.bytes_per_result)
        return results + int(points) * (32 * len(self.spline.axes) + 48)

    def apply(self, region: Region, *windows: Block) -> Block:
        (block, coordinates), kept = windows, self.kept(region)

        def read(window: Window) -> Block:
            if self.source:
                return read_window(self.source, window, {})
            pairs = enumerate(zip(window, block.shape, strict=True))
            axes = self.spline.axes
            return cut_window(block, [own if n in axes else [range(k)] for n, (own, k) in pairs])

        out = self.spline.filled(block, region.shape)
        for piece in self.pieces(region) if region.size else ():
            key = piece.within(region)
            points = coordinates[:, *key[self.point_axes]].astype("f8", order="C", copy=False)
            out[key] = self._values(piece, kept, points, read)
        return out

    def _values(
        self, region: Region, kept: Region, points: Block, read: Callable[[Window], Block]
    ) -> Block:
        listed = points.reshape(len(points), -1)
        if np.isfinite(bounds := _bounds(listed)).all():
            window = self.spline.window(kept, bounds)
            if 0 < count_values(window) <= min(self.most, _DENSE * region.size):
                return self.spline(read(window), window, points)
        parts = (
            (index, self.spline(read(window), window, listed[:, index]))
            for index, window in self._groups(kept, listed)
        )
        return self.assemble(region, points, parts)

    def _groups(self, kept: Region, points: Block) -> Iterator[tuple[Block, Window]]:
        """Halves the box round the points until each window is small, and worth reading."""
        xp, start = module_of(points), _READ_COST[device_of(points)]
        places = self.spline.pixels_under(points)
        others = kept.size // math.prod(self.spline.shape[axis] for axis in self.spline.axes)
        index = xp.flatnonzero(~xp.isnan(places).any(axis=0))
        waiting = [(index, _bounds(places[:, index]))] if index.size else []
        while waiting:
            index, bounds = waiting.pop()
            size = count_values(window := self.spline.window(kept, bounds))
            low, high = bounds[axis := int(np.argmax(np.diff(bounds)))]
            is_dense = size <= min(self.most, max(start, _DENSE * others * index.size))
            if not is_dense and high - low > 2 * self.spline.reach:
                is_low = places[axis, index] <= (low + high) / 2
                halves = [(own, _bounds(places[:, own])) for own in (index[is_low], index[~is_low])]
                apart = sum(count_values(self.spline.window(kept, own)) for _, own in halves)
                if size > min(self.most, start * index.size, (apart + start) / _WORTH_HALVING):
                    waiting += halves
                    continue
            yield index, window

    def assemble(self, region: Region, like: Block, parts: Any) -> Block:
        """A region from the indices of some of its points, each with their values."""
        shape = list(region.shape)
        shape[self.point_axes] = [math.prod(shape[self.point_axes])]
        out = self.spline.filled(like, shape)
        for index, values in parts:
            out[*(slice(None),) * self.spline.axes[0], index] = values
        return out.reshape(region.shape)


def _bounds(points: Block) -> list[tuple[float, float]]:
    ends = module_of(points).stack([end for row in points for end in (row.min(), row.max())])
    return [(low, high) for low, high in to_host(ends).reshape(-1, 2).tolist()]


def _from_blocks(op: _Sampled, array: da.Array, coordinates: da.Array, chunks: Chunks) -> da.Array:
    """For a large array with no source. A graph has to name the blocks that each task uses.

    So the coordinates are computed once now, to learn which blocks they fall in. One task then
    serves the points of one block that fall in one of the array's, and another gathers the results.
    """
    spline, name = op.spline, f"sampled-{tokenize(op, array, coordinates)}"
    edges = [np.cumsum([0, *array.chunks[axis]]) for axis in spline.axes]
    inputs = Inputs(f"survey-{name}", [coordinates])
    survey = {}
    for index, box in Region.grid(((len(edges),), *coordinates.chunks[1:])).items():
        job = inputs.task(partial(_cells_hit, spline, edges), [window_of(box)], 64 * box.size)
        survey[f"survey-{name}", *index[1:]] = job
    graph = inputs.graph(survey)
    delayed = {key[1:]: Delayed(key, graph, layer=f"survey-{name}") for key in survey}
    (found,) = dask.compute(delayed)

    inputs, tasks = Inputs(name, [array, coordinates]), {}
    for index, region in Region.grid(chunks).items():
        points, keys = op.needs(region)[1], []
        for cell in found[index[op.point_axes]] if region.size else ():
            place = np.unravel_index(cell, [len(own) - 1 for own in edges])
            bounds = [(own[n], own[n + 1]) for own, n in zip(edges, place, strict=True)]
            window = spline.window(op.kept(region), bounds)
            size = count_values(window) * spline.bytes_per_input + op.point_bytes(region)
            keys.append((f"part-{name}", *index, cell))
            part = partial(_in_cell, spline, edges, cell, window)
            tasks[keys[-1]] = inputs.task(part, [window, points], size)
        windows = [spline.nothing, [[range(0)]] * coordinates.ndim]
        size = region.size * op.dtype.itemsize
        tasks[name, *index] = inputs.task(partial(_gathered, op, region), windows, size, *keys)
    return new_array(name, inputs.graph(tasks), chunks, op.dtype, device_of(array._meta))


def _cells(spline: Spline, edges: Sequence[Any], points: Block) -> Block:
    """The number of the array's block under each point, or -1 if it gives `cval`."""
    xp, places = module_of(points), spline.pixels_under(points)
    cells = 0
    for own, row in zip(edges, places, strict=True):
        cells = cells * (len(own) - 1) + xp.searchsorted(xp.asarray(own[1:], "f8"), row, "right")
    return xp.where(xp.isnan(places).any(axis=0), -1, cells)


def _cells_hit(spline: Spline, edges: Sequence[Any], points: Block) -> list[int]:
    cells = _cells(spline, edges, points.reshape(len(points), -1).astype("f8", copy=False))
    return [cell for cell in module_of(cells).unique(cells).tolist() if cell >= 0]


def _in_cell(
    spline: Spline, edges: Sequence[Any], cell: int, window: Window, block: Block, points: Block
) -> tuple[Block, Block]:
    points = points.reshape(len(points), -1).astype("f8", copy=False)
    index = module_of(points).flatnonzero(_cells(spline, edges, points) == cell)
    return index, spline(block, window, points[:, index])


def _gathered(op: _Sampled, region: Region, like: Block, _: Block, *parts: Any) -> Block:
    return op.assemble(region, like, parts)
