"""Sources that stand for what dask does between our operations: indexing and arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpuarrays.graph.source import Derived, Source
from gpuarrays.model import Block, Region

Pick = int | range | tuple[int, ...]
"""Which indices of an axis are kept. An integer drops the axis."""


@dataclass(frozen=True)
class Indexed(Derived):
    picks: tuple[Pick, ...]
    """One for each of the source's axes. At most one is a tuple, and then none is an integer."""

    @classmethod
    def of(cls, source: Source, picks: Sequence[Pick]) -> Self:
        shape = tuple(len(pick) for pick in picks if not isinstance(pick, int))
        return cls(shape, source.dtype, source.device, source, tuple(picks))

    @property
    def grain(self) -> tuple[int, ...]:
        pairs = zip(self.source.grain, self.picks, strict=True)
        return tuple(length for length, pick in pairs if not isinstance(pick, int))

    def read(self, region: Region) -> Block:
        under, key = self._under(region)
        return self.source.read(under)[key]

    def working_bytes(self, region: Region) -> int:
        return self.source.working_bytes(self._under(region)[0]) + region.size * self.dtype.itemsize

    def _under(self, region: Region) -> tuple[Region, tuple[Any, ...]]:
        parts = iter(region.key)
        key = (pick if isinstance(pick, int) else _item(pick[next(parts)]) for pick in self.picks)
        return Region.around(tuple(key), self.source.shape)


def _item(indices: range | tuple[int, ...]) -> slice | list[int]:
    if not indices:
        return slice(0)
    if isinstance(indices, tuple):
        return list(indices)
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)


@dataclass(frozen=True)
class Result:
    """An operand that an earlier call gave. Number 0 is the source's block."""

    number: int


@dataclass(frozen=True)
class Call:
    function: Callable[..., Block]
    operands: tuple[Any, ...]
    keywords: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Arithmetic(Derived):
    """Elementwise calls on one source and on scalars. The last gives the values."""

    calls: tuple[Call, ...]
    bytes_per_value: int

    @classmethod
    def of(cls, source: Source, calls: Sequence[Call]) -> Self:
        nothing = np.empty((0,) * source.ndim, source.dtype)
        results = [_evaluate(calls[: n + 1], nothing) for n in range(len(calls))]
        size = 3 * max(result.itemsize for result in results)
        return cls(source.shape, results[-1].dtype, source.device, source, tuple(calls), size)

    def read(self, region: Region) -> Block:
        return _evaluate(self.calls, self.source.read(region))

    def working_bytes(self, region: Region) -> int:
        held = region.size * (self.source.dtype.itemsize + self.bytes_per_value)
        return max(self.source.working_bytes(region), held)


def _evaluate(calls: Sequence[Call], block: Block) -> Block:
    last_use = {
        operand: number
        for number, call in enumerate(calls, 1)
        for operand in call.operands
        if isinstance(operand, Result)
    }
    live = {Result(0): block}
    for number, call in enumerate(calls, 1):
        operands = (live[item] if isinstance(item, Result) else item for item in call.operands)
        block = call.function(*operands, **call.keywords)
        live = {name: value for name, value in live.items() if last_use.get(name, 0) > number}
        live[Result(number)] = block
    return block
