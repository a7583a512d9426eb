"""Derivatives from differences of neighbouring pixels."""

from typing import Any

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import Axes, as_array, as_axes, as_axis
from gpuarrays.graph.boundary import as_cval
from gpuarrays.ndimage.arguments import PARAMETERS, Modes, Output, as_modes
from gpuarrays.ndimage.line import Line
from gpuarrays.ndimage.separable import filter_lines

_documented = shared_parameters(
    PARAMETERS,
    """
axis
    The axis along which to take the derivative. It has to be one of `axes`.
""",
)


@dataarrays.filtered
@_documented
def sobel(
    input: Any,
    axis: int = -1,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
) -> Any:
    """The Sobel edge filter, as `scipy.ndimage.sobel`.

    It has the weights (-1, 0, 1) along `axis`, and smooths with (1, 2, 1) along the rest of `axes`.
    Integers give floats by default.

    Examples
    --------
    >>> dx = ga.ndimage.sobel(slide[0], axis=1, axes=(0, 1))
    """
    return _edges((1, 2, 1), input, axis, output, mode, cval, axes)


@dataarrays.filtered
@_documented
def prewitt(
    input: Any,
    axis: int = -1,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
) -> Any:
    """The Prewitt edge filter, as `scipy.ndimage.prewitt`.

    It has the weights (-1, 0, 1) along `axis`, and smooths with (1, 1, 1) along the rest of `axes`.
    Integers give floats by default.
    """
    return _edges((1, 1, 1), input, axis, output, mode, cval, axes)


@dataarrays.filtered
@_documented
def laplace(
    input: Any,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
) -> Any:
    """The sum of the second differences (1, -2, 1) along `axes`, as `scipy.ndimage.laplace`."""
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
