"""Tasks that work on any window of their input, whatever its chunks.

A source's window is read by the task itself. Any other array's is cut from the blocks it touches.
"""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import dask.array as da
from dask.highlevelgraph import HighLevelGraph

from gpuarrays.graph.recover import source_for
from gpuarrays.graph.source import Source
from gpuarrays.model import Block, Chunks, Device, Region
from gpuarrays.runtime.arrays import device_of, finish, module_of, to_device
from gpuarrays.runtime.memory import reserve
from gpuarrays.runtime.serialise import pickle_cupy_blocks

T = TypeVar("T")
Window = Sequence[Sequence[range]]
"""For each axis, the spans that are laid end to end. There are two where a window wraps."""
Piece = tuple[int, slice]
"""Along one axis: a block's index, and a part of that block."""


def window_of(region: Region) -> Window:
    return [[span] for span in region]


def lengths(window: Window) -> tuple[int, ...]:
    return tuple(sum(map(len, spans)) for spans in window)


def join(parts: Sequence[Sequence[tuple[T, int]]], get: Callable[[tuple[T, ...]], Block]) -> Block:
    """Assemble the arrays that `get` gives for each choice of one (part, length) for each axis."""
    choices = [tuple(part for part, _ in choice) for choice in itertools.product(*parts)]
    if len(choices) == 1:
        return get(choices[0])
    sizes = [[length for _, length in axis] for axis in parts]
    whole = None
    for choice, place in zip(choices, Region.grid(sizes).values(), strict=True):
        part = get(choice)
        if whole is None:
            whole = module_of(part).empty(tuple(map(sum, sizes)), part.dtype)
        whole[place.key] = part
    return whole


def read_window(source: Source, window: Window) -> Block:
    parts = [[(span, len(span)) for span in spans] for spans in window]
    return join(parts, lambda box: source.read(Region(box)))


def pieces(spans: Iterable[range], edges: Sequence[int]) -> list[Piece]:
    """Cut spans at the edges between blocks."""
    found = []
    for span in spans:
        start = span.start
        while start < span.stop:
            index = bisect_right(edges, start) - 1
            stop = min(span.stop, edges[index + 1])
            found.append((index, slice(start - edges[index], stop - edges[index])))
            start = stop
    return found or [(0, slice(0, 0))]


def edges_of(chunks: Chunks) -> list[list[int]]:
    return [[0, *itertools.accumulate(sizes)] for sizes in chunks]


@dataclass(frozen=True)
class _Read:
    source: Source
    window: Window
    keys = ()

    def device(self, blocks: Mapping[Any, Block]) -> Device:
        return self.source.device

    def working_bytes(self) -> int:
        return self.source.working_bytes(Region.whole(lengths(self.window)))

    def __call__(self, blocks: Mapping[Any, Block]) -> Block:
        return read_window(self.source, self.window)


@dataclass(frozen=True)
class _Cut:
    name: str
    pieces: Sequence[Sequence[Piece]]

    @property
    def keys(self) -> list[Any]:
        indices = (sorted({index for index, _ in axis}) for axis in self.pieces)
        return list(itertools.product([self.name], *indices))

    def device(self, blocks: Mapping[Any, Block]) -> Device:
        return device_of(blocks[self.keys[0]])

    def working_bytes(self) -> int:
        return 0

    def __call__(self, blocks: Mapping[Any, Block]) -> Block:
        def cut(choice: tuple[Piece, ...]) -> Block:
            block = blocks[(self.name, *(index for index, _ in choice))]
            return to_device(block[tuple(part for _, part in choice)], self.device(blocks))

        sized = [
            [(piece, piece[1].stop - piece[1].start) for piece in axis] for axis in self.pieces
        ]
        return join(sized, cut)


class Inputs:
    """Makes the tasks of a layer that reads the same windows of some arrays."""

    def __init__(self, arrays: Sequence[da.Array], chunks: Chunks | None = None) -> None:
        """The windows are about as large as `chunks`, which by default are the first array's."""
        self._arrays = arrays
        self.chunks: Chunks = chunks or arrays[0].chunks
        self._sources = [source_for(a, self.chunks + a.chunks[len(self.chunks) :]) for a in arrays]
        self._edges = [edges_of(array.chunks) for array in arrays]

    def task(
        self, function: Callable[..., Any], window: Window, bytes_per_value: int, *keys: Any
    ) -> tuple[Any, ...]:
        """Calls `function` with each array's window, and then with the values of `keys`.

        The windows are on the first array's device. Axes that `window` leaves out are whole.
        `bytes_per_value` is the function's peak memory over the size of the window.
        """
        fetches: list[_Read | _Cut] = []
        size = bytes_per_value * Region.whole(lengths(window)).size
        for array, source, edges in zip(self._arrays, self._sources, self._edges, strict=True):
            whole = [*window, *([range(n)] for n in array.shape[len(window) :])]
            size += array.itemsize * Region.whole(lengths(whole)).size
            fetches.append(
                _Read(source, whole) if source else _Cut(array.name, [*map(pieces, whole, edges)])
            )
        needed = [key for fetch in fetches for key in fetch.keys]
        return (partial(_run, function, fetches, size), *needed, *keys)

    def graph(self, name: str, tasks: Mapping[Any, Any], *others: Any) -> HighLevelGraph:
        """A source's own layers stay in the graph, unused, to tell which files it reads."""
        return HighLevelGraph.from_collections(name, tasks, [*self._arrays, *others])  # type: ignore[list-item]


def _run(function: Callable[..., T], fetches: Sequence[_Read | _Cut], size: int, *values: Any) -> T:
    pickle_cupy_blocks()
    keys = [key for fetch in fetches for key in fetch.keys]
    blocks = dict(zip(keys, values, strict=False))
    device = fetches[0].device(blocks)
    with reserve(device, max(size, *(fetch.working_bytes() for fetch in fetches))):
        first = fetches[0](blocks)
        others = (to_device(fetch(blocks), device_of(first)) for fetch in fetches[1:])
        result = function(first, *others, *values[len(keys) :])
        finish(first)
        return result
