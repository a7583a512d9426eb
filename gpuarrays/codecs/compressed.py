"""TIFF's lossless tiles and Zarr's chunks: decompressed, and then decoded as other tiles are."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.codecs import checksums, decompress, raw
from gpuarrays.codecs.batch import DamagedError, Decoder, Refusal, one_by_one
from gpuarrays.model import Block, Compressed, Raw, TiledLevel, Tiles, Wrapped
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import CHECKSUM_BYTES

_MISMATCH = "its checksum does not match"
_REFUSED = "the GPU does not decode its {} stream"


def decode_on_device(
    level: TiledLevel, encoding: Compressed, data: Block, tiles: Tiles, out: Block
) -> list[Refusal]:
    data, offsets, lengths = decompress.batch(
        encoding.name, data, tiles.offset, tiles.length, level.tile_bytes
    )
    reason = _REFUSED.format(encoding.name)
    refusals = [Refusal(n, reason, damaged=False) for n in tiles.number[lengths < 0].tolist()]
    tiles = replace(tiles, offset=offsets, length=lengths)[lengths >= 0]
    return refusals + raw.decode_on_device(level, encoding.inner, data, tiles, out)


def decode_on_host(
    level: TiledLevel, encoding: Compressed, data: Block, tiles: Tiles, out: NDArray[Any]
) -> list[Refusal]:
    """Through one buffer, which stays in the cache."""
    buffer = np.empty(level.tile_bytes + decompress.SLACK, np.uint8).data

    def decode(stream: memoryview, number: int) -> NDArray[Any]:
        count = decompress.one(encoding.name, stream, buffer)
        return raw.decode_tile(level, encoding.inner, buffer[:count], number)

    return one_by_one(decode, data, tiles, out)


def raw_chunks_on_host(
    level: TiledLevel, encoding: Wrapped, data: Block, tiles: Tiles, out: NDArray[Any]
) -> list[Refusal]:
    """Chunk by chunk through one buffer, which stays in the cache. Planes are copied together."""
    tiles, first = tiles.by_chunk()
    layers = np.broadcast_to(_layers(level, encoding, tiles), len(tiles))
    starts = np.arange(len(tiles))
    if not first.all():
        steps = np.diff((tiles.plane, layers, tiles.top, tiles.left, tiles.rows, tiles.columns))
        starts = starts[first | np.r_[True, (steps.T != (1, 1, 0, 0, 0, 0)).any(axis=1)]]
    columns = (starts, np.diff(starts, append=len(tiles)), layers[starts], first[starts])
    shape, size = (level.depth, *level.tile_shape, level.samples), level.depth * level.tile_bytes
    swapped = isinstance(encoding.inner, Raw) and encoding.inner.swapped
    dtype = level.dtype.newbyteorder() if swapped else level.dtype
    buffer = np.empty(size + decompress.SLACK if encoding.compression else 0, np.uint8).data

    def unwrapped(stored: NDArray[np.uint8]) -> NDArray[Any] | str:
        if encoding.checksum and not checksums.holds(stored):
            return _MISMATCH
        plain = stored.data[: -CHECKSUM_BYTES if encoding.checksum else None]
        if encoding.compression:
            try:
                plain = buffer[: decompress.one(encoding.compression, plain, buffer)]
            except DamagedError as error:
                return str(error)
        return np.ndarray(shape, dtype, plain) if len(plain) == size else _misfit(len(plain), size)

    refusals = []
    for tile, start, count, layer, new in zip(
        tiles[starts], *map(np.ndarray.tolist, columns), strict=True
    ):
        if new:
            chunk = unwrapped(data[tile.offset : tile.offset + tile.length])
        if isinstance(chunk, str):
            numbers = tiles.number[start : start + count].tolist()
            refusals += [Refusal(number, chunk, damaged=True) for number in numbers]
        else:
            (plane, *target), part = tile.overlap(out.shape)
            out[plane : plane + count, *target] = chunk[layer : layer + count, *part]
    return refusals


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
    """Zarr's chunks are checked and decompressed, and then `inner` decodes the tiles in them.

    On the host it gets only JPEG, which is never compressed again.
    """
    tiles, first = tiles.by_chunk()
    offsets, lengths = tiles.offset[first], tiles.length[first]
    size = level.depth * level.tile_bytes
    faults: dict[int, tuple[str, bool]] = {}

    if encoding.checksum:
        lengths = (lengths - CHECKSUM_BYTES).clip(0)
        sound = checksums.hold(data, tiles.offset[first], tiles.length[first], on_device=on_device)
        faults |= dict.fromkeys(np.flatnonzero(~sound), (_MISMATCH, True))
    if encoding.compression:
        chunks = np.setdiff1d(np.arange(len(offsets)), list(faults))
        data, offsets[chunks], lengths[chunks] = decompress.batch(
            encoding.compression, data, offsets[chunks], lengths[chunks], size
        )
        faults |= dict.fromkeys(np.flatnonzero(lengths < 0), (_REFUSED.format(level.codec), False))
    if isinstance(encoding.inner, Raw):
        for chunk in np.flatnonzero(lengths != size).tolist():
            faults.setdefault(chunk, (_misfit(lengths[chunk], size), True))
        lengths = np.full_like(lengths, level.tile_bytes)

    chunk_of = np.cumsum(first) - 1
    starts = offsets[chunk_of] + _layers(level, encoding, tiles) * level.tile_bytes
    tiles, bad = (
        replace(tiles, offset=starts, length=lengths[chunk_of]),
        np.isin(chunk_of, [*faults]),
    )
    refusals = [Refusal(int(tiles.number[row]), *faults[chunk_of[row]]) for row in bad.nonzero()[0]]
    return refusals + ([] if bad.all() else inner(data, tiles[~bad], out))


def _misfit(count: int, size: int) -> str:
    return f"it has {count} bytes, and needs {size}"


def _layers(level: TiledLevel, encoding: Wrapped, tiles: Tiles) -> Column | int:
    """How many planes lie before each tile's in its chunk."""
    if math.prod(encoding.depth) == 1:
        return 0
    leading = level.places(tiles.number)[:-2]
    return np.ravel_multi_index(leading, encoding.depth, mode="wrap")
