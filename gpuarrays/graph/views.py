"""Sources that stand for what dask does between our operations: indexing and arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpuarrays.graph.source import Derived, LevelSource, Source
from gpuarrays.graph.windows import Window, box_of, read_window
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import module_of

Pick = int | range | tuple[int, ...]
"""Which indices of an axis are kept. An integer drops the axis, and a range has a step of ±1."""

_MOST_PLANES = 64


def reads_apart(source: Source, axis: int, count: int) -> bool:
    """Whether to read that many indices of an axis one by one, and not all that lie between."""
    return source.grain[axis] == 1 and count <= _MOST_PLANES


@dataclass(frozen=True)
class Indexed(Derived):
    picks: tuple[Pick, ...]
    """One for each of the source's axes."""

    @classmethod
    def of(cls, source: Source, picks: Sequence[Pick]) -> Self:
        shape = tuple(len(pick) for pick in picks if not isinstance(pick, int))
        return cls(shape, source.dtype, source.device, source, tuple(picks))

    @property
    def grain(self) -> tuple[int, ...]:
        pairs = zip(self.source.grain, self.picks, strict=True)
        return tuple(length for length, pick in pairs if not isinstance(pick, int))

    def read(self, region: Region) -> Block:
        window, items = self._under(region)
        block = read_window(self.source, window)
        for axis, item in enumerate(items):
            if isinstance(item, list):
                block = block.take(module_of(block).asarray(item), axis)
        return block[tuple(slice(None) if isinstance(item, list) else item for item in items)]

    def working_bytes(self, region: Region) -> int:
        window, _ = self._under(region)
        return self.source.working_bytes(box_of(window)) + region.size * self.dtype.itemsize

    def _under(self, region: Region) -> tuple[Window, list[Any]]:
        """What to read, and for each axis the index into that."""
        parts = iter(region.key)
        picks = (pick if isinstance(pick, int) else pick[next(parts)] for pick in self.picks)
        plans = [self._along(axis, pick) for axis, pick in enumerate(picks)]
        return [spans for spans, _ in plans], [item for _, item in plans]

    def _along(self, axis: int, pick: Pick) -> tuple[list[range], Any]:
        if isinstance(pick, int):
            return [range(pick, pick + 1)], 0
        if not pick:
            return [range(0)], slice(None)
        if isinstance(pick, range):
            first, last = sorted((pick[0], pick[-1]))
            return [range(first, last + 1)], slice(None, None, pick.step)
        if reads_apart(self.source, axis, len(pick)):
            return [range(index, index + 1) for index in pick], slice(None)
        first = min(pick)
        return [range(first, max(pick) + 1)], [index - first for index in pick]


@dataclass(frozen=True)
class Result:
    """An operand that a source or an earlier call gave: the number of that step."""

    number: int


@dataclass(frozen=True)
class Call:
    function: Callable[..., Block]
    operands: tuple[Any, ...]
    keywords: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Arithmetic(Source):
    """Elementwise calls on scalars and on sources of one shape."""

    program: tuple[Source | Call, ...]
    """The last step gives the values."""
    bytes_per_value: int

    @classmethod
    def of(cls, program: Sequence[Source | Call]) -> Self:
        def nothing(source: Source) -> Block:
            return np.empty((0,) * source.ndim, source.dtype)

        results = [_evaluate(program[: n + 1], nothing) for n in range(len(program))]
        sources = [step for step in program if isinstance(step, Source)]
        size = (len(sources) + 2) * max(result.itemsize for result in results)
        return cls(sources[0].shape, results[-1].dtype, sources[0].device, tuple(program), size)

    @property
    def sources(self) -> list[Source]:
        return [step for step in self.program if isinstance(step, Source)]

    @property
    def origins(self) -> tuple[LevelSource, ...]:
        return tuple(origin for source in self.sources for origin in source.origins)

    @property
    def grain(self) -> tuple[int, ...]:
        return tuple(np.max([source.grain for source in self.sources], axis=0).tolist())

    @property
    def steps(self) -> int:
        return 1 + max(source.steps for source in self.sources)

    def read(self, region: Region) -> Block:
        return _evaluate(self.program, lambda source: source.read(region))

    def working_bytes(self, region: Region) -> int:
        reading = max(source.working_bytes(region) for source in self.sources)
        earlier = sum(source.dtype.itemsize for source in self.sources[:-1])
        return max(reading + region.size * earlier, region.size * self.bytes_per_value)


def _evaluate(program: Sequence[Source | Call], read: Callable[[Source], Block]) -> Block:
    last_use = {
        operand: number
        for number, step in enumerate(program)
        for operand in getattr(step, "operands", ())
        if isinstance(operand, Result)
    }
    live: dict[Result, Block] = {}
    for number, step in enumerate(program):
        if isinstance(step, Source):
            block = read(step)
        else:
            operands = (live[item] if isinstance(item, Result) else item for item in step.operands)
            block = step.function(*operands, **step.keywords)
        live = {name: value for name, value in live.items() if last_use.get(name, 0) > number}
        live[Result(number)] = block
    return block
