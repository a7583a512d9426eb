"""Holds the arguments of a launch to the declared parameters."""

import cmath
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

import dask
import numpy as np

from gpuarrays._util.optional import loaded
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_scalar
from gpuarrays.graph.boundary import holds
from gpuarrays.kernels.parameters import Array, Length, Parameter, arrays_among
from gpuarrays.runtime.arrays import address_of, device_of

Values = dict[str, Any]
"""An array or a NumPy scalar for each parameter, in the kernel's order."""


def name_arguments(parameters: Mapping[str, Parameter], arguments: Sequence[Any]) -> Values:
    names = [name for name, each in parameters.items() if not isinstance(each, Length)]
    if len(arguments) != len(names):
        raise ArgumentError(
            f"expected {len(names)} arguments ({', '.join(names)}), not {len(arguments)}"
        )
    return dict(zip(names, arguments, strict=True))


def bind(parameters: Mapping[str, Parameter], given: Mapping[str, Any]) -> Values:
    """Check what is given, and fill in the lengths."""
    arrays = arrays_among(parameters)
    for name, each in arrays.items():
        check_array(name, each, given[name])
    for one, other in itertools.combinations(arrays, 2):
        # What the kernel saw would depend on whether the arrays had been copied to its device.
        if (arrays[one].writes or arrays[other].writes) and _overlap(given[one], given[other]):
            raise ArgumentError(
                f"{one} and {other} share memory, and one is written; use one ReadWrite parameter"
            )
    shapes = {name: given[name].shape for name in arrays}
    return {
        name: given[name]
        if name in arrays
        else typed(name, each.dtype, each.of(shapes) if isinstance(each, Length) else given[name])
        for name, each in parameters.items()
    }


def is_opencl(array: Any) -> bool:
    return isinstance(array, getattr(loaded("pyopencl.array"), "Array", ()))


def check_array(name: str, parameter: Array, array: Any) -> None:
    on_host = isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray)
    if not (on_host or device_of(array) == "cuda" or is_opencl(array)):
        hint = "; map_overlap takes lazy images" * dask.is_dask_collection(array)
        raise ArgumentError(
            f"{name} must be a NumPy, CuPy or PyOpenCL array, not {type(array).__name__}{hint}"
        )
    check_dtype(name, parameter, array)
    if not array.flags.c_contiguous:
        raise ArgumentError(
            f"{name} must be C-contiguous, but has the shape {array.shape} and the strides "
            f"{array.strides}; pass a copy"
        )
    if parameter.writes and on_host and not array.flags.writeable:
        raise ArgumentError(f"{name} is declared {parameter}, but the array is not writable")


def check_dtype(name: str, parameter: Array, array: Any) -> None:
    if array.dtype != parameter.dtype:
        raise ArgumentError(
            f"{name} is declared {parameter}, but the array holds {array.dtype}; use astype first"
        )


def typed(name: str, dtype: np.dtype[Any], value: Any) -> Any:
    """A number as `dtype`. It may be rounded to a float, but not truncated, and not overflow."""
    value = as_scalar(value)
    number: Any = value
    if isinstance(value, Number) and (dtype.kind == "c" or not isinstance(value, complex)):
        with np.errstate(over="ignore"), suppress(OverflowError):
            if holds(dtype, number):
                result = dtype.type(number)
                if np.isfinite(result) or not cmath.isfinite(number):
                    return result
    shown = repr(value) if np.isscalar(value) else type(value).__name__
    raise ArgumentError(f"{name} must be a number that {dtype} holds, not {shown}")


def _overlap(one: Any, other: Any) -> bool:
    (space, start), (other_space, other_start) = _start(one), _start(other)
    stop = min(start + one.nbytes, other_start + other.nbytes)
    return bool(space == other_space and max(start, other_start) < stop)


def _start(array: Any) -> tuple[object, int]:
    """The memory that an array lies in, and its first byte there."""
    if is_opencl(array):
        return getattr(array.base_data, "int_ptr", id(array.base_data)), array.offset
    return device_of(array), address_of(array)
