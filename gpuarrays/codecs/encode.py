"""From planes of pixels to compressed chunks, on the device that holds them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.codecs import checksums, nvcomp
from gpuarrays.model import Block
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import CHECKSUM_BYTES
from gpuarrays.runtime.arrays import module_of, planes_fields, to_host
from gpuarrays.runtime.kernel import Kernel
from gpuarrays.runtime.launch_lock import launching
from gpuarrays.runtime.streams import side_stream
from gpuarrays.workers.warn import fall_back

Compression = Literal["zstd", "gzip", "zlib", "none"]

LEVEL = 1
"""Of the host's compressors. Their output is then about the size of nvCOMP's."""

_SOURCE = Path(__file__).with_suffix(".cu")
_PACK = Kernel(_SOURCE, "pack_chunks", (np.dtype("u1"),))
_BLOCKS_PER_CHUNK = 8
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


def encode(planes: Block, chunk: tuple[int, int], codec: Compression, *, checksum: bool) -> Packed:
    """Cut (planes, height, width) into chunks, and compress each. A CRC32C may follow each."""
    if Kernel.takes(planes):
        reason = codec != "none" and nvcomp.why_not(math.prod(chunk) * planes.itemsize)
        if not reason:
            # The result belongs to the side stream, so it is only ever read by blocking copies.
            with launching("encode"), side_stream("encode"):
                return _on_device(planes, chunk, codec, checksum)
        fall_back("codec", f"chunks are compressed on the CPU: {reason}")
    pixels = to_host(planes)
    rows = np.ndindex(len(pixels), math.ceil(pixels.shape[1] / chunk[0]))
    encoded = map_on_all_cores(partial(_row_on_host, pixels, chunk, _ON_HOST[codec]), rows)
    return Packed.of((one for row in encoded for one in row), checksum=checksum)


def working_bytes(size: int) -> int:
    """About how much device memory it takes to encode `size` bytes."""
    return nvcomp.SCRATCH_BYTES + 5 * size


def _row_on_host(
    planes: NDArray[Any], chunk: tuple[int, int], compress: Callable[[Any], Any], at: Any
) -> list[bytes]:
    (height, width), (plane, row) = chunk, at
    band, encoded = planes[plane, row * height : (row + 1) * height], []
    values = np.zeros(chunk, planes.dtype.newbyteorder("<"))
    for left in range(0, band.shape[1], width):
        part = band[:, left : left + width]
        values[: len(part), part.shape[1] :] = 0
        values[: len(part), : part.shape[1]] = part
        encoded.append(bytes(compress(values.ravel().view(np.uint8).data)))
    return encoded


def _on_device(planes: Block, chunk: tuple[int, int], codec: Compression, checksum: bool) -> Packed:
    xp, size = module_of(planes), math.prod(chunk) * planes.itemsize
    rows = stack = _cut(planes, chunk)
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
    _PACK((len(rows), _BLOCKS_PER_CHUNK), rows, moves, 0 if sums is None else sums, packed)
    return Packed(packed, totals)


def _cut(planes: Block, chunk: tuple[int, int]) -> Block:
    """The bytes of each chunk, as a row."""
    xp, (height, width) = module_of(planes), chunk
    count = len(planes) * math.ceil(planes.shape[1] / height) * math.ceil(planes.shape[2] / width)
    stack = xp.empty((count, nvcomp.aligned(height * width * planes.itemsize)), np.uint8)
    word = np.dtype(f"u{min(planes.itemsize, 8)}")
    if planes.itemsize > word.itemsize:
        planes, width = xp.ascontiguousarray(planes).view(word), 2 * width
    cut = Kernel(_SOURCE, "cut_chunks", (word,))
    cut((count, _BLOCKS_PER_CHUNK), *planes_fields(planes), height, width, stack, stack.shape[1])
    return stack
