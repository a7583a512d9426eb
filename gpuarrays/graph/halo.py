"""Functions that need a margin round each block.

A block's window is the block and its halo, cut off at the edges of the array. The function meets
those edges just as it would on the whole array, so it applies its own boundary mode there. Only
wrapping looks at the far side, and the window then continues there.

On a source the window is read from the source. On any other array it is cut from the neighbouring
blocks. Both take one task for each block.
"""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from gpuarrays.graph.recover import source_of
from gpuarrays.graph.source import Derived
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import compact, device_of, finish, meta_for, module_of
from gpuarrays.runtime.memory import reserve

T = TypeVar("T")


@dataclass(frozen=True)
class Stencil:
    function: Callable[[Block], Block]
    """Keeps the shape, and leaves its argument as it is."""
    dtype: np.dtype[Any]
    depth: tuple[int, ...]
    """For each axis, how far the function looks."""
    wraps: tuple[bool, ...]
    bytes_per_value: int
    """The function's peak memory, over the size of its argument."""

    def window(self, region: Region, shape: Sequence[int]) -> tuple[list[list[range]], Region]:
        """The spans of a region's window along each axis, and the region's place in it."""
        windows = list(map(_window, region, shape, self.depth, self.wraps))
        return [spans for spans, _ in windows], Region(tuple(place for _, place in windows))

    def apply(self, window: Block, place: Region) -> Block:
        if not place.size:
            return module_of(window).empty(place.shape, self.dtype)
        return compact(self.function(window)[place.key])


def apply_stencil(stencil: Stencil, array: Any) -> Any:
    """Lazy in, lazy out with the same chunks; eager in, eager out."""
    if not isinstance(array, da.Array):
        return stencil.apply(array, Region.whole(array.shape))
    if source := source_of(array):
        filtered = _Filtered(source.shape, stencil.dtype, source.device, source, stencil)
        return filtered.to_dask(array.chunks)
    return _exchange(stencil, array)


def _window(span: range, length: int, depth: int, wraps: bool) -> tuple[list[range], range]:
    start, stop = span.start - depth, span.stop + depth
    if not wraps:
        start, stop = max(start, 0), min(stop, length)
    elif stop - start >= length:
        start, stop = 0, length
    place = range(span.start - start, span.stop - start)
    if start < 0:
        return [range(start + length, length), range(stop)], place
    if stop > length:
        return [range(start, length), range(stop - length)], place
    return [range(start, stop)], place


def _join(
    pieces: Sequence[Sequence[T]], get: Callable[[tuple[T, ...]], Block], *chosen: T
) -> Block:
    """Concatenate the grid of arrays that `get` gives for each choice of one piece per axis."""
    if len(chosen) == len(pieces):
        return get(chosen)
    parts = [_join(pieces, get, *chosen, piece) for piece in pieces[len(chosen)]]
    return parts[0] if len(parts) == 1 else module_of(parts[0]).concatenate(parts, len(chosen))


@dataclass(frozen=True)
class _Filtered(Derived):
    stencil: Stencil

    def read(self, region: Region) -> Block:
        spans, place = self.stencil.window(region, self.shape)
        return self.stencil.apply(_join(spans, lambda box: self.source.read(Region(box))), place)

    def working_bytes(self, region: Region) -> int:
        spans, _ = self.stencil.window(region, self.shape)
        window = Region.whole([sum(map(len, axis)) for axis in spans])
        filtering = window.size * (self.source.dtype.itemsize + self.stencil.bytes_per_value)
        return max(self.source.working_bytes(window), filtering)


_Piece = tuple[int, slice]
"""Along one axis: a block's index, and a part of that block."""


def _exchange(stencil: Stencil, array: da.Array) -> da.Array:
    name = f"stencil-{tokenize(array, stencil)}"
    edges = [[0, *itertools.accumulate(sizes)] for sizes in array.chunks]
    tasks = {}
    for index in np.ndindex(*array.numblocks):
        block = Region(tuple(range(e[i], e[i + 1]) for e, i in zip(edges, index, strict=True)))
        spans, place = stencil.window(block, array.shape)
        pieces = list(map(_pieces, spans, edges))
        needed = list(itertools.product(*(sorted({i for i, _ in axis}) for axis in pieces)))
        task = partial(_from_neighbours, stencil, pieces, place, needed)
        tasks[(name, *index)] = (task, *((array.name, *neighbour) for neighbour in needed))
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=[array])  # type: ignore[arg-type, list-item]
    meta = meta_for(device_of(array._meta), array.ndim, stencil.dtype)
    return da.Array(graph, name, array.chunks, meta=meta)


def _pieces(spans: list[range], edges: list[int]) -> list[_Piece]:
    pieces = []
    for span in spans:
        start = span.start
        while start < span.stop:
            index = bisect_right(edges, start) - 1
            stop = min(span.stop, edges[index + 1])
            pieces.append((index, slice(start - edges[index], stop - edges[index])))
            start = stop
    return pieces or [(0, slice(0))]


def _from_neighbours(
    stencil: Stencil,
    pieces: list[list[_Piece]],
    place: Region,
    indices: list[tuple[int, ...]],
    *blocks: Block,
) -> Block:
    by_index = dict(zip(indices, blocks, strict=True))

    def cut(choice: tuple[_Piece, ...]) -> Block:
        return by_index[tuple(index for index, _ in choice)][tuple(part for _, part in choice)]

    with reserve(device_of(blocks[0]), place.size * (blocks[0].itemsize + stencil.bytes_per_value)):
        return finish(stencil.apply(_join(pieces, cut), place))
