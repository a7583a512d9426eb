"""Checks of the arguments that many operations share. They run as the graph is built."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.build import require_task_graphs
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import device_of

Axes = int | Sequence[int] | None


def as_array(array: Any) -> Any:
    """Check that an operation's input is a dask, CuPy or NumPy array of numbers."""
    if isinstance(array, da.Array):
        require_task_graphs()
    unmasked(getattr(array, "_meta", array))
    if not isinstance(array, da.Array) and device_of(array) == "cpu":
        # Converting anything else, such as a slide, could compute far more than was meant.
        if not _is_plain(array):
            raise ArgumentError(
                f"expected one dask, CuPy or NumPy array like slide[0], not {type(array).__name__}"
            )
        array = np.asarray(array)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise ArgumentError(f"expected numbers of double precision at most, not {array.dtype}")
    if math.isnan(array.size):
        raise ArgumentError("the array's chunk sizes are unknown; call compute_chunk_sizes() on it")
    return array


def unmasked(block: Block) -> Block:
    """Tasks have to check too: after ``y[:5] = np.ma.masked``, dask's `meta` shows no mask."""
    if isinstance(block, np.ma.MaskedArray):
        raise ArgumentError("the mask of a masked array would be ignored; fill it first")
    return block


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(np.isscalar(item) or _is_plain(item) for item in value)
    return isinstance(unmasked(value), np.ndarray | range)


def as_scalar(value: Any) -> Any:
    """A Python number for NumPy's and CuPy's, and anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


def as_real_array(array: Any) -> Any:
    array = as_array(array)
    if array.dtype.kind == "c":
        raise ArgumentError(f"expected real numbers, not {array.dtype}; pass abs(x) or x.real")
    return array


def as_axes(axes: Any, ndim: int, name: str = "axes") -> tuple[int, ...]:
    """Check an ``axes`` argument, and count negative axes from the end. None is all."""
    try:
        return normalize_axis_tuple(range(ndim) if axes is None else axes, ndim)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"{name}={axes!r} does not suit {ndim} dimensions: {error}") from None


def as_axis(axis: Any, ndim: int, name: str = "axis") -> int:
    return as_axes(as_integer(name, axis), ndim, name)[0]


def as_dtype(name: str, value: Any) -> np.dtype[Any]:
    if hasattr(value, "shape") and not isinstance(value, type | np.dtype):
        raise ArgumentError(f"{name} must be a dtype; nothing is written into an existing array")
    try:
        dtype: np.dtype[Any] = np.dtype(value).newbyteorder("=")
    except TypeError as error:
        raise ArgumentError(f"{name} must be a dtype: {error}") from None
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise ArgumentError(f"{name} must be a number of double precision at most, not {dtype}")
    return dtype


def as_integer(name: str, value: Any, least: float = -math.inf) -> int:
    value = as_scalar(value)
    if not (isinstance(value, int | float) and value % 1 == 0 and value >= least):
        bound = f" of at least {least}" if math.isfinite(least) else ""
        raise ArgumentError(f"{name} must be an integer{bound}, not {value!r}")
    return int(value)


def as_number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    value = as_scalar(value)
    if not (isinstance(value, Real) and math.isfinite(value) and least <= float(value) <= most):
        bounds = f"from {least} to {most}" if math.isfinite(most) else f"of at least {least}"
        raise ArgumentError(f"{name} must be a finite number {bounds}, not {value!r}")
    return float(value)


def as_spacing(name: str, spacing: Any, count: int, ndim: int) -> tuple[float, ...]:
    """A pixel's size along `count` of an array's axes. It may be by name, as a slide gives it."""
    if isinstance(spacing, Mapping):
        axes = [*"tzyx"[-ndim:]]
        if ndim > len(axes) or any(spacing.get(axis) is None for axis in axes):
            raise ArgumentError(f"{name} has to give a number for each of {axes}, not {spacing}")
        # A plain array does not say whether its axes are in the usual order, or in the mapping's.
        steps = [spacing[axis] for axis in axes]
        if count < ndim or steps != [step for axis, step in spacing.items() if axis in axes]:
            raise ArgumentError(f"{name} is by name, and the axes have none; give it as a tuple")
        spacing = steps
    steps = [as_number(name, step) for step in per_axis(name, spacing, count)]
    if not all(steps):
        raise ArgumentError(f"{name} must be above 0, not {spacing!r}")
    return tuple(steps)


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    """Repeat a single value, as SciPy does, or check the length of a sequence."""
    value = value.tolist() if hasattr(value, "tolist") else value
    values = [value] * count if isinstance(value, str) or not np.iterable(value) else list(value)
    if len(values) != count:
        raise ArgumentError(f"{name} has {len(values)} values for {count} axes")
    return values
