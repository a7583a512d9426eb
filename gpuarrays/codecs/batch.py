"""What all decoders have in common."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.faults import outside_cause
from gpuarrays.model import Block, TiledLevel, Tiles
from gpuarrays.runtime.arrays import module_of

_MOST_PIXELS, _FEWEST_PIXELS = 1 << 16, 1 << 12
"""For a thread block, which has to set itself up first."""
_THREAD_BLOCKS = 2048
"""Enough to keep a large GPU busy."""


class DamagedError(Exception):
    """Why a tile cannot be decoded. The reader adds the file, the level and the tile."""


@dataclass(frozen=True)
class Refusal:
    """A tile that a decoder did not write."""

    number: int
    reason: str
    damaged: bool
    """Whether the tile is certainly corrupt. If not, the host decoder may yet read it."""


Decoder: TypeAlias = Callable[[Block, Tiles, Block], list[Refusal]]
"""Takes a buffer, tiles whose offsets point into it, and the array to fill, all on one device."""

TileDecoder: TypeAlias = Callable[[memoryview, int], NDArray[Any]]
"""Takes a tile's bytes and its number, and returns (rows, columns, samples)."""


def one_by_one(
    decode: TileDecoder, data: NDArray[np.uint8], tiles: Tiles, out: NDArray[Any]
) -> list[Refusal]:
    """Decode a batch on the host with a function that takes one tile."""
    refusals = []
    for tile in tiles:
        try:
            pixels = decode(data.data[tile.offset : tile.offset + tile.length], tile.number)
            rows, columns, samples = pixels.shape
            if rows < tile.rows or columns < tile.columns or samples != out.shape[-1]:
                raise DamagedError(
                    f"it decodes to {columns} x {rows} x {samples} values, "
                    f"where the image needs {tile.columns} x {tile.rows} x {out.shape[-1]}"
                )
        except DamagedError as error:
            if cause := outside_cause(error):
                raise cause from None
            refusals.append(Refusal(tile.number, str(error), damaged=True))
        else:
            target, part = tile.overlap(out.shape)
            out[target] = pixels[part]
    return refusals


def batch_fields(
    level: TiledLevel, data: Block, tiles: Tiles, out: Block, extra: bytes = b""
) -> tuple[int | Block, ...]:
    """The fields of ``Batch`` in ``tiles.cuh``. `extra` is uploaded with the tiles, after them."""
    columns = (tiles.offset, tiles.length, tiles.plane, tiles.top, tiles.left)
    rows = np.array((*columns, tiles.rows, tiles.columns)).T.copy()
    table = module_of(out).asarray(np.frombuffer(b"".join((rows.data, extra)), np.uint8))
    pixel_bytes = level.samples * level.dtype.itemsize
    return (data, table, len(tiles), *level.tile_shape, pixel_bytes, out, *out.shape[1:3])


def shared_grid(level: TiledLevel, tiles: Tiles) -> tuple[int, int]:
    """A launch grid in which several thread blocks share a tile, if tiles are large or few."""
    pixels = math.prod(level.tile_shape)
    share = min(_MOST_PIXELS, max(_FEWEST_PIXELS, len(tiles) * pixels // _THREAD_BLOCKS))
    return len(tiles), min(1024, -(-pixels // share))
