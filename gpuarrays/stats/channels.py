"""An array seen as channels, each of which is reduced to one row of a table on the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import dask.array as da
import numpy as np
from dask.delayed import delayed
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import Axes, as_axes
from gpuarrays.graph.build import as_lazy
from gpuarrays.graph.masks import Mask
from gpuarrays.graph.summary import as_one_block, summarise, then
from gpuarrays.model import Block, Device, Region
from gpuarrays.runtime.arrays import computable, device_of, finish, to_device
from gpuarrays.stats.selection import as_mask, regions_to_read
from gpuarrays.stats.walk import Values

Rows = NDArray[Any]

MOST_CHANNELS = 1024
"""Beyond this, a table with up to 65,536 columns gets too large to pass round."""


@dataclass(frozen=True)
class Table:
    """The rows so far, under the numbers of the channels that they belong to."""

    parts: dict[tuple[int, ...], Rows]
    device: Device

    def __sizeof__(self) -> int:
        return sum(rows.nbytes for rows in self.parts.values())

    @property
    def rows(self) -> Rows:
        order = np.argsort([number for numbers in self.parts for number in numbers])
        return np.concatenate(list(self.parts.values()))[order]


@dataclass(frozen=True)
class Channels:
    array: Any
    reduced: tuple[int, ...]
    mask: Mask | None

    @classmethod
    def of(cls, array: Any, axis: Axes, where: Any) -> Self:
        if not array.size:
            raise ArgumentError(f"an array of shape {array.shape} has no values")
        reduced = as_axes(axis, array.ndim, "axis")
        array, reduced = (array, reduced) if array.ndim else (array[None], (0,))
        mask = as_mask(where, array, reduced)
        is_lazy = mask and isinstance(mask.array, da.Array)
        return cls(as_lazy(array) if is_lazy else array, reduced, mask)

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.array.ndim) if axis not in self.reduced)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in self.kept)

    @property
    def length(self) -> int:
        """The number of values in each channel, selected or not."""
        return math.prod(self.array.shape[axis] for axis in self.reduced)

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the values that `tabulate` passes on."""
        return computable(self.array.dtype)

    @property
    def device(self) -> Device:
        return device_of(getattr(self.array, "_meta", self.array))

    @property
    def few(self) -> bool:
        return math.prod(self.shape) <= MOST_CHANNELS

    def require_few(self) -> None:
        if not self.few:
            raise ArgumentError(
                f"axis={self.reduced} leaves {self.shape} channels, and the most is "
                f"{MOST_CHANNELS:,}; axis names the axes to reduce, such as (0, 1) for 'yxc'"
            )

    def result_shape(self, keepdims: bool) -> tuple[int, ...]:
        ones = (1 if n in self.reduced else length for n, length in enumerate(self.array.shape))
        return tuple(ones) if keepdims else self.shape

    def given(self, value: Any) -> Any:
        """A summary that is known already."""
        return (
            delayed(value, pure=True, traverse=False) if isinstance(self.array, da.Array) else value
        )

    def tabulate(
        self, measure: Callable[..., Rows], combine: Callable[[Rows, Rows], Rows], *plans: Any
    ) -> Any:
        """One pass over the array, which gives a summary that is a `Table`.

        `measure` takes a block's `Values`. `plans` are summaries with a row
        for each channel, or one for all, and it gets those channels' rows of each too.
        """
        function = partial(_tabulate, measure, self.kept, self.shape, bool(self.mask))
        arrays, merge = [self.array, *(self.mask or ())[:1]], partial(_merge, combine)
        size, regions = self.dtype.itemsize + bool(self.mask), self._regions
        return summarise(
            function, merge, arrays, size, *plans, takes_formulas=True, regions=regions
        )

    @cached_property
    def _regions(self) -> list[Region]:
        is_lazy = isinstance(self.array, da.Array)
        return (
            regions_to_read(self.mask, self.array.chunks, self.kept)
            if self.mask and is_lazy
            else []
        )

    def deliver(
        self, function: Callable[..., Any], shape: Sequence[int], dtype: Any, *summaries: Any
    ) -> Any:
        """The array that `function` makes of some summaries, the first of which is a table."""
        value = then(partial(_deliver, function, tuple(shape), np.dtype(dtype)), *summaries)
        return as_one_block(value, shape, dtype, self.device)


def _tabulate(
    measure: Callable[..., Rows],
    kept: tuple[int, ...],
    shape: tuple[int, ...],
    has_mask: bool,
    region: Region,
    block: Block,
    *others: Any,
) -> Table:
    numbers = np.arange(math.prod(shape)).reshape(shape)[tuple(region.key[n] for n in kept)].ravel()
    values, plans = Values(block, kept, *others[:has_mask]), others[has_mask:]
    rows = measure(values, *(p[numbers % len(p)] for p in plans))
    return Table({tuple(numbers.tolist()): rows}, device_of(values.stored))


def _merge(combine: Callable[[Rows, Rows], Rows], tables: Sequence[Table]) -> Table:
    parts: dict[tuple[int, ...], Rows] = {}
    for table in tables:
        for numbers, rows in table.parts.items():
            parts[numbers] = combine(parts[numbers], rows) if numbers in parts else rows
    return Table(parts, tables[0].device)


def _deliver(
    function: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    table: Table,
    *others: Any,
) -> Block:
    values = np.asarray(function(table.rows, *others)).astype(dtype).reshape(shape)
    return finish(to_device(values, table.device)) if shape else values[()]
