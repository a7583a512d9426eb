"""Weighted sums over a window: convolution, correlation and the mean."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Stencil, apply_stencil, dataarrays, small_array
from gpuarrays.graph.arguments import Axes, as_array, as_axes
from gpuarrays.graph.boundary import as_cval
from gpuarrays.model import Block, Region
from gpuarrays.ndimage.arguments import (
    PARAMETERS,
    Integers,
    Modes,
    Output,
    as_modes,
    as_origins,
    as_sizes,
    averages,
    continues_in_range,
    output_dtype,
    real_dtype,
)
from gpuarrays.ndimage.footprint import Footprint
from gpuarrays.ndimage.line import Line
from gpuarrays.ndimage.separable import filter_lines
from gpuarrays.runtime.arrays import cast

_documented = shared_parameters(
    PARAMETERS,
    """
weights
    A small array of finite numbers, with one dimension for each of `axes`. Integers give floats by
    default if any weight is negative, or if the weights add up to more than 1. The time grows with
    the number of weights, so for thousands use `gpuarrays.fft.fftconvolve`.
""",
)


@dataarrays.smoothed
@_documented
def uniform_filter(
    input: Any,
    size: Integers = 3,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The mean over a box around each pixel, as `scipy.ndimage.uniform_filter`."""
    array = as_array(input)
    axes, cval = as_axes(axes, array.ndim), as_cval(cval, array.dtype)
    sizes = as_sizes(size, len(axes))
    settings = zip(axes, sizes, as_modes(mode, len(axes)), as_origins(origin, sizes), strict=True)
    # Each line but the last leaves sums, so the next continues them with a multiple of cval.
    lines = [
        Line(axis, (1,) * length, own, cval * math.prod(sizes[:n]), shift)
        for n, (axis, length, own, shift) in enumerate(settings)
        if length > 1
    ]
    if lines:
        lines[-1] = replace(lines[-1], divisor=math.prod(sizes))
    return filter_lines(array, [lines], output)


@dataarrays.filtered
@_documented
def correlate(
    input: Any,
    weights: Any,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The weighted sum of each pixel's neighbours, as `scipy.ndimage.correlate`."""
    weights = small_array("weights", weights).conj()
    return _weighted(input, weights, output, mode, cval, origin, axes, mirrored=False)


@dataarrays.filtered
@_documented
def convolve(
    input: Any,
    weights: Any,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Convolve, as `scipy.ndimage.convolve`. This is `correlate` with the weights mirrored."""
    weights = small_array("weights", weights)
    return _weighted(input, weights, output, mode, cval, origin, axes, mirrored=True)


def _weighted(
    input: Any,
    weights: Any,
    output: Output,
    mode: str,
    cval: float,
    origin: Integers,
    axes: Axes,
    *,
    mirrored: bool,
) -> Any:
    array = as_array(input)
    if not np.isfinite(weights).all():
        raise ArgumentError("weights must be finite")
    given = np.result_type(array.dtype, np.complex64) if weights.dtype.kind == "c" else array.dtype
    members = weights != 0 if weights.any() else np.ones(weights.shape, bool)
    values = weights.astype(np.result_type(weights, float))
    place = (as_axes(axes, array.ndim), array.ndim, origin)
    footprint = Footprint.of(members, values, *place, mode, as_cval(cval, array.dtype))
    footprint = footprint.mirrored() if mirrored else footprint
    in_range = averages(values.real) and continues_in_range(given, footprint.mode, footprint.cval)
    dtype = output_dtype(given, output, in_range=in_range)
    real = real_dtype(given, dtype)
    function = partial(_weighted_sum, footprint, real, dtype)
    size = 3 * np.result_type(given, real).itemsize
    return apply_stencil(Stencil(function, dtype, footprint.depth, size, footprint.wraps), array)


def _weighted_sum(
    footprint: Footprint, real: np.dtype[Any], dtype: np.dtype[Any], window: Block, place: Region
) -> Block:
    """Complex numbers take one real sum for each pair of parts."""

    def parts(values: Any) -> dict[str, complex]:
        return {"real": 1, "imag": 1j} if values.dtype.kind == "c" else {"real": 1}

    total: Block = None
    for part, unit in parts(window).items():
        block = getattr(window, part).astype(real, copy=False)
        for other, other_unit in parts(footprint.values).items():
            values, cval = getattr(footprint.values, other), getattr(footprint.cval, part)
            term = replace(footprint, values=values, cval=cval).weighted_sum(block, place)
            total = term if total is None else total + unit * other_unit * term
    return cast(total, dtype)
