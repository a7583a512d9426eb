"""Copies between the host and the device, through a small pinned buffer.

A copy straight into pageable memory holds up the CUDA calls of every other thread while it lasts,
and pinning whole blocks, as ``cupy.asarray`` does, would keep gigabytes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import device_of, finish, module_for, module_of, to_host
from gpuarrays.runtime.streams import following

_PIECE_BYTES = 16 << 20
_SMALL_BYTES = 1 << 20


def pieces(data: Block) -> Iterator[bytes | memoryview]:
    """An array of bytes, on the host. Each piece is valid until the next is asked for."""
    if device_of(data) == "cpu":
        yield data.data
        return
    pinned = _buffer()
    for start in range(0, len(data), len(pinned)):
        piece = data[start : start + len(pinned)]
        yield piece.get(out=pinned[: len(piece)]).data


def download(array: Block) -> NDArray[Any]:
    """An array, on the host and in C order. It takes no device memory, which may have run out."""
    if device_of(array) == "cuda" and not array.flags.c_contiguous:
        return _download_view(array)
    if device_of(array) == "cpu":
        return np.asarray(array, order="C")
    out = np.empty(array.shape, array.dtype)
    for start in range(0, out.nbytes, _PIECE_BYTES):
        _download_piece(array, out, start)
    return out


def download_on_all_cores(array: Block) -> NDArray[Any]:
    """As `download`. One thread takes far longer to fill new pages than the GPU takes to send."""
    if device_of(array) == "cpu" or array.nbytes <= _PIECE_BYTES or not array.flags.c_contiguous:
        return to_host(array)
    out = np.empty(array.shape, array.dtype)
    with array.device:
        ready = module_of(array).cuda.get_current_stream().record()

    def copy(start: int) -> None:
        with following(ready, array.device.id, "download"):
            _download_piece(array, out, start)

    map_on_all_cores(copy, range(0, out.nbytes, _PIECE_BYTES))
    return out


def upload(array: NDArray[Any]) -> Block:
    """An array, complete on the device."""
    cupy = module_for("cuda")
    if array.nbytes < _SMALL_BYTES:
        return finish(cupy.asarray(array))
    out, pinned = cupy.empty(array.shape, array.dtype), _buffer()
    data, target = _bytes_of(array), _bytes_of(out)
    for start in range(0, len(data), len(pinned)):
        piece = pinned[: len(data) - start]
        piece[:] = data[start : start + len(piece)]
        target[start : start + len(piece)].set(piece)
        finish(out)
    return out


def _download_piece(array: Block, out: NDArray[Any], start: int) -> None:
    source, target = (_bytes_of(each)[start : start + _PIECE_BYTES] for each in (array, out))
    pinned = _buffer(_SMALL_BYTES if out.nbytes <= _SMALL_BYTES else _PIECE_BYTES)
    target[:] = source.get(out=pinned[: len(target)])


def _download_view(view: Block) -> NDArray[Any]:
    """By way of all the memory that it spans."""
    xp, size = module_of(view), view.itemsize
    if any(stride % size for stride in view.strides):  # A field of a record.
        return download(xp.ascontiguousarray(view))
    flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in view.strides)
    view = view[flips]
    span = 1 + sum((n - 1) * step // size for n, step in zip(view.shape, view.strides, strict=True))
    memory = download(xp.lib.stride_tricks.as_strided(view, (span,), (size,)))
    return np.array(as_strided(memory, view.shape, view.strides)[flips], order="C")


def _buffer(size: int = _PIECE_BYTES) -> NDArray[np.uint8]:
    import cupyx

    buffer: NDArray[np.uint8] = cupyx.empty_pinned(size, np.uint8)
    return buffer


def _bytes_of(array: Block) -> Block:
    return module_of(array).ascontiguousarray(array).reshape(-1).view(np.uint8)
