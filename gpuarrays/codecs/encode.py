"""From pixels to compressed chunks, on the device that holds them."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.codecs import checksums, nvcomp
from gpuarrays.model import Block, grid_shape
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import CHECKSUM_BYTES
from gpuarrays.runtime.arrays import module_of, to_host
from gpuarrays.runtime.kernel import Kernel
from gpuarrays.runtime.launch_lock import launching
from gpuarrays.runtime.streams import side_stream
from gpuarrays.workers.warn import fall_back

Compression = Literal["zstd", "gzip", "zlib", "none"]

LEVEL = 1
"""Of the host's compressors. Their output is then about the size of nvCOMP's."""

_SOURCE = Path(__file__).with_suffix(".cu")
_PACK = Kernel(_SOURCE, "pack_chunks", (np.dtype("u1"),))
_LARGEST_CHUNK = 1 << 30
"""The kernels count a chunk's bytes in 32 bits."""
_BYTES_PER_BLOCK, _BYTES_PER_TURN = 32 << 10, 2 << 20
"""How much a thread block moves, and how much a thread of the host takes at a time."""
_MOST_SAMPLES = 4
_GZIP_HEADER, _GZIP_TRAILER = 10, 8
_ZLIB_HEADER = (0x78, 0x01)
_ON_HOST: dict[str, Callable[[Any], Any]] = {
    "zstd": lambda data: imagecodecs.zstd_encode(data, LEVEL),
    "gzip": lambda data: imagecodecs.gzip_encode(data, LEVEL),
    "zlib": lambda data: imagecodecs.deflate_encode(data, LEVEL),
    "none": bytes,
}


@dataclass(frozen=True, eq=False)
class Packed:
    """Encoded chunks, end to end in one array of bytes on either device."""

    data: Block
    lengths: Column
    """Zero for a chunk that is absent."""

    @classmethod
    def of(cls, chunks: Iterable[bytes], *, checksum: bool) -> Self:
        parts = [(c, checksums.suffix(c) if c and checksum else b"") for c in chunks]
        data = np.frombuffer(b"".join(part for pair in parts for part in pair), np.uint8)
        return cls(data, np.array([len(chunk) + len(suffix) for chunk, suffix in parts], np.int64))


def encode(
    block: Block,
    chunk: Sequence[int],
    codec: Compression,
    *,
    checksum: bool,
    difference: int | None = None,
) -> Packed:
    """Cut a block into chunks, and compress each. A CRC32C may follow each.

    The chunks and their values are in C order, and padded with zeros. Along the axis `difference`,
    each integer is stored minus the one before it in its chunk, as by TIFF's predictor 2.
    """
    size = math.prod(chunk) * block.itemsize
    difference = None if difference is None else difference % block.ndim
    if Kernel.takes(block) and size <= _LARGEST_CHUNK:
        reason = codec != "none" and nvcomp.why_not(size)
        if not reason:
            # The result belongs to the side stream, so it is only ever read by blocking copies.
            with launching("encode"), side_stream("encode"):
                return _on_device(_cut(block, chunk, difference), size, codec, checksum)
        fall_back("codec", f"chunks are compressed on the CPU: {reason}")
    places, step = [*np.ndindex(grid_shape(block.shape, chunk))], -(-_BYTES_PER_TURN // size)
    turns = (places[first : first + step] for first in range(0, len(places), step))
    work = partial(_on_host, to_host(block), chunk, difference, _ON_HOST[codec])
    return Packed.of(itertools.chain(*map_on_all_cores(work, turns)), checksum=checksum)


def working_bytes(size: int) -> int:
    """About how much device memory it takes to encode `size` bytes."""
    return nvcomp.SCRATCH_BYTES + 5 * size


def _on_host(
    block: NDArray[Any],
    chunk: Sequence[int],
    difference: int | None,
    compress: Callable[[Any], Any],
    places: list[tuple[int, ...]],
) -> list[bytes]:
    values, encoded = np.empty(chunk, block.dtype.newbyteorder("<")), []
    for place in places:
        part = block[tuple(slice(n * k, (n + 1) * k) for n, k in zip(place, chunk, strict=True))]
        if part.shape != values.shape:
            values[...] = 0
        inside = values[tuple(map(slice, part.shape))]
        if part.shape[-1] <= _MOST_SAMPLES and part.strides[-1] != part.itemsize:
            for sample in range(part.shape[-1]):  # NumPy is slow on so short an inner loop.
                inside[..., sample] = part[..., sample]
        else:
            inside[...] = part
        if difference is not None:
            along = np.moveaxis(values.view(f"<u{values.itemsize}"), difference, 0)
            along[1:] -= along[:-1]
        encoded.append(bytes(compress(values.ravel().view(np.uint8).data)))
    return encoded


def _on_device(stack: Block, size: int, codec: Compression, checksum: bool) -> Packed:
    xp, rows = module_of(stack), stack
    lengths = sizes = np.full(len(stack), size)
    if codec != "none":
        rows, lengths = nvcomp.compress("Zstd" if codec == "zstd" else "Gzip", stack, size)
    offsets, sums = np.arange(len(rows)) * rows.shape[1], None
    if codec == "zlib":  # The same deflate stream as gzip's, between other ends.
        start = _GZIP_HEADER - len(_ZLIB_HEADER)
        rows[:, start:_GZIP_HEADER] = xp.asarray(_ZLIB_HEADER, np.uint8)
        offsets, lengths = offsets + start, lengths - start - _GZIP_TRAILER
        sums = checksums.adler32(stack, np.arange(len(stack)) * stack.shape[1], sizes)
    elif checksum:
        sums = checksums.crc32c(rows, offsets, lengths)
    totals = lengths + CHECKSUM_BYTES * (sums is not None)
    moves = xp.asarray(np.column_stack((offsets, lengths, np.cumsum(totals) - totals)))
    packed = xp.empty(int(totals.sum()), np.uint8)
    _PACK((len(rows), _shares(size)), rows, moves, 0 if sums is None else sums, packed)
    return Packed(packed, totals)


def _cut(block: Block, chunk: Sequence[int], difference: int | None) -> Block:
    """The bytes of each chunk, as a row."""
    xp, word = module_of(block), math.gcd(block.itemsize, 8)
    size, parts = math.prod(chunk) * block.itemsize, block.itemsize // word
    stack = xp.empty((math.prod(grid_shape(block.shape, chunk)), nvcomp.aligned(size)), np.uint8)
    axes = [
        (block.shape[n], chunk[n], block.strides[n] // word, n == difference)
        for n in range(block.ndim)
    ]
    table = xp.asarray(np.array([(parts, parts, 1, False), *reversed(axes)], np.int64))
    cut = Kernel(_SOURCE, "cut_chunks", (np.dtype(f"u{word}"),))
    cut((len(stack), _shares(size)), block, table, len(table), stack, stack.shape[1])
    return stack


def _shares(size: int) -> int:
    return -(-size // _BYTES_PER_BLOCK)
