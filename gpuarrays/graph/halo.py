"""Functions that need a margin round each block.

A block's window is the block and its halo, cut off at the edges of the array. The function meets
those edges just as it would on the whole array, so it applies its own boundary mode there. Only
wrapping looks at the far side, and the window then continues there.

On a source the window is read from the source, in one task for each block. On any other array it
is cut from the block and its neighbours' rims, in two.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.find_source import source_of
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.source import Derived
from gpuarrays.graph.windows import Window, box_of, read_window
from gpuarrays.model import Block, Chunks, Region
from gpuarrays.runtime.arrays import compact, device_of, meta_for, module_of


@dataclass(frozen=True)
class Stencil:
    function: Callable[[Block, Region], Block]
    """Takes a window and a place in it, and returns that place's results in new memory."""
    dtype: np.dtype[Any]
    depth: tuple[int, ...]
    """For each axis, how far the function looks."""
    bytes_per_value: int
    """The function's peak memory, over the size of its window."""
    wraps: tuple[int, ...] = ()
    """The axes along which the array continues with its far side."""
    whole: tuple[int, ...] = ()
    """The axes that the function has to see whole, such as that of the colours."""

    def window(self, region: Region, shape: Sequence[int]) -> tuple[Window, Region]:
        """A region's window, and the region's place in it."""
        windows = [
            ([range(length)], span)
            if axis in self.whole
            else _window(span, length, self.depth[axis], axis in self.wraps)
            for axis, (span, length) in enumerate(zip(region, shape, strict=True))
        ]
        return [spans for spans, _ in windows], Region(tuple(place for _, place in windows))

    def apply(self, place: Region, window: Block) -> Block:
        if not place.size:
            return module_of(window).empty(place.shape, self.dtype)
        return compact(self.function(window, place))


def apply_stencil(stencil: Stencil, array: Any, box: Region | None = None) -> Any:
    """Lazy in, lazy out; eager in, eager out.

    The result is that for a `box` in the array's coordinates, by default the array's own. It may
    stick out by the stencil's depth. The chunks are the array's, as far as the box allows.
    """
    if not array.ndim:
        raise ArgumentError("expected an array of at least one dimension")
    box = box or Region.whole(array.shape)
    if not isinstance(array, da.Array):
        return stencil.apply(box, array)
    chunks = tuple(
        (len(span),) if axis in stencil.whole else _cut(sizes, span)
        for axis, (sizes, span) in enumerate(zip(array.chunks, box, strict=True))
    )
    if source := source_of(array):
        filtered = _Filtered(box.shape, stencil.dtype, source.device, source, stencil, box.start)
        return filtered.to_dask(chunks)
    return _exchange(stencil, array, box, chunks)


def _cut(sizes: tuple[int, ...], span: range) -> tuple[int, ...]:
    if span == range(sum(sizes)):
        return sizes
    inner = {edge for edge in itertools.accumulate(sizes[:-1]) if span.start < edge < span.stop}
    return tuple(np.diff([span.start, *sorted(inner), span.stop]).tolist())


def _window(span: range, length: int, depth: int, wraps: bool) -> tuple[list[range], range]:
    start, stop = span.start - depth, span.stop + depth
    if not wraps:
        start, stop = min(max(start, 0), length), max(min(stop, length), 0)
    elif stop - start >= length:
        start, stop = 0, length
    place = range(span.start - start, span.stop - start)
    if start < 0:
        return [range(start + length, length), range(stop)], place
    if stop > length:
        return [range(start, length), range(stop - length)], place
    return [range(start, stop)], place


@dataclass(frozen=True)
class _Filtered(Derived):
    stencil: Stencil
    start: tuple[int, ...]

    @property
    def grain(self) -> tuple[int, ...]:
        pairs = enumerate(zip(self.shape, self.source.grain, strict=True))
        return tuple(length if axis in self.stencil.whole else own for axis, (length, own) in pairs)

    @property
    def steps(self) -> int:
        """Wrapping doubles the reads at an edge, for each axis, so it counts as several."""
        return self.source.steps + 1 + 5 * len(self.stencil.wraps)

    def read(self, region: Region) -> Block:
        window, place = self.stencil.window(region.shift(self.start), self.source.shape)
        return self.stencil.apply(place, read_window(self.source, window))

    def working_bytes(self, region: Region) -> int:
        window, _ = self.stencil.window(region.shift(self.start), self.source.shape)
        box = box_of(window)
        filtering = box.size * (self.source.dtype.itemsize + self.stencil.bytes_per_value)
        return max(self.source.working_bytes(box), filtering)


def _exchange(stencil: Stencil, array: da.Array, box: Region, chunks: Chunks) -> da.Array:
    name = f"stencil-{tokenize(array, stencil, box)}"
    inputs, tasks = Inputs(name, [array]), {}
    for index, region in Region.grid(chunks).items():
        window, place = stencil.window(region.shift(box.start), array.shape)
        function = partial(stencil.apply, place)
        tasks[(name, *index)] = inputs.task(function, window, stencil.bytes_per_value)
    meta = meta_for(device_of(array._meta), array.ndim, stencil.dtype)
    return da.Array(inputs.graph(tasks), name, chunks, meta=meta)
