"""A level of a TIFF, while it is staged.

Each shard is a file: the lengths of its tiles, as 64-bit integers, and then the tiles.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gpuarrays.codecs import encode
from gpuarrays.codecs.encode import Compression, Packed
from gpuarrays.model import (
    Block,
    Compressed,
    FileKey,
    Level,
    Raw,
    Region,
    TiledLevel,
    TileTable,
    grid_shape,
)
from gpuarrays.model.tiles import Column
from gpuarrays.runtime import pinned
from gpuarrays.storage.location import identify
from gpuarrays.writing.container import StoredLevel
from gpuarrays.writing.pyramid import Index, Resolution
from gpuarrays.writing.store import File, Store

_LENGTH = np.dtype("<i8")
_STREAMS: dict[str, Compression] = {"deflate": "zlib", "zstd": "zstd"}


@dataclass(frozen=True)
class Lossless:
    name: Literal["deflate", "zstd"]
    predicts: bool
    """Whether each sample is stored as its difference from the one on its left."""

    @property
    def tags(self) -> dict[str, Any]:
        return {"compression": _STREAMS[self.name], "predictor": self.predicts or None}

    @property
    def encoding(self) -> Compressed:
        return Compressed(self.name, Raw(predictor="integer" if self.predicts else "none"))

    def encode(self, level: Resolution, region: Region, block: Block) -> Packed:
        pixels, along = level.as_pixels(block), -2 if self.predicts else None
        tile = (*(1,) * (pixels.ndim - 3), *level.chunk[-2:], pixels.shape[-1])
        return encode.encode(pixels, tile, _STREAMS[self.name], checksum=False, difference=along)

    def working_bytes(self, level: Resolution, size: int) -> int:
        return encode.working_bytes(size, level.chunk, level.dtype.itemsize)


@dataclass(frozen=True)
class TiffLevel(StoredLevel):
    tags: Mapping[str, Any]
    """The arguments of tifffile's ``write`` that say how its tiles are encoded."""
    blank: bytes = b""
    """What stands for every tile that the codec leaves out. It is stored once."""
    corrections: Mapping[str, int] = field(default_factory=dict)
    """Values of tags, by their names, that tifffile would not write."""

    @property
    def samples(self) -> int:
        return math.prod(self.plan.chunk[:-2])

    @property
    def grid(self) -> tuple[int, ...]:
        """How many tiles there are along each axis."""
        return grid_shape(self.plan.shape, self.plan.chunk)

    @property
    def planes(self) -> int:
        return math.prod(self.grid[:-2])

    @property
    def reads_back(self) -> bool:
        return isinstance(self.codec, Lossless)

    def key(self, index: Index) -> str:
        return f"{self.path}/{'.'.join(map(str, index))}"

    def tiles(self, index: Index) -> Region:
        """A shard's part of the `grid`."""
        spans = zip(self.plan.region(index), self.plan.chunk, strict=True)
        return Region(tuple(range(span.start // n, -(-span.stop // n)) for span, n in spans))

    def table_size(self, index: Index) -> int:
        return self.tiles(index).size * _LENGTH.itemsize

    def places(self, index: Index, table: bytes, start: int) -> tuple[Column, Column]:
        """The offsets and lengths of a shard's tiles, if the first is at `start`."""
        lengths = np.frombuffer(table, _LENGTH).reshape(self.tiles(index).shape)
        return start + lengths.cumsum().reshape(lengths.shape) - lengths, lengths

    def folders(self) -> list[str]:
        return [self.path]

    def files(self, index: Index, block: Block) -> tuple[dict[str, File], None]:
        packed = self.codec.encode(self.plan, self.plan.region(index), block)
        table = packed.lengths.astype(_LENGTH).tobytes()
        pieces = itertools.chain([table], pinned.pieces(packed.data))
        return {self.key(index): File(len(table) + int(packed.lengths.sum()), pieces)}, None

    def staged(self, store: Store, index: Index) -> tuple[FileKey, Level, Region]:
        assert isinstance(self.codec, Lossless)
        part, size = store / self.key(index), self.table_size(index)
        with part.opened() as stream:
            places = self.places(index, stream.read(size), size)
        offsets, lengths = (each.reshape(-1, *each.shape[-2:]) for each in places)
        file, plan = identify(part.place), self.plan
        shape = (len(offsets), *plan.region(index).shape[-2:], self.samples)
        table, tile = TileTable((file,), offsets, lengths), (plan.chunk[-2], plan.chunk[-1])
        level = TiledLevel(
            self.path, "zyxc", shape, plan.dtype, 0, tile, table, self.codec.encoding
        )
        return file, level, Region.whole(shape)

    def as_planned(self, block: Block, index: Index) -> Block:
        shape, axis = self.plan.region(index).shape, self.plan.sample_axis
        if axis is None:
            return block.reshape(shape)
        pixels = block.reshape(*shape[:axis], *shape[axis + 1 :], shape[axis])
        return np.moveaxis(pixels, -1, axis)
