"""Byte ranges of files, merged into few reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuarrays.model.address import FileKey
from gpuarrays.model.tiles import Column, Tiles, distinct_in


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
        order = offset.argsort(kind="stable")
        start = offset[order] // alignment * alignment
        stop = np.minimum(-(-(offset + length)[order] // alignment) * alignment, file_size)
        reach = np.maximum.accumulate(stop)
        apart = np.ones(len(start) + 1, bool)
        apart[1:-1] = start[1:] > reach[:-1] + gap
        first, last = start[apart[:-1]], reach[apart[1:]]
        return cls(first, last - first)

    def __len__(self) -> int:
        return len(self.offset)

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """Each run's offset in the file, length, and position in the buffer."""
        return zip(self.offset.tolist(), self.length.tolist(), self.position.tolist(), strict=True)

    @property
    def position(self) -> Column:
        """Where each run starts in the buffer."""
        ends: Column = self.length.cumsum()
        return ends - self.length

    @property
    def size(self) -> int:
        return int(self.length.sum())

    def positions(self, offset: Column) -> Column:
        """Where these offsets of the file lie in the buffer."""
        shift: Column = self.position - self.offset
        runs: Column = self.offset.searchsorted(offset, side="right") - 1
        return offset + shift[runs]


@dataclass(frozen=True, eq=False)
class Reads:
    """The runs that hold a batch of tiles, in one buffer, file after file."""

    parts: Sequence[tuple[FileKey, Runs, int]]
    """Each file, its runs, and where in the buffer they start."""
    size: int
    offsets: Column
    """Where each tile lies in the buffer."""

    @classmethod
    def covering(
        cls, files: Sequence[FileKey], tiles: Tiles, *, gap: int, alignment: int = 1
    ) -> Self:
        parts, size, offsets = [], 0, np.empty_like(tiles.offset)
        for number in distinct_in(tiles.file).tolist():
            file, rows = files[number], tiles.file == number
            ranges = tiles.offset[rows], tiles.length[rows]
            runs = Runs.covering(*ranges, file_size=file.size, gap=gap, alignment=alignment)
            start = size + -size % alignment
            parts.append((file, runs, start))
            offsets[rows], size = start + runs.positions(ranges[0]), start + runs.size
        return cls(parts, size, offsets)

    def __len__(self) -> int:
        return sum(len(runs) for _, runs, _ in self.parts)
