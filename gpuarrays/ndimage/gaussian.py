"""The Gaussian filter and its derivatives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import Axes, as_array, as_axes, as_integer, as_number, per_axis
from gpuarrays.graph.boundary import as_cval
from gpuarrays.ndimage.arguments import PARAMETERS, Integers, Modes, Output, as_modes
from gpuarrays.ndimage.line import Line
from gpuarrays.ndimage.separable import Term, filter_lines, magnitude

Sigma = float | Sequence[float]
Radius = int | Sequence[int | None] | None

_documented = shared_parameters(
    PARAMETERS,
    """
sigma
    The Gaussian's standard deviation in pixels: one for all `axes`, or one for each.
order
    0 smooths, and a higher number takes that derivative: one for all `axes`, or one for each.
truncate
    How many standard deviations the kernel reaches on each side.
radius
    In place of `truncate`, how many pixels it reaches: one for all `axes`, or one for each.
""",
)

_SMALLEST_SIGMA = 1e-15
"""SciPy leaves an axis alone up to here."""


@dataarrays.smoothed
@_documented
def gaussian_filter(
    input: Any,
    sigma: Sigma,
    order: Integers = 0,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: Radius = None,
    axes: Axes = None,
) -> Any:
    """Smooth with a Gaussian, or take its derivative, as `scipy.ndimage.gaussian_filter`.

    Examples
    --------
    >>> smooth = ga.ndimage.gaussian_filter(slide[0], 4, axes=(0, 1), output="float32")
    """
    array = as_array(input)
    axes, cval = as_axes(axes, array.ndim), as_cval(cval, array.dtype)
    return filter_lines(array, [_term(axes, sigma, order, mode, cval, truncate, radius)], output)


@dataarrays.filtered
@_documented
def gaussian_laplace(
    input: Any,
    sigma: Sigma,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: Radius = None,
) -> Any:
    """The sum of the Gaussian's second derivatives, as `scipy.ndimage.gaussian_laplace`.

    Bright blobs give negative values. Integers give floats by default.
    """
    array = as_array(input)
    terms = _derivatives(array, 2, axes, sigma, mode, cval, truncate, radius)
    return filter_lines(array, terms, output, sum)


@dataarrays.filtered
@_documented
def gaussian_gradient_magnitude(
    input: Any,
    sigma: Sigma,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: Radius = None,
) -> Any:
    """The length of the Gaussian's gradient, as `scipy.ndimage.gaussian_gradient_magnitude`.

    Integers give floats by default. Axes outside `axes` are left alone, where SciPy smooths along
    them too and so mixes the colours.
    """
    array = as_array(input)
    terms = _derivatives(array, 1, axes, sigma, mode, cval, truncate, radius)
    return filter_lines(array, terms, output, magnitude)


def _derivatives(
    array: Any,
    order: int,
    axes: Axes,
    sigma: Sigma,
    mode: Modes,
    cval: float,
    truncate: float,
    radius: Radius,
) -> list[Term]:
    """One term for each axis. As in SciPy, that axis's mode serves for the whole term."""
    axes, cval = as_axes(axes, array.ndim), as_cval(cval, array.dtype)
    # SciPy needs a sigma for every axis here, even with `axes`.
    smoothed = range(array.ndim) if len(axes) < array.ndim == np.size(sigma) else axes
    return [
        _term(smoothed, sigma, [order * (n == axis) for n in smoothed], own, cval, truncate, radius)
        for axis, own in zip(axes, as_modes(mode, len(axes)), strict=True)
    ]


def _term(
    axes: Sequence[int],
    sigma: Sigma,
    order: Integers,
    mode: Modes,
    cval: complex,
    truncate: float,
    radius: Radius,
) -> Term:
    settings = {"sigma": sigma, "order": order, "radius": radius}
    columns = [per_axis(name, value, len(axes)) for name, value in settings.items()]
    modes = as_modes(mode, len(axes))
    lines = (
        Line(axis, _weights(width, degree, reach, truncate), own, cval)
        for axis, width, degree, reach, own in zip(axes, *columns, modes, strict=True)
    )
    return [line for line in lines if line.weights]


def _weights(sigma: Any, order: Any, radius: Any, truncate: Any) -> tuple[float, ...]:
    """SciPy's own kernel, which is its response to an impulse, reversed."""
    from scipy.ndimage import gaussian_filter1d

    sigma, order = as_number("sigma", sigma), as_integer("order", order, 0)
    reach = int(as_number("truncate", truncate) * sigma + 0.5)
    radius = reach if radius is None else as_integer("radius", radius, 0)
    if sigma <= _SMALLEST_SIGMA:
        return ()
    impulse = np.zeros(2 * radius + 1)
    impulse[radius] = 1
    response = gaussian_filter1d(impulse, sigma, order=order, mode="constant", radius=radius)
    return tuple(response[::-1].tolist())
