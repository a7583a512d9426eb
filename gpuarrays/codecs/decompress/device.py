"""Decompresses a batch of streams on the device, each into a row of one array."""

from pathlib import Path

import numpy as np

from gpuarrays.model import Block
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import Kernel

_KERNELS = {
    codec: Kernel(Path(__file__).with_name(f"{source}.cu"), f"decode_{name}")
    for codec, (source, name) in {
        "lzw": ("lzw", "lzw"),
        "deflate": ("deflate", "zlib"),
        "zlib": ("deflate", "zlib"),
        "gzip": ("deflate", "gzip"),
        "zstd": ("zstd", "zstd"),
        "lz4": ("lz4", "lz4"),
        "blosc/zlib": ("deflate", "blosc_zlib"),
        "blosc/zstd": ("zstd", "blosc_zstd"),
        "blosc/lz4": ("lz4", "blosc_lz4"),
    }.items()
}
_ALIGNMENT = 16
_LARGEST_STREAM = 64 << 20
"""One thread block decodes a stream, more slowly than a core. A block holds few as large."""
_BLOSC_SHARE, _MOST_SHARES = 128 << 10, 4096
"""The bytes of a frame for each thread block, which is about the size of Blosc's own blocks."""


def why_not_on_device(codec: str, size: int) -> str | None:
    """Why the GPU does not decode streams that hold `size` bytes, or None if it does."""
    if codec not in _KERNELS:
        return f"{codec.rpartition('/')[2]} has no GPU decoder"
    if size > _LARGEST_STREAM and not codec.startswith("blosc"):
        return f"the CPU is faster on {codec} streams of over {_LARGEST_STREAM >> 20} MiB"
    return None


def batch(
    codec: str, data: Block, offsets: Column, lengths: Column, size: int
) -> tuple[Block, Column, Column]:
    """A buffer, and each stream's offset and length in it. That is -1 if it is left to the host."""
    stride = -(-size // _ALIGNMENT) * _ALIGNMENT
    rows = module_of(data).empty((len(offsets), stride), np.uint8)
    counts = decode(codec, data, offsets, lengths, rows, size) if len(rows) else lengths
    return rows.ravel(), np.arange(len(rows)) * stride, counts


def decode(
    codec: str, data: Block, offsets: Column, lengths: Column, rows: Block, size: int
) -> Column:
    """Fill at most `size` bytes of each row. Returns how many each got, or -1 if it was refused."""
    xp, is_blosc = module_of(data), codec.startswith("blosc")
    streams, counts = xp.asarray(np.column_stack((offsets, lengths))), xp.zeros(len(rows), "i8")
    scratch = xp.empty_like(rows) if is_blosc else 0
    shares = min(-(-size // _BLOSC_SHARE), _MOST_SHARES) if is_blosc else 1
    _KERNELS[codec]((len(rows), shares), data, streams, rows, scratch, rows.shape[1], size, counts)
    return to_host(finish(counts))
