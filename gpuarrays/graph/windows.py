"""Windows: parts of an array that may be in several pieces along an axis."""

import itertools
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from gpuarrays.graph.source import Source
from gpuarrays.model import Block, Chunks, Region
from gpuarrays.runtime.arrays import module_of

Window = Sequence[Sequence[range]]
"""For each axis, the spans that are laid end to end. There are two where a window wraps."""


def window_of(region: Region) -> Window:
    return [[span] for span in region]


def box_of(window: Window) -> Region:
    """A region of the window's shape."""
    return Region.whole([sum(map(len, spans)) for spans in window])


def join(sizes: Chunks, parts: Iterable[Block]) -> Block:
    """Assemble a grid of arrays of these sizes, given in C order. A single one is not copied."""
    places, whole = Region.grid(sizes).values(), None
    for place, part in zip(places, parts, strict=True):
        if len(places) == 1:
            return part
        if whole is None:
            whole = module_of(part).empty(tuple(map(sum, sizes)), part.dtype)
        whole[place.key] = part
    return whole


def read_window(source: Source, window: Window) -> Block:
    sizes = tuple(tuple(map(len, spans)) for spans in window)
    return join(sizes, (source.read(Region(box)) for box in itertools.product(*window)))


class Grid:
    """The blocks of an array."""

    def __init__(self, chunks: Chunks) -> None:
        self._edges = [[0, *itertools.accumulate(sizes)] for sizes in chunks]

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
