"""Functions that need a margin round each block.

A block's window is the block and its halo, cut off at the edges of the array. The function meets
those edges just as it would on the whole array, so it applies its own boundary mode there. Only
wrapping looks at the far side, and the window then continues there.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.regions import map_regions
from gpuarrays.graph.source import BlockOp
from gpuarrays.graph.windows import Window, count_values
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import compact, module_of


@dataclass(frozen=True)
class Halo:
    """The margin round any region of an array. `Stencil` describes the fields."""

    shape: tuple[int, ...]
    depth: tuple[int, ...]
    wraps: tuple[int, ...]
    whole: tuple[int, ...]

    def window(self, region: Region) -> tuple[Window, Region]:
        """A region's window, and the region's place in it."""
        windows = [
            ([range(length)], span)
            if axis in self.whole
            else _window(span, length, self.depth[axis], axis in self.wraps)
            for axis, (span, length) in enumerate(zip(region, self.shape, strict=True))
        ]
        return [spans for spans, _ in windows], Region(tuple(place for _, place in windows))

    def native_chunks(self, given: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[n] if n in self.whole else edge for n, edge in enumerate(given))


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
    is_pointwise: bool = False
    takes_formulas: bool = False
    """These are as in `BlockOp`."""


def apply_stencil(stencil: Stencil, array: Any, box: Region | None = None) -> Any:
    """The result for a `box` in the array's coordinates, by default the array's own.

    The box may stick out by the stencil's depth. The chunks are the array's, as far as it allows.
    """
    if not array.ndim:
        raise ArgumentError("expected an array of at least one dimension")
    box, chunks = box or Region.whole(array.shape), None
    if isinstance(array, da.Array):
        chunks = tuple(
            (len(span),) if axis in stencil.whole else _cut(sizes, span)
            for axis, (sizes, span) in enumerate(zip(array.chunks, box, strict=True))
        )
    halo = Halo(array.shape, stencil.depth, stencil.wraps, stencil.whole)
    op = _Filter(box.shape, stencil.dtype, stencil, halo, box.start)
    return map_regions(op, array, chunks=chunks)


@dataclass(frozen=True, eq=False)
class _Filter(BlockOp):
    stencil: Stencil
    halo: Halo
    start: tuple[int, ...]

    @property
    def is_pointwise(self) -> bool:
        return self.stencil.is_pointwise

    @property
    def takes_formulas(self) -> bool:
        return self.stencil.takes_formulas or self.is_pointwise

    def needs(self, region: Region) -> Sequence[Window]:
        return [self.halo.window(region.shift(self.start))[0]]

    def apply(self, region: Region, *windows: Block) -> Block:
        if not region.size:
            return module_of(windows[0]).empty(region.shape, self.dtype)
        _, place = self.halo.window(region.shift(self.start))
        return compact(self.stencil.function(windows[0], place))

    def working_bytes(self, region: Region) -> int:
        return count_values(self.needs(region)[0]) * self.stencil.bytes_per_value

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        pairs = enumerate(zip(self.shape, inputs[0], strict=True))
        return tuple(length if axis in self.halo.whole else own for axis, (length, own) in pairs)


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
