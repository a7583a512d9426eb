"""The arguments that SciPy's filters share: their descriptions and their checks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_dtype, as_integer, per_axis
from gpuarrays.graph.boundary import as_mode
from gpuarrays.runtime.arrays import integer_range

Integers = int | Sequence[int]
Modes = str | Sequence[str]
Output = DTypeLike | None

PARAMETERS = """
input
    A dask, CuPy or NumPy array. The result is of the same kind, on the same device, with the same
    shape and chunks.
size
    The edge in pixels of the box around each pixel: one for all `axes`, or one for each.
footprint
    In place of `size`, a boolean array that marks which neighbours count. It has one dimension for
    each of `axes`.
output
    The dtype of the result. By default it is the input's, but integers give floats if the result
    can leave their range: float32 for up to 16 bits, and float64 for more. An integer result is
    rounded half to even and clipped to the dtype's range.
mode
    How the array continues beyond its edges. Before a row ``a b c d``, "reflect" puts ``c b a``,
    "mirror" ``d c b``, "nearest" ``a a a``, "wrap" ``b c d``, and "constant" repeats `cval`. It
    may be one mode for each of `axes`, except in a median, a percentile, or a window with weights,
    heights or gaps.
cval
    The value beyond the edges when `mode` is "constant".
origin
    How many pixels to shift the window from its centred position: one number for all `axes`, or
    one for each. The pixel has to stay inside its window.
axes
    The axes to filter. The default is all of them, colour included, so give ``(0, 1)`` for an RGB
    image. For a DataArray they may be names, and the default leaves out c and t.
"""

_ROUNDING = 1e-6
"""Weights that were normalised in single precision may add up to this much over 1."""


def output_dtype(given: np.dtype[Any], output: Output, *, in_range: bool = True) -> np.dtype[Any]:
    """By default it is `given`, or floats for integers whose results may not be `in_range`."""
    default = given if in_range or given.kind in "fc" else np.result_type(given, np.float32)
    dtype = as_dtype("output", default if output is None else output)
    if given.kind == "c" and dtype.kind != "c":
        raise ArgumentError(f"an output of {dtype} cannot hold filtered {given}")
    return dtype


def averages(weights: Any) -> bool:
    """Whether a weighted sum lies between 0 and the extremes of what it adds up."""
    return bool(np.min(weights) >= 0 and np.sum(weights) <= 1 + _ROUNDING)


def continues_in_range(given: np.dtype[Any], mode: str, cval: Any) -> bool:
    if mode != "constant" or given.kind in "fc":
        return True
    low, high = integer_range(given)
    return bool(low - 0.5 < cval < high + 0.5)


def real_dtype(given: np.dtype[Any], output: np.dtype[Any]) -> np.dtype[Any]:
    """The precision to work in. Integers are rounded from doubles, so that devices agree."""
    least = np.float32 if output.kind in "fc" else np.float64
    dtype: np.dtype[Any] = np.finfo(np.result_type(given, output, least)).dtype
    return dtype


def as_modes(mode: Modes, count: int) -> list[str]:
    return [as_mode(one) for one in per_axis("mode", mode, count)]


def as_sizes(size: Integers, count: int) -> list[int]:
    """As in SciPy, 0 leaves an axis alone."""
    return [max(1, as_integer("size", one, 0)) for one in per_axis("size", size, count)]


def in_rising_order(
    axes: Sequence[int], ndim: int, origin: Integers
) -> tuple[list[int], list[int]]:
    """SciPy lays a footprint over `axes` in rising order, and `origin` too if they are all."""
    origins = per_axis("origin", origin, len(axes))
    if len(axes) < ndim:
        origins = [origins[n] for n in np.argsort(axes)]
    return sorted(axes), origins


def as_origins(origin: Integers, sizes: Sequence[int]) -> list[int]:
    origins = [as_integer("origin", one) for one in per_axis("origin", origin, len(sizes))]
    if not all(0 <= size // 2 + shift < size for size, shift in zip(sizes, origins, strict=True)):
        raise ArgumentError(f"origin={origin!r} lies outside a window of {tuple(sizes)}")
    return origins
