"""From pixels to compressed chunks, on the device that holds them."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Self

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.codecs import checksums, compress
from gpuarrays.model import Block, grid_shape
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import CHECKSUM_BYTES
from gpuarrays.runtime.arrays import address_of, module_of, to_host
from gpuarrays.runtime.kernel import THREADS, WARP, Kernel
from gpuarrays.runtime.launch_lock import launching
from gpuarrays.runtime.streams import side_stream
from gpuarrays.workers.warn import fall_back

Compression = Literal["zstd", "gzip", "zlib", "none"]

LEVEL = 1
"""Of the host's compressors. Their output is then about the size of the device's."""

_SOURCE = Path(__file__).with_suffix(".cu")
_PACK = Kernel(_SOURCE, "pack_parts", (np.dtype("u1"),))
_LARGEST_CHUNK = 1 << 30
"""The kernels count a chunk's bytes in 32 bits."""
_BYTES_PER_SHARE, _BYTES_PER_TURN = 32 << 10, 2 << 20
"""How much of a chunk goes to each thread block or warp, and to each turn of a host thread."""
_SPARE_BYTES = 512
"""For each chunk, however small: its padding, and its rows in the kernels' tables."""
_MOST_SAMPLES = 4
_HEADERS = {
    "zstd": bytes.fromhex("28b52ffd 80 38"),  # A window of 128 KiB, and then the chunk's size.
    "gzip": bytes.fromhex("1f8b 08 00 00000000 00 ff"),
    "zlib": bytes.fromhex("78 01"),
    "none": b"",
}
_SUMS: dict[str, checksums.Name] = {"gzip": "crc32", "zlib": "adler32"}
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

    @classmethod
    def from_parts(cls, xp: ModuleType, parts: Column, *, checksum: bool) -> Self:
        """On the device, from (chunks, parts of each, 2): each part's address and length.

        Parts from another stream have to be kept alive until the current one is done.
        """
        lengths, sizes = parts[..., 1], parts[..., 1].sum(axis=1)
        totals = sizes + CHECKSUM_BYTES * checksum * (sizes > 0)
        starts, out = np.cumsum(totals) - totals, xp.empty(int(totals.sum()), np.uint8)
        places = starts[:, None] + np.cumsum(lengths, axis=1) - lengths
        table = xp.asarray(np.dstack((parts, places)), order="C")
        grid = -(-lengths.size * WARP // THREADS), _shares(int(lengths.max()))
        _PACK(grid, table, lengths.size, out)
        if checksum:
            checksums.put_suffixes(out, starts[sizes > 0], sizes[sizes > 0])
        return cls(out, totals)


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
    if Kernel.takes(block):
        if size <= _LARGEST_CHUNK:
            # The result belongs to the side stream, so it is only ever read by blocking copies.
            with launching("encode"), side_stream("encode"):
                return _on_device(block, chunk, difference, codec, checksum)
        fall_back("codec", "chunks of over 1 GiB are compressed on the CPU")
    places, step = [*np.ndindex(grid_shape(block.shape, chunk))], -(-_BYTES_PER_TURN // size)
    turns = (places[first : first + step] for first in range(0, len(places), step))
    work = partial(_on_host, to_host(block), chunk, difference, _ON_HOST[codec])
    return Packed.of(itertools.chain(*map_on_all_cores(work, turns)), checksum=checksum)


def working_bytes(size: int, chunk: Sequence[int], itemsize: int) -> int:
    """The most device memory that it takes to encode `size` bytes of whole chunks."""
    return 5 * size + size // (math.prod(chunk) * itemsize) * _SPARE_BYTES


def _on_host(
    block: NDArray[Any],
    chunk: Sequence[int],
    difference: int | None,
    squeeze: Callable[[Any], Any],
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
        encoded.append(bytes(squeeze(values.ravel().view(np.uint8).data)))
    return encoded


def _on_device(
    block: Block, chunk: Sequence[int], difference: int | None, codec: Compression, checksum: bool
) -> Packed:
    xp, size = module_of(block), math.prod(chunk) * block.itemsize
    rows = stack = _cut(block, chunk, difference)
    count = len(stack)
    lengths = np.full((count, 1), size)
    if summed := _SUMS.get(codec):
        sums = checksums.of_stretches(
            summed, stack, np.arange(count) * stack.shape[1], lengths[:, 0]
        )
    if codec != "none":
        coding: Any = "zstd" if codec == "zstd" else "deflate"
        rows, lengths = compress.blocks(coding, stack, size, *_neighbours(chunk, block.itemsize))
    del stack

    stated = size.to_bytes(4, "little")
    head = _HEADERS[codec] + stated * (codec == "zstd")
    ends = xp.asarray(np.frombuffer(stated + head, np.uint8))
    # For each chunk, the address and the length of each part.
    parts = np.zeros((count, lengths.shape[1] + 3, 2), np.int64)
    parts[:, 0] = address_of(ends) + len(stated), len(head)
    parts[:, 1:-2] = np.stack([_addresses(rows).reshape(lengths.shape), lengths], axis=-1)
    if summed:
        parts[:, -2, 0], parts[:, -2, 1] = _addresses(sums), sums.itemsize
        parts[:, -1] = address_of(ends), len(stated) * (codec == "gzip")
    return Packed.from_parts(xp, parts, checksum=checksum)


def _neighbours(chunk: Sequence[int], itemsize: int) -> tuple[int, int]:
    """How many bytes back a chunk holds the pixel on the left, and the one above."""
    sizes = [1, 1, *(size for size in chunk if size > 1)]
    pixel = itemsize * (sizes.pop() if sizes[-1] <= _MOST_SAMPLES else 1)
    return pixel, pixel * sizes[-1]


def _addresses(rows: Block) -> Column:
    return address_of(rows) + np.arange(len(rows)) * int(rows.strides[0])


def _cut(block: Block, chunk: Sequence[int], difference: int | None) -> Block:
    """The bytes of each chunk, as a row."""
    xp, word = module_of(block), math.gcd(block.itemsize, 8)
    size, parts = math.prod(chunk) * block.itemsize, block.itemsize // word
    stack = xp.empty((math.prod(grid_shape(block.shape, chunk)), compress.padded(size)), np.uint8)
    axes = [
        (block.shape[n], chunk[n], block.strides[n] // word, n == difference)
        for n in range(block.ndim)
    ]
    table = xp.asarray(np.array([(parts, parts, 1, False), *reversed(axes)], np.int64))
    cut = Kernel(_SOURCE, "cut_chunks", (np.dtype(f"u{word}"),))
    cut((len(stack), _shares(size)), block, table, len(table), stack, stack.shape[1])
    return stack


def _shares(size: int) -> int:
    return -(-size // _BYTES_PER_SHARE)
