"""Tiles, one by one and in batches, and the byte ranges that hold them, merged into few reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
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
class Reads:
    """The runs that hold a batch of tiles: stretches of files, and their places in one buffer."""

    parts: Sequence[tuple[FileKey, Column]]
    """Each file, with a row for each run: its offset, its length and its position in the buffer."""
    size: int
    offsets: Column
    """Where each tile lies in the buffer."""

    @classmethod
    def covering(
        cls, files: Sequence[FileKey], tiles: Tiles, *, gap: int, alignment: int = 1
    ) -> Self:
        """Merge a file's ranges that overlap or lie within `gap` bytes and two alignments.

        The runs ascend. They start on multiples of `alignment`, in the file and in the buffer, and
        end on one or at the end of the file.
        """
        if not tiles:
            return cls([], 0, tiles.offset)
        gap, offset, pitch = gap + 2 * (alignment - 1), tiles.offset, 1 << 62
        if len(files) > 1:  # As if they lay one after another, too far apart for a run to span two.
            pitch = -(-((offset + tiles.length).max() + gap + 1) // alignment) * alignment
            offset = tiles.file * pitch + offset
        order = slice(None) if (offset[1:] >= offset[:-1]).all() else offset.argsort(kind="stable")
        start = offset[order]
        reach = np.maximum.accumulate(start + tiles.length[order])
        apart = np.ones(len(start) + 1, bool)
        np.greater(start[1:], reach[:-1] + gap, out=apart[1:-1])
        bounds = apart.nonzero()[0]
        first = start[bounds[:-1]] // alignment * alignment
        length = -(-reach[bounds[1:] - 1] // alignment) * alignment - first
        position, (file, within) = length.cumsum() - length, np.divmod(first, pitch)
        if alignment > 1:
            length = np.minimum(length, [files[number].size for number in file.tolist()] - within)
        runs = np.array((within, length, position)).T
        edges = pairwise([0, *((file[1:] != file[:-1]).nonzero()[0] + 1).tolist(), len(runs)])
        parts = [(files[file[begin]], runs[begin:end]) for begin, end in edges]
        shift = (position - first)[first.searchsorted(offset, side="right") - 1]
        return cls(parts, int(position[-1] + length[-1]), offset + shift)

    def __len__(self) -> int:
        return sum(len(runs) for _, runs in self.parts)
