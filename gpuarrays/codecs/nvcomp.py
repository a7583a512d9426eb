"""nvCOMP's batched compressors, for versions 5.3 and 6. Its decompressors trust their input.

Its Python package wants an object for each chunk, which costs more than compressing the chunk.
These calls take addresses, and run on the current stream.
"""

import ctypes
import importlib
from typing import Any, Literal

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.errors import DeviceError
from gpuarrays.model import Block
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import address_of, finish, module_of, to_host

Algorithm = Literal["Zstd", "Gzip"]

ALIGNMENT = 8
"""Of the uncompressed chunks, and of the buffers that receive streams."""
SCRATCH_BYTES = 1200 << 20
"""What compressing takes on an H200 however little there is, beside 1.6 times the input."""

_LARGEST_CHUNK = 16 << 20
_EFFORT = {"Zstd": 0, "Gzip": 1}
"""nvCOMP's defaults. zstd has no setting."""


class Options(ctypes.Structure):
    _fields_ = (("first", ctypes.c_int), ("reserved", ctypes.c_char * 60))


def why_missing() -> str | None:
    return None if _library() else "nvCOMP is not installed; install the cuda12 or cuda13 extra"


def why_not(size: int) -> str | None:
    """Why chunks of this many bytes cannot go through nvCOMP, or None if they can."""
    return "nvCOMP takes chunks of 16 MiB at most" if size > _LARGEST_CHUNK else why_missing()


def compress(algorithm: Algorithm, chunks: Block, size: int) -> tuple[Block, Column]:
    """Compress the first `size` bytes of each row. Returns new rows, and how much each holds."""
    xp, count = module_of(chunks), len(chunks)
    name, options = f"{algorithm}Compress", Options(_EFFORT[algorithm])
    longest = ctypes.c_size_t()
    call(f"{name}GetMaxOutputChunkSize", size, options, ctypes.byref(longest))
    out = xp.empty((count, aligned(longest.value)), np.uint8)
    table = xp.asarray(np.stack([_rows(chunks), np.full(count, size), _rows(out)]))
    results, scratch = xp.zeros((2, count), np.int64), scratch_for(name, options, chunks, size)
    buffers = (scratch, scratch.size, table[2], results[0])
    call(f"{name}Async", table[0], table[1], size, count, *buffers, options, results[1], _stream())
    lengths, statuses = to_host(finish(results))
    if (statuses := statuses.view(np.int32)[:count]).any():
        raise DeviceError(f"nvCOMP could not compress a chunk: status {statuses.max()}")
    return out, lengths


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _rows(array: Block) -> Column:
    return address_of(array) + np.arange(len(array)) * int(array.strides[0])


def scratch_for(name: str, options: Options, chunks: Block, size: int) -> Block:
    needed, count = ctypes.c_size_t(), len(chunks)
    arguments = (count, size, options, ctypes.byref(needed), count * size)
    if hasattr(_library(), f"nvcompBatched{name}GetTempSize"):
        call(f"{name}GetTempSize", *arguments, _stream())
    else:
        call(f"{name}GetTempSizeAsync", *arguments)
    return module_of(chunks).empty(needed.value, np.uint8)


def _stream() -> int:
    import cupy

    return int(cupy.cuda.get_current_stream().ptr)


def call(name: str, *arguments: Any) -> None:
    """Integers, and arrays by their address, are passed as 64-bit words."""
    words = (address_of(a) if hasattr(a, "shape") else a for a in arguments)
    function = getattr(_library(), f"nvcompBatched{name}")
    if status := function(*(ctypes.c_size_t(w) if isinstance(w, int) else w for w in words)):
        raise DeviceError(f"nvcompBatched{name} failed with status {status}")


@per_process()
def _library() -> Any:
    try:
        return importlib.import_module("nvidia.libnvcomp").load_library()
    except (ImportError, OSError):
        return None
