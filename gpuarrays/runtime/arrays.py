"""The few things that differ between NumPy and CuPy arrays."""

import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuarrays.model import Block, Device
from gpuarrays.runtime.gpus import load_cupy, require_gpu, why_no_gpu
from gpuarrays.runtime.streams import wait_for


def device_of(array: Block) -> Device:
    return "cuda" if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())) else "cpu"


def module_of(array: Block) -> ModuleType:
    """``cupy`` for a CuPy array, else ``numpy``."""
    return sys.modules["cupy"] if device_of(array) == "cuda" else np


def module_for(device: Device) -> ModuleType:
    """The array library of a device, which has to be usable in this process."""
    if device == "cpu":
        return np
    require_gpu()
    return load_cupy()


def current_gpu() -> Any:
    """CuPy's device for this thread."""
    return module_for("cuda").cuda.Device()


def to_host(array: Block) -> NDArray[Any]:
    return np.asarray(array.get() if device_of(array) == "cuda" else array)


def to_device(array: Block, device: Device) -> Block:
    return to_host(array) if device == "cpu" else module_for(device).asarray(array)


def address_of(array: Block) -> int:
    return int(array.data.ptr if device_of(array) == "cuda" else array.ctypes.data)


def planes_fields(planes: Block) -> tuple[int | Block, ...]:
    """The fields of ``Planes`` in ``planes.cuh``, for a kernel launch."""
    return (planes, *planes.shape, *(stride // planes.itemsize for stride in planes.strides))


def is_compact(array: Block) -> bool:
    """Whether it holds no more memory than its own values."""
    return bool(getattr(getattr(array, "base", None), "nbytes", 0) <= array.nbytes)


def compact(array: Block) -> Block:
    """Copy a view that is smaller than its base, so that dask counts all the memory it holds."""
    return array if is_compact(array) else array.copy()


def finish(array: Block) -> Block:
    """Wait until `array` is computed, so that any thread or stream may use it."""
    if device_of(array) == "cuda":
        wait_for(sys.modules["cupy"].cuda.get_current_stream())
    return array


def meta_for(device: Device, ndim: int, dtype: DTypeLike) -> Block:
    """An empty array that tells dask the type of the blocks.

    A client with no GPU cannot compute on a CuPy array, however empty, so there it is NumPy's.
    Operations therefore choose their library from each block, never from the meta.
    """
    if device == "cpu" or not ndim or why_no_gpu():  # With no axes, it would not be empty.
        return np.zeros((0,) * ndim, dtype)
    cupy = module_for(device)
    # Allocating, even nothing, would create a CUDA context.
    nowhere = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(0, 0, None, device_id=0), 0)
    return cupy.ndarray((0,) * ndim, dtype, nowhere)


def computable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The smallest dtype that holds these values, and that both SciPy and the kernels take."""
    stand_ins: dict[str, np.dtype[Any]] = {"?": np.dtype("u1"), "e": np.dtype("f4")}
    return stand_ins.get(dtype.char, dtype.newbyteorder("="))


def as_computable(array: Block) -> Block:
    dtype = computable(array.dtype)
    return array.view(dtype) if array.dtype == bool else array.astype(dtype, copy=False)


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def cast(array: Block, dtype: np.dtype[Any]) -> Block:
    """Convert to `dtype`. Integers are rounded half to even and held to their range; NaN is 0."""
    if dtype.kind not in "biu" or np.can_cast(array.dtype, dtype):
        return array.astype(dtype, copy=False)
    xp = module_of(array)
    low, high = integer_range(dtype)
    if array.dtype.kind in "iu":
        held = np.iinfo(array.dtype)
        return xp.clip(array, max(low, held.min), min(high, held.max)).astype(dtype)
    # The largest integers of a wide type round up as floats, and would then overflow.
    real = array.dtype.type
    ceiling = real(min(high, float(np.finfo(real).max)))
    ceiling = ceiling if float(ceiling) <= high else np.nextafter(ceiling, real(0))
    array = xp.rint(array)
    xp.copyto(array, 0, where=xp.isnan(array))
    xp.clip(array, real(max(low, float(np.finfo(real).min))), ceiling, out=array)
    return array.astype(dtype)
