"""Zarr's chunks: checked, decompressed, and then decoded as any other tiles are."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays.codecs import checksums, nvcomp
from gpuarrays.codecs.batch import Decoder, Refusal
from gpuarrays.model import Block, Raw, TiledLevel, Tiles, Wrapped
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import CHECKSUM_BYTES
from gpuarrays.runtime.arrays import module_of


def why_not_on_device(level: TiledLevel, encoding: Wrapped, *, trusted: bool) -> str | None:
    if encoding.compression != "zstd":
        return encoding.compression and f"{encoding.compression} has no GPU decoder"
    if not (encoding.checksum or trusted):
        return "its zstd chunks have no checksum, and the store was not opened with trusted=True"
    return nvcomp.why_not(level.depth * level.tile_bytes)


def decode(
    level: TiledLevel,
    encoding: Wrapped,
    inner: Decoder,
    data: Block,
    tiles: Tiles,
    out: Block,
    *,
    on_device: bool,
) -> list[Refusal]:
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
        stack = module_of(out).empty((len(chunks), nvcomp.aligned(size)), np.uint8)
        inflate: Any = (
            _inflate_on_device if on_device else partial(_inflate_on_host, encoding.compression)
        )
        for row, reason in inflate(data, offsets[chunks], lengths[chunks], stack, size).items():
            faults[chunks[row]] = reason, not on_device
        offsets[chunks], lengths[chunks] = np.arange(len(chunks)) * stack.shape[1], size
        data = stack.ravel()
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


def _inflate_on_device(
    data: Block, offsets: Column, lengths: Column, stack: Block, size: int
) -> dict[int, str]:
    if not len(stack):
        return {}
    failed = nvcomp.decompress(data, offsets, lengths, stack, size)
    return dict.fromkeys(failed.tolist(), "nvCOMP does not decode it")


def _inflate_on_host(
    codec: str, data: NDArray[Any], offsets: Column, lengths: Column, stack: NDArray[Any], size: int
) -> dict[int, str]:
    inflate, failed = getattr(imagecodecs, f"{codec}_decode"), {}
    for row, (offset, length) in enumerate(zip(offsets.tolist(), lengths.tolist(), strict=True)):
        stream = data[offset : offset + length]
        try:
            if (count := len(inflate(stream, out=stack[row, :size].data))) != size:
                failed[row] = f"it decompresses to {count} bytes, and needs {size}"
        except (RuntimeError, ValueError) as error:
            failed[row] = f"{codec} cannot decompress it ({error})"
    return failed
