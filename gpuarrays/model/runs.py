"""Byte ranges of a file, merged into few reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuarrays.model.tiles import Column


@dataclass(frozen=True, eq=False)
class Runs:
    """Disjoint stretches of a file in ascending order, which lie end to end in one buffer."""

    offset: Column
    length: Column

    @classmethod
    def covering(
        cls, offset: Column, length: Column, *, file_size: int, gap: int = 0, alignment: int = 1
    ) -> Self:
        """Merge ranges that overlap or lie at most `gap` bytes apart.

        The runs start and end on multiples of `alignment`, or at the end of the file.
        """
        order = np.argsort(offset, kind="stable")
        start = offset[order] // alignment * alignment
        stop = np.minimum(-(-(offset + length)[order] // alignment) * alignment, file_size)
        reach = np.maximum.accumulate(stop)
        apart = start[1:] > reach[:-1] + gap
        first, last = start[np.r_[True, apart]], reach[np.r_[apart, True]]
        return cls(first, last - first)

    def __len__(self) -> int:
        return len(self.offset)

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """Each run's offset in the file, length, and position in the buffer."""
        position = self.positions(self.offset)
        return zip(self.offset.tolist(), self.length.tolist(), position.tolist(), strict=True)

    @property
    def size(self) -> int:
        return int(self.length.sum())

    def positions(self, offset: Column) -> Column:
        """Where these offsets of the file lie in the buffer."""
        shift = np.cumsum(self.length) - self.length - self.offset
        return offset + shift[np.searchsorted(self.offset, offset, side="right") - 1]
