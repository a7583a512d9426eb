"""nvCOMP's batched C decompressors, of version 5.3 or 6.

They get bare, aligned streams and buffers that are ready, and they check no checksum.
"""

import ctypes
import functools
import importlib
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness import batches
from benchmarks.harness.multiplex import Multiplex
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import Result, UnavailableError, median_seconds, require_gpu
from gpuarrays.runtime.arrays import address_of, finish, module_of, to_host

_ALGORITHMS = {"deflate": "Deflate", "zstd": "Zstd", "lz4": "LZ4"}
_ALIGNMENT = 16
_BLOSC_HEADER = struct.Struct("<2xBBII4x")
_BLOSC_UNSPLIT = 0x10


class _Options(ctypes.Structure):
    _fields_ = (("first", ctypes.c_int), ("reserved", ctypes.c_char * 60))


def decode(image: Mosaic | Multiplex) -> Result:
    require_gpu()
    batch, note = batches.read(image), ""
    if batch.codec == "blosc/lz4":
        batch, note = _lz4_within(batch), "only the LZ4 streams within, left shuffled"
    bare = [stream[2:-4] if batch.codec == "deflate" else stream for stream in batch.streams]
    data, offsets, lengths = batch.upload(bare, _ALIGNMENT)
    xp, count, size = module_of(data), len(offsets), batch.plain.shape[1]
    name, options, default_stream = f"{_ALGORITHMS[batch.codec]}Decompress", _Options(), 0
    out = xp.empty((count, size + _ALIGNMENT), np.uint8)
    needed = ctypes.c_size_t()
    sizes = (count, size, options, ctypes.byref(needed), count * size)
    if hasattr(_library(), f"nvcompBatched{name}GetTempSize"):
        _call(f"{name}GetTempSize", *sizes, default_stream)
    else:
        _call(f"{name}GetTempSizeAsync", *sizes)
    scratch = xp.empty(needed.value, np.uint8)
    rows = address_of(out) + np.arange(count) * out.shape[1]
    table = xp.asarray(np.stack([address_of(data) + offsets, lengths, np.full(count, size), rows]))
    written, statuses = xp.zeros(count, np.int64), xp.zeros(count, np.int32)
    buffers = (table[0], table[1], table[2], written, count, scratch, scratch.size, table[3])

    def run() -> None:
        _call(f"{name}Async", *buffers, options, statuses, default_stream)
        finish(written)

    seconds = median_seconds(run, batches.REPEATS)
    return batch.result(seconds, out, np.where(to_host(statuses), -1, to_host(written)), note)


def _call(name: str, *arguments: Any) -> None:
    """Integers, and arrays by their address, are passed as 64-bit words."""
    words = (address_of(a) if hasattr(a, "shape") else a for a in arguments)
    function = getattr(_library(), f"nvcompBatched{name}")
    if status := function(*(ctypes.c_size_t(w) if isinstance(w, int) else w for w in words)):
        raise RuntimeError(f"nvcompBatched{name} failed with status {status}")


@functools.cache
def _library() -> Any:
    try:
        return importlib.import_module("nvidia.libnvcomp").load_library()
    except (ImportError, OSError) as error:
        raise UnavailableError("nvCOMP is not installed") from error


def _lz4_within(batch: batches.Batch) -> batches.Batch:
    """nvCOMP does not read Blosc's frames. What a frame stores uncompressed is not counted."""
    streams = [stream for frame in batch.streams for stream in _compressed_parts(frame)]
    return batches.Batch.of("lz4", streams, batch.copies)


def _compressed_parts(frame: bytes) -> Iterator[bytes]:
    flags, itemsize, size, block = _BLOSC_HEADER.unpack_from(frame)
    parts = 1 if flags & _BLOSC_UNSPLIT else itemsize
    for at in struct.unpack_from(f"<{size // block}I", frame, _BLOSC_HEADER.size):
        for _ in range(parts):
            (length,) = struct.unpack_from("<I", frame, at)
            at += 4 + length
            if length != block // parts:
                yield frame[at - length : at]
