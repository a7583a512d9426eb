"""What all decoders have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block, Level, Tiles
from gpuarrays.runtime.arrays import module_of

_PIXELS_PER_THREAD_BLOCK = 1 << 16


class DamagedError(Exception):
    """Why a tile cannot be decoded. The reader adds the file, the level and the tile."""


@dataclass(frozen=True)
class Refusal:
    """A tile that a decoder did not write."""

    row: int
    """Its position in the batch."""
    reason: str
    damaged: bool
    """Whether the tile is certainly corrupt. If not, the host decoder may yet read it."""


HostDecoder: TypeAlias = Callable[[memoryview, int], NDArray[Any]]
"""Takes a tile's bytes and its number, and returns (rows, columns, samples)."""

DeviceDecoder: TypeAlias = Callable[[Block, Tiles, Block], list[Refusal]]
"""Takes a device buffer, tiles whose offsets point into it, and the array to fill."""


def batch_fields(level: Level, data: Block, tiles: Tiles, out: Block) -> tuple[int | Block, ...]:
    """The fields of ``Batch`` in ``tiles.cuh``, for a kernel launch."""
    columns = (tiles.offset, tiles.length, tiles.plane, tiles.top, tiles.left)
    table = module_of(out).asarray(np.stack((*columns, tiles.rows, tiles.columns), axis=1))
    pixel_bytes = level.samples * level.dtype.itemsize
    return (data, table, len(tiles), *level.tile_shape, pixel_bytes, out, *out.shape[1:3])


def shared_grid(level: Level, tiles: Tiles) -> tuple[int, int]:
    """A launch grid in which several thread blocks share each large tile."""
    height, width = level.tile_shape
    return len(tiles), min(1024, -(-height * width // _PIXELS_PER_THREAD_BLOCK))
