"""Finds the memory behind whatever is passed as a buffer, and checks that a transfer fits it."""

import ctypes
import math
import operator
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuarrays.errors import InvalidBufferError
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import module_for

_MEMORY_TYPE, _DEVICE_ORDINAL, _RANGE_START, _RANGE_SIZE = 2, 9, 11, 12  # CUpointer_attribute
_DEVICE_MEMORY = 2  # CUmemorytype


@dataclass(frozen=True)
class _Memory:
    address: int
    size: float
    """Infinite for a bare host address, whose extent only the caller knows."""
    readonly: bool = False
    owner: object = None
    """A temporary that the address points into, as for a Pillow image."""


def byte_view(buf: Any, count: int, offset: int, *, writable: bool) -> Block:
    """``count`` bytes of `buf` from byte `offset` on, as a NumPy or CuPy view of uint8."""
    memory = _memory_of(buf)
    if writable and memory.readonly:
        raise InvalidBufferError("the buffer is read-only")
    if offset + count > memory.size:
        raise InvalidBufferError(
            f"{count} bytes at buf_offset {offset} do not fit a buffer of {memory.size} bytes"
        )
    if not count:
        return np.empty(0, np.uint8)
    address = memory.address + offset
    if (allocation := _device_allocation(address)) is None:
        characters: Any = (ctypes.c_char * count).from_address(address)
        characters.owner = memory.owner
        return np.frombuffer(characters, np.uint8)
    cupy = module_for("cuda")
    unowned = cupy.cuda.UnownedMemory(address, count, buf, allocation.device)
    return cupy.ndarray(count, np.uint8, cupy.cuda.MemoryPointer(unowned, 0))


def _memory_of(buf: Any) -> _Memory:
    if isinstance(buf, ctypes.c_void_p):
        buf = buf.value or 0
    if isinstance(buf, int | np.integer) and not isinstance(buf, bool):
        address = operator.index(buf)
        if not 0 < address < 1 << 64:
            raise InvalidBufferError(f"{address} is not an address")
        allocation = _device_allocation(address)
        return _Memory(address, allocation.end - address if allocation else math.inf)
    if hasattr(buf, "data_ptr"):  # PyTorch, whose tensors on the host have no array interface.
        if buf.device.type not in ("cpu", "cuda") or not buf.is_contiguous():
            raise InvalidBufferError("a tensor must be contiguous, and on the CPU or a CUDA device")
        return _Memory(buf.data_ptr(), buf.numel() * buf.element_size())
    if hasattr(buf, "__cuda_array_interface__"):
        return _from_interface(buf.__cuda_array_interface__)
    try:
        view = buf if hasattr(buf, "__array_interface__") else memoryview(buf)
    except TypeError:
        raise InvalidBufferError(
            f"a buffer must be an array, a tensor or an address, not {type(buf).__name__}"
        ) from None
    if isinstance(buf, np.generic):
        raise InvalidBufferError("a NumPy scalar has no lasting memory; pass an array")
    array = np.asarray(view)
    if array.dtype.hasobject:
        raise InvalidBufferError("an array of Python objects cannot be read or written as bytes")
    return replace(_from_interface(array.__array_interface__), owner=array)


def _from_interface(interface: dict[str, Any]) -> _Memory:
    address, readonly = interface["data"]
    shape, item_size = interface["shape"], np.dtype(interface["typestr"]).itemsize
    if (strides := interface.get("strides")) and all(shape):
        expected = item_size
        for stride, length in sorted(zip(strides, shape, strict=True)):
            if length > 1 and stride != expected:
                raise InvalidBufferError("the buffer is not contiguous")
            expected *= length
    return _Memory(address, math.prod(shape) * item_size, readonly)


@dataclass(frozen=True)
class _Allocation:
    device: int
    end: int


def _device_allocation(address: int) -> _Allocation | None:
    """The GPU allocation that holds an address, or None for host memory. Never starts CUDA."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return None
    attributes = (ctypes.c_int * 4)(_MEMORY_TYPE, _DEVICE_ORDINAL, _RANGE_START, _RANGE_SIZE)
    kind, device, start, size = values = (
        ctypes.c_uint(),
        ctypes.c_int(),
        ctypes.c_uint64(),
        ctypes.c_size_t(),
    )
    pointers = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
    failed = driver.cuPointerGetAttributes(4, attributes, pointers, ctypes.c_uint64(address))
    if failed or kind.value != _DEVICE_MEMORY:
        return None
    return _Allocation(device.value, start.value + size.value)
