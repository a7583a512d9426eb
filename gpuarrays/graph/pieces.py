"""Operations whose windows can be far larger than their results, such as a strong reduction.

A writer or a later operation may ask a source for any region. Its task then computes one piece of
the region after another, and holds the input of only one at a time.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuarrays.graph.plan import Plan
from gpuarrays.graph.source import BlockOp, Source
from gpuarrays.graph.windows import Window, window_of
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import module_of


@dataclass(frozen=True, eq=False)
class Piecewise(BlockOp):
    @abstractmethod
    def axis_to_halve(self, region: Region) -> int | None:
        """None if the region is best computed at once."""

    def pieces(self, region: Region) -> Iterator[Region]:
        if not region.size or (axis := self.axis_to_halve(region)) is None:
            yield region
            return
        span = region.spans[axis]
        for half in (span[: len(span) // 2], span[len(span) // 2 :]):
            yield from self.pieces(region.replace(axis, half))


@dataclass(frozen=True, eq=False)
class InPieces(Source):
    """The values of `source`, which computes `op`."""

    op: Piecewise
    source: Source

    @property
    def inputs(self) -> Sequence[Source]:
        return (self.source,)

    @property
    def depth(self) -> int:
        return self.source.depth + 1

    @property
    def native_chunks(self) -> tuple[int, ...]:
        return self.source.native_chunks

    def needs(self, region: Region) -> Sequence[tuple[Source, Window]]:
        return [(self.source, window_of(region))] if self._is_one_piece(region) else []

    def step(self, region: Region, results: Mapping[Any, Any], *windows: Block) -> Block:
        if windows:
            return windows[0]
        # A read that is shared with other tasks would be held until this one ends.
        results, out = {key: results[key] for key in self.keys}, None
        for piece in self.op.pieces(region):
            values = read_window(self.source, window_of(piece), results)
            out = module_of(values).empty(region.shape, self.dtype) if out is None else out
            out[piece.within(region)] = values
            del values
        return out

    def step_bytes(self, region: Region) -> int:
        if self._is_one_piece(region):
            return 0
        largest = max(map(self.source.working_bytes, self.op.pieces(region)))
        return region.size * self.dtype.itemsize + largest

    def _is_one_piece(self, region: Region) -> bool:
        return next(self.op.pieces(region)) == region


def read_window(source: Source, window: Window, results: Mapping[Any, Any]) -> Block:
    """For a step that has counted this read among its own working memory."""
    return Plan.reading(source, window, results).run()
