"""TIFF's losslessly compressed tiles: inflated, and then decoded as uncompressed ones are."""

from dataclasses import replace

import numpy as np

from gpuarrays.codecs.batch import Decoder, Refusal
from gpuarrays.codecs.inflate import inflate
from gpuarrays.model import Block, Compressed, TiledLevel, Tiles


def decode(
    level: TiledLevel,
    encoding: Compressed,
    inner: Decoder,
    data: Block,
    tiles: Tiles,
    out: Block,
    *,
    on_device: bool,
) -> list[Refusal]:
    plain = inflate(
        encoding.name, data, tiles.offset, tiles.length, level.tile_bytes, on_device=on_device
    )
    refusals = [
        Refusal(int(tiles.number[row]), reason, damaged=not on_device)
        for row, reason in plain.faults.items()
    ]
    sound = np.delete(np.arange(len(tiles)), list(plain.faults))
    tiles = replace(tiles, offset=plain.offsets, length=plain.lengths)[sound]
    return refusals + (inner(plain.data, tiles, out) if tiles else [])
