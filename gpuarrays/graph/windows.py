"""Windows: parts of an array that may be in several pieces along an axis."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from gpuarrays.model import Block, Chunks, Region
from gpuarrays.runtime.arrays import module_of

Window = Sequence[Sequence[range]]
"""For each axis, the spans that are laid end to end. There are two where a window wraps."""


def window_of(region: Region) -> Window:
    return [[span] for span in region]


def sizes_of(window: Window) -> Chunks:
    return tuple(tuple(map(len, spans)) for spans in window)


def count_values(window: Window) -> int:
    return math.prod(map(sum, sizes_of(window)))


def join(sizes: Chunks, parts: Iterable[Block]) -> Block:
    """Assemble a grid of arrays of these sizes, given in C order. A single one is not copied."""
    if all(len(axis) == 1 for axis in sizes):
        return next(iter(parts))
    places, whole = Region.grid(sizes).values(), None
    for place, part in zip(places, parts, strict=True):
        if whole is None:
            whole = module_of(part).empty(tuple(map(sum, sizes)), part.dtype)
        whole[place.key] = part
    return whole


def cut_window(array: Block, window: Window) -> Block:
    return join(sizes_of(window), (array[Region(box).key] for box in itertools.product(*window)))


class Grid:
    """The blocks of an array."""

    def __init__(self, chunks: Chunks) -> None:
        self._edges = [[0, *itertools.accumulate(sizes)] for sizes in chunks]

    def block_at(self, point: Sequence[int]) -> tuple[int, ...]:
        """The index of the block that holds a point. Along further axes, it is the first."""
        places = zip(self._edges, itertools.chain(point, itertools.repeat(0)), strict=False)
        return tuple(min(bisect_right(edges, at), len(edges) - 1) - 1 for edges, at in places)

    def cut(self, window: Window) -> tuple[Chunks, list[tuple[tuple[int, ...], Region]]]:
        """The sizes that blocks cut a window into, and each piece's block and place in it."""
        axes = list(map(_pieces, window, self._edges))
        sizes = tuple(tuple(len(span) for _, span in axis) for axis in axes)
        choices = (zip(*choice, strict=True) for choice in itertools.product(*axes))
        return sizes, [(index, Region(spans)) for index, spans in choices]


def _pieces(spans: Iterable[range], edges: Sequence[int]) -> list[tuple[int, range]]:
    found = []
    for span in spans:
        start = span.start
        while start < span.stop:
            index = bisect_right(edges, start) - 1
            stop = min(span.stop, edges[index + 1])
            found.append((index, range(start - edges[index], stop - edges[index])))
            start = stop
    return found or [(0, range(0))]
