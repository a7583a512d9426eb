"""TIFF's lossless tiles and Zarr's chunks: inflated, and then decoded as other tiles are."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.codecs import checksums, decompress, raw
from gpuarrays.codecs.batch import Decoder, Refusal, one_by_one
from gpuarrays.model import Block, Compressed, Raw, TiledLevel, Tiles, Wrapped
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import CHECKSUM_BYTES


def decode_on_device(
    level: TiledLevel, encoding: Compressed, data: Block, tiles: Tiles, out: Block
) -> list[Refusal]:
    plain = decompress.batch(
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
    buffer = np.empty(size + decompress.SLACK, np.uint8).data

    def decode(stream: memoryview, number: int) -> NDArray[Any]:
        count = decompress.one(encoding.name, stream, buffer, size)
        return raw.decode_tile(level, encoding.inner, buffer[:count], number)

    return one_by_one(decode, data, tiles, out)


def decode_chunks(
    level: TiledLevel,
    encoding: Wrapped,
    inner: Decoder,
    data: Block,
    tiles: Tiles,
    out: Block,
    *,
    on_device: bool,
) -> list[Refusal]:
    """Zarr's chunks are checked and inflated, and then `inner` decodes the tiles in them."""
    tiles, first = tiles.by_chunk()
    offsets, lengths = tiles.offset[first], tiles.length[first]
    size = level.depth * level.tile_bytes
    faults: dict[int, tuple[str, bool]] = {}

    if encoding.checksum:
        lengths = (lengths - CHECKSUM_BYTES).clip(0)
        sound = checksums.hold(data, tiles.offset[first], tiles.length[first], on_device=on_device)
        faults |= dict.fromkeys(np.flatnonzero(~sound), ("its checksum does not match", True))
    if encoding.compression:
        chunks = np.setdiff1d(np.arange(len(offsets)), list(faults))
        plain = decompress.batch(
            encoding.compression, data, offsets[chunks], lengths[chunks], size, on_device=on_device
        )
        faults |= {chunks[row]: (reason, not on_device) for row, reason in plain.faults.items()}
        data, offsets[chunks], lengths[chunks] = plain.data, plain.offsets, plain.lengths
    if isinstance(encoding.inner, Raw):
        for chunk in np.flatnonzero(lengths != size).tolist():
            faults.setdefault(chunk, (f"it has {lengths[chunk]} bytes, and needs {size}", True))
        lengths = np.full_like(lengths, level.tile_bytes)

    chunk_of = np.cumsum(first) - 1
    starts = offsets[chunk_of] + _layers(level, encoding, tiles) * level.tile_bytes
    tiles, bad = (
        replace(tiles, offset=starts, length=lengths[chunk_of]),
        np.isin(chunk_of, [*faults]),
    )
    refusals = [Refusal(int(tiles.number[row]), *faults[chunk_of[row]]) for row in bad.nonzero()[0]]
    return refusals + ([] if bad.all() else inner(data, tiles[~bad], out))


def _layers(level: TiledLevel, encoding: Wrapped, tiles: Tiles) -> Column | int:
    """How many planes lie before each tile's in its chunk."""
    if math.prod(encoding.depth) == 1:
        return 0
    leading = level.places(tiles.number)[:-2]
    return np.ravel_multi_index(leading, encoding.depth, mode="wrap")
