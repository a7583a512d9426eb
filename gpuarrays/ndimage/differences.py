"""Derivatives from differences of neighbouring pixels."""

from typing import Any

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import Axes, as_array, as_axes, as_axis
from gpuarrays.graph.boundary import as_cval
from gpuarrays.ndimage.arguments import Modes, Output, as_modes
from gpuarrays.ndimage.line import Line
from gpuarrays.ndimage.separable import filter_lines


def sobel(
    input: Any,
    axis: int = -1,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
) -> Any:
    """The Sobel filter along `axis`, as `scipy.ndimage.sobel`.

    It smooths along the rest of `axes`, which by default are all of them, colour included.
    Integers give floats, unless `output` says otherwise.

    Examples
    --------
    >>> dx = ga.ndimage.sobel(slide[0], axis=1, axes=(0, 1))
    """
    return _edges((1, 2, 1), input, axis, output, mode, cval, axes)


def prewitt(
    input: Any,
    axis: int = -1,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
) -> Any:
    """The Prewitt filter, as `scipy.ndimage.prewitt`, with the arguments of `sobel`."""
    return _edges((1, 1, 1), input, axis, output, mode, cval, axes)


def laplace(
    input: Any,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
) -> Any:
    """The sum of second differences along `axes`, as `scipy.ndimage.laplace`."""
    array = as_array(input)
    axes, cval = as_axes(axes, array.ndim), as_cval(cval, array.dtype)
    modes = zip(axes, as_modes(mode, len(axes)), strict=True)
    terms = [[Line(axis, (1, -2, 1), own, cval)] for axis, own in modes]
    return filter_lines(array, terms, output, sum)


def _edges(
    smoothing: tuple[int, ...],
    input: Any,
    axis: int,
    output: Output,
    mode: Modes,
    cval: float,
    axes: Axes,
) -> Any:
    array = as_array(input)
    axis, axes = as_axis(axis, array.ndim), as_axes(axes, array.ndim)
    if axis not in axes:
        raise ArgumentError(f"axis {axis} must be one of axes={axes}")
    cval = as_cval(cval, array.dtype)
    modes = dict(zip(axes, as_modes(mode, len(axes)), strict=True))
    lines = [Line(axis, (-1, 0, 1), modes.pop(axis), cval)]
    lines += [Line(other, smoothing, own, cval) for other, own in modes.items()]
    return filter_lines(array, [lines], output)
