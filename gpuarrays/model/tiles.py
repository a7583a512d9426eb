"""Tiles, one by one and in batches, and the byte ranges that hold them, merged into few reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model.address import FileKey

Column = NDArray[np.int64]


def distinct_in(column: Column) -> Column:
    """As `numpy.unique`, but quick for what is usual: tiles of one file, or of one plane."""
    return column[:1] if (column == column[:1]).all() else np.unique(column)


class Tile(NamedTuple):
    """Where a tile's bytes are, and where its pixels go in (planes, height, width, samples)."""

    number: int
    """Position in the level's flattened tile index."""
    file: int
    """Which of a read's files holds it."""
    offset: int
    length: int
    plane: int
    top: int
    """The row that the tile's first row lands on. Negative if the tile starts above the array."""
    left: int
    rows: int
    """How many of the tile's rows lie in the image. The rest are padding."""
    columns: int

    def overlap(self, shape: Sequence[int]) -> tuple[tuple[int, slice, slice], tuple[slice, slice]]:
        """What the tile shares with an array of this shape, as a key of each of the two."""
        top, left = self.top, self.left
        y0, y1 = max(top, 0), min(top + self.rows, shape[1])
        x0, x1 = max(left, 0), min(left + self.columns, shape[2])
        in_tile = slice(y0 - top, y1 - top), slice(x0 - left, x1 - left)
        return (self.plane, slice(y0, y1), slice(x0, x1)), in_tile


@dataclass(frozen=True, eq=False)
class Tiles:
    """A table with a column for each field of `Tile`."""

    number: Column
    file: Column
    offset: Column
    length: Column
    plane: Column
    top: Column
    left: Column
    rows: Column
    columns: Column

    def __len__(self) -> int:
        return len(self.number)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, name)[rows] for name in Tile._fields))

    def __iter__(self) -> Iterator[Tile]:
        return map(Tile, *(getattr(self, name).tolist() for name in Tile._fields))

    def by_chunk(self) -> tuple[Self, NDArray[np.bool_]]:
        """The tiles with those that share their bytes together, and which start each group."""
        tiles = self[np.lexsort((self.length, self.offset, self.file))]
        places = np.stack((tiles.file, tiles.offset, tiles.length))
        return tiles, np.asarray(np.diff(places, prepend=-1).any(axis=0))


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
