"""Tiles, one by one and in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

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
