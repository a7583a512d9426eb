"""One image of a pyramid, in each of the ways in which it can be stored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model.address import FileKey
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.model.encoding import Encoding, Wrapped
from gpuarrays.model.region import Region
from gpuarrays.model.tiles import Column


@dataclass(frozen=True, eq=False)
class Level(ABC):
    name: str
    """What messages call it: "level 0", "label"."""
    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    background: float
    """The value of pixels that the file does not hold."""

    @property
    @abstractmethod
    def native_chunks(self) -> tuple[int, ...]:
        """The shape of what is decoded together."""

    @property
    @abstractmethod
    def codec(self) -> str: ...

    @property
    def as_stored(self) -> "Level":
        """With its axes in the order in which its tiles hold them."""
        return self

    @property
    def y_axis(self) -> int:
        return self.axes.index("y")

    @property
    def x_axis(self) -> int:
        return self.axes.index("x")

    @property
    def height(self) -> int:
        return self.shape[self.y_axis]

    @property
    def width(self) -> int:
        return self.shape[self.x_axis]


@dataclass(frozen=True, eq=False)
class TileTable:
    """Where the tiles lie, as arrays of (planes, tile rows, tile columns)."""

    files: tuple[FileKey, ...]
    offsets: Column
    lengths: Column
    """Zero marks a tile that was never written."""
    file: Column | int = 0
    """Which of the files holds each tile. It is broadcast to the shape of the others."""


@dataclass(frozen=True, eq=False)
class Shards:
    """The files of a Zarr array: shards that each hold a table, or else one for each chunk."""

    key: Callable[..., str]
    """From a file's place along each leading axis, y and x, to its path in the store."""
    counts: tuple[int, ...]
    """Of the chunks in a file, along those axes."""
    steps: tuple[int, ...]
    """How many entries of a table lie between neighbours along them."""
    entries: int
    """In a table. It is 0 if each file is a bare chunk."""
    table_at_end: bool
    table_checksum: bool
    document: str
    """The path in the store of the array's metadata, if it has any yet."""
    dense: bool
    """Whether its writer stored every file, so that one which is absent has been lost."""


@dataclass(frozen=True, eq=False)
class Holes:
    """The tiles that a level of a pyramid has lost, which are drawn from the level before it."""

    tiles: NDArray[np.bool_]
    """Of (planes, tile rows, tile columns). The level's index has none of them."""
    finer: "TiledLevel"
    steps: tuple[float, float]
    """How many of its pixels make one, down and across."""
    averaged: bool
    """Otherwise the middle one is taken."""


@dataclass(frozen=True, eq=False)
class TiledLevel(Level):
    """A level whose tiles the reader fetches itself. A strip is a tile as wide as the image.

    Its axes are any number of leading ones, then y and x, then any that are interleaved, as
    samples. Each position on the leading axes is a *plane* with its own grid of tiles.
    """

    tile_shape: tuple[int, int]
    index: TileTable | Shards
    encoding: Encoding
    holes: Holes | None = None

    @property
    def native_chunks(self) -> tuple[int, ...]:
        depth = self.encoding.depth if isinstance(self.encoding, Wrapped) else (1,) * self.y_axis
        return (*depth, *self.tile_shape, *self.shape[self.y_axis + 2 :])

    @property
    def codec(self) -> str:
        return self.encoding.name

    @property
    def grid(self) -> tuple[int, int, int]:
        """The number of planes, and of tiles down and across each."""
        (height, width), planes = self.tile_shape, math.prod(self.shape[: self.y_axis])
        return planes, -(-self.height // height), -(-self.width // width)

    @property
    def depth(self) -> int:
        """How many planes' tiles are stored as one."""
        return math.prod(self.native_chunks[: self.y_axis])

    @property
    def samples(self) -> int:
        return math.prod(self.shape[self.y_axis + 2 :])

    @property
    def tile_bytes(self) -> int:
        """The size of a decoded tile."""
        return math.prod(self.tile_shape) * self.samples * self.dtype.itemsize

    def locate(self, number: int) -> tuple[int, int, int]:
        """A tile's plane, and its row and column in the grid."""
        _, down, across = self.grid
        return number // (down * across), number // across % down, number % across

    def places(self, numbers: Column) -> tuple[Column, ...]:
        """Tiles' positions on each leading axis, then their rows and columns."""
        return np.unravel_index(numbers, (*self.shape[: self.y_axis], *self.grid[1:]))

    def chunk_places(self, numbers: Column) -> Column:
        """A row for each tile: its chunk's place along each leading axis, y and x."""
        depth = self.native_chunks[: self.y_axis]
        return np.floor_divide(np.column_stack(self.places(numbers)), (*depth, 1, 1))

    def extent(self, number: int) -> tuple[int, int]:
        """How many of a tile's rows and columns lie in the image."""
        (_, row, column), (height, width) = self.locate(number), self.tile_shape
        return min(height, self.height - row * height), min(width, self.width - column * width)


@dataclass(frozen=True, eq=False)
class TransposedLevel(Level):
    """A level that is stored with its axes in another order."""

    stored: Level
    order: tuple[int | None, ...]
    """For each axis of `stored`, which of this level's it is.

    An axis of length 1 may be in either level alone.
    An interleaved axis that is cut into chunks comes twice: as a leading axis that counts the
    chunks, and as the samples within one.
    """

    @property
    def native_chunks(self) -> tuple[int, ...]:
        *edges, last = self._joined(self.stored.native_chunks)
        # As in a scanner's slide, a pixel's few samples come together.
        has_samples = self.axes[-1] == "c" and self.shape[-1] <= MOST_SAMPLES
        return (*edges, self.shape[-1] if has_samples else last)

    @property
    def codec(self) -> str:
        return self.stored.codec

    @property
    def as_stored(self) -> Level:
        return self.stored

    def stored_region(self, region: Region) -> Region:
        """The box of `stored` that holds a region."""
        spans = [range(1) if axis is None else region.spans[axis] for axis in self.order]
        for inner, axis in enumerate(self.order):
            if axis is not None and (outer := self.order.index(axis)) != inner:
                span, edge = region.spans[axis], self.stored.shape[inner]
                spans[outer] = range(span.start // edge, -(-span.stop // edge))
                spans[inner] = range(edge)
        return Region(tuple(spans))

    def arranged(self, pixels: Any, region: Region) -> Any:
        """A region, from the pixels of its `stored_region`, which may have more axes in front."""
        extra = pixels.ndim - len(self.order)
        moves = np.argsort([axis or 0 for axis in self.order], kind="stable") + extra
        shape = (*pixels.shape[:extra], *self._joined(pixels.shape[extra:]))
        spans = enumerate(zip(region, self._joined(self.stored.native_chunks), strict=True))
        skips = [span.start % edge * (self.order.count(axis) - 1) for axis, (span, edge) in spans]
        key = Region.whole(region.shape).shift(skips).key
        return pixels.transpose(*range(extra), *moves.tolist()).reshape(shape)[..., *key]

    def _joined(self, stored: Sequence[int]) -> tuple[int, ...]:
        lengths = [1] * len(self.shape)
        for axis, length in zip(self.order, stored, strict=True):
            lengths[axis or 0] *= length
        return tuple(lengths)


@dataclass(frozen=True, eq=False)
class DelegatedLevel(Level):
    """A level that has no tile index here, and is read region by region on the host."""

    chunk_shape: tuple[int, ...]
    encoding: str
    reader: str
    """What messages say reads it: "zarr-python", "OpenSlide"."""
    read: Callable[[Region], NDArray[Any]]
    """Raises `CorruptTileError`, with the reason alone, if a chunk of the region is damaged."""
    files: tuple[FileKey, ...] = ()
    """Those that hold it, if the layout does not list them."""

    @property
    def native_chunks(self) -> tuple[int, ...]:
        return self.chunk_shape

    @property
    def codec(self) -> str:
        return self.encoding
