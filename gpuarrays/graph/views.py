"""Operations that stand for what dask does between ours: indexing, transposing and arithmetic."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpuarrays.graph.source import BlockOp, Computed, Source
from gpuarrays.graph.windows import Window, window_of
from gpuarrays.model import Block, Region
from gpuarrays.pointwise import Formula, deferred, is_held, stand_in
from gpuarrays.runtime.arrays import module_of

Pick = int | range | tuple[int, ...] | None
"""Which indices of an axis are kept. An integer drops the axis, and None adds one."""

MOST_PLANES, _DEEPEST_CHUNK = 64, 8


def reads_apart(source: Source, axis: int, count: int) -> bool:
    """Whether to read that many indices of an axis one by one, and not all that lie between."""
    depth = source.native_chunks[axis]
    return depth <= _DEEPEST_CHUNK and depth < source.shape[axis] and count <= MOST_PLANES


def indexed(source: Source, picks: Sequence[Pick]) -> Source:
    shape = tuple(1 if p is None else len(p) for p in picks if not isinstance(p, int))
    old = enumerate(pick for pick in picks if pick is not None)
    apart = tuple(n for n, p in old if isinstance(p, tuple) and reads_apart(source, n, len(p)))
    return Computed.of(Indexed(shape, source.dtype, tuple(picks), apart), [source], source.device)


@dataclass(frozen=True, eq=False)
class Indexed(BlockOp):
    picks: tuple[Pick, ...]
    apart: tuple[int, ...]
    """The input's axes whose picks are read one by one."""

    @property
    def is_pointwise(self) -> bool:
        return is_held(self.dtype) and not any(isinstance(pick, tuple) for pick in self.picks)

    def needs(self, region: Region) -> Sequence[Window]:
        return [[spans for spans, _ in self._under(region)]]

    def apply(self, region: Region, *windows: Block) -> Block:
        (block,), items = windows, [item for _, item in self._under(region)]
        block = deferred(block) if self.is_pointwise else block
        for axis, item in enumerate(items):
            if isinstance(item, list):
                block = block.take(module_of(block).asarray(item), axis)
        rest = (slice(None) if isinstance(item, list) else item for item in items)
        block = block[tuple(None if pick is None else next(rest) for pick in self.picks)]
        block = block[Region.whole(region.shape).key]  # A new axis may be wanted empty.
        # A view with a stride would hold far more memory than the plan counts.
        is_smaller = block.size < windows[0].size and not isinstance(block, Formula)
        return block.copy() if is_smaller else block

    def working_bytes(self, region: Region) -> int:
        return region.size * self.dtype.itemsize

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        edges = iter(inputs[0])
        pairs = [(1 if pick is None else next(edges), pick) for pick in self.picks]
        return tuple(edge for edge, pick in pairs if not isinstance(pick, int))

    def _under(self, region: Region) -> list[tuple[list[range], Any]]:
        """For each of the input's axes, what to read, and the index into that."""
        parts, plans = iter(region.key), []
        for pick in self.picks:
            part = None if isinstance(pick, int) else next(parts)
            if isinstance(pick, int):
                plans.append(([range(pick, pick + 1)], 0))
            elif pick is not None and part:
                plans.append(_along(pick[part], apart=len(plans) in self.apart))
        return plans


def _along(pick: range | tuple[int, ...], *, apart: bool) -> tuple[list[range], Any]:
    if not pick:
        return [range(0)], slice(None)
    if isinstance(pick, range):
        first, last = sorted((pick[0], pick[-1]))
        return [range(first, last + 1)], slice(None, None, pick.step)
    if apart:
        return [range(index, index + 1) for index in pick], slice(None)
    first = min(pick)
    return [range(first, max(pick) + 1)], [index - first for index in pick]


@dataclass(frozen=True, eq=False)
class Transposed(BlockOp):
    axes: tuple[int, ...]

    @property
    def is_pointwise(self) -> bool:
        return is_held(self.dtype)

    def needs(self, region: Region) -> Sequence[Window]:
        return [[[region.spans[self.axes.index(axis)]] for axis in range(len(self.axes))]]

    def apply(self, region: Region, *windows: Block) -> Block:
        return windows[0].transpose(self.axes)

    def working_bytes(self, region: Region) -> int:
        return region.size * self.dtype.itemsize

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(inputs[0][axis] for axis in self.axes)


class Operand(NamedTuple):
    """An argument that is an array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True, eq=False)
class Elementwise(BlockOp):
    function: Callable[..., Block]
    arguments: tuple[Any, ...]
    """Scalars, and an `Operand` for each input. These broadcast as in NumPy."""
    keywords: Mapping[str, Any]
    _is_pointwise: bool = field(init=False)

    @np.errstate(all="ignore")
    def __post_init__(self) -> None:
        operands = [item for item in self.arguments if isinstance(item, Operand)]
        trial = all(is_held(each.dtype) for each in operands) and self._call(
            stand_in(each.dtype) for each in operands
        )
        object.__setattr__(self, "_is_pointwise", isinstance(trial, Formula))

    @property
    def is_pointwise(self) -> bool:
        return self._is_pointwise

    def needs(self, region: Region) -> Sequence[Window]:
        windows = []
        for shape in (item.shape for item in self.arguments if isinstance(item, Operand)):
            axes = zip(shape[::-1], self.shape[::-1], region.spans[::-1], strict=False)
            spans = [span if own == length else range(1) for own, length, span in axes]
            windows.append(window_of(Region(tuple(spans[::-1]))))
        return windows

    def apply(self, region: Region, *windows: Block) -> Block:
        return self._call(map(deferred, windows) if self.is_pointwise else iter(windows))

    def _call(self, blocks: Iterator[Block]) -> Block:
        given = [next(blocks) if isinstance(item, Operand) else item for item in self.arguments]
        return self.function(*given, **self.keywords)

    def working_bytes(self, region: Region) -> int:
        return (1 if self.is_pointwise else 2) * region.size * self.dtype.itemsize

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        padded = [(1,) * (len(self.shape) - len(edges)) + edges for edges in inputs]
        return tuple(np.max(padded, axis=0).tolist())
