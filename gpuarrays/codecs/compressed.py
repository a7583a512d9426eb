"""TIFF's losslessly compressed tiles: inflated, and then decoded as uncompressed ones are."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.codecs import inflate, raw
from gpuarrays.codecs.batch import Refusal, one_by_one
from gpuarrays.model import Block, Compressed, TiledLevel, Tiles


def decode_on_device(
    level: TiledLevel, encoding: Compressed, data: Block, tiles: Tiles, out: Block
) -> list[Refusal]:
    plain = inflate.batch(
        encoding.name, data, tiles.offset, tiles.length, level.tile_bytes, on_device=True
    )
    refusals = [
        Refusal(int(tiles.number[row]), reason, damaged=False)
        for row, reason in plain.faults.items()
    ]
    sound = np.delete(np.arange(len(tiles)), list(plain.faults))
    tiles = replace(tiles, offset=plain.offsets, length=plain.lengths)[sound]
    return refusals + raw.decode_on_device(level, encoding.inner, plain.data, tiles, out)


def decode_on_host(
    level: TiledLevel, encoding: Compressed, data: Block, tiles: Tiles, out: NDArray[Any]
) -> list[Refusal]:
    """Through one buffer, which stays in the cache."""
    size = level.tile_bytes
    buffer = np.empty(size + inflate.SLACK, np.uint8).data

    def decode(stream: memoryview, number: int) -> NDArray[Any]:
        count = inflate.one(encoding.name, stream, buffer, size)
        return raw.decode_tile(level, encoding.inner, buffer[:count], number)

    return one_by_one(decode, data, tiles, out)
