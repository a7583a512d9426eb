"""Uncompressed tiles, in either byte order and with any predictor."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.bitstreams.predictor import samples_of
from gpuarrays.codecs.batch import DamagedError, Refusal, batch_fields, shared_grid
from gpuarrays.model import Block, Raw, TiledLevel, Tiles
from gpuarrays.runtime.kernel import Kernel

_PLACE = Kernel(Path(__file__).with_name("raw.cu"), "place_tiles")
_SUMS = {
    "integer": Kernel(Path(__file__).with_name("predictor.cu"), "sum_numbers"),
    "float": Kernel(Path(__file__).with_name("predictor.cu"), "sum_bytes"),
}


def decode_on_device(
    level: TiledLevel, encoding: Raw, data: Block, tiles: Tiles, out: Block
) -> list[Refusal]:
    # The padding of a tile of one row is never read, unless a predictor spreads bytes over it.
    unpadded = (tiles.rows == 1) & (encoding.predictor != "float")
    pixels = np.where(unpadded, tiles.columns, tiles.rows * level.tile_shape[1])
    short = tiles.length < pixels * level.samples * level.dtype.itemsize
    if not short.all():
        whole = tiles[~short]
        number_size = level.dtype.itemsize // (2 if level.dtype.kind == "c" else 1)
        swap = number_size - 1 if encoding.swapped else 0
        grid, batch = shared_grid(level, whole), batch_fields(level, data, whole, out)
        if encoding.predictor == "none":
            _PLACE(grid, *batch, swap)
        else:
            _SUMS[encoding.predictor](grid, *batch, number_size, swap)
    return [
        Refusal(number, "it is short", damaged=False) for number in tiles.number[short].tolist()
    ]


def decode_tile(level: TiledLevel, encoding: Raw, data: memoryview, number: int) -> NDArray[Any]:
    rows, columns = level.extent(number)
    column_bytes = rows * level.samples * level.dtype.itemsize
    # Some writers crop the tiles on the right edge instead of padding them.
    cropped = len(data) == columns * column_bytes or (rows == 1 and encoding.predictor != "float")
    width = columns if cropped else level.tile_shape[1]
    if len(data) < width * column_bytes:
        raise DamagedError(f"it has {len(data)} bytes, and needs {width * column_bytes}")
    stored = np.frombuffer(data[: width * column_bytes], level.dtype)
    return samples_of(stored.reshape(rows, width, level.samples), encoding)
