"""Geometric transforms, with SciPy's arguments."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import dask
import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays, small_array
from gpuarrays.graph.arguments import (
    Axes,
    as_array,
    as_axes,
    as_integer,
    as_real_array,
    as_scalar,
    per_axis,
)
from gpuarrays.graph.boundary import as_cval
from gpuarrays.ndimage.affine import transform
from gpuarrays.ndimage.arguments import Integers, Output, continues_in_range, output_dtype
from gpuarrays.ndimage.scattered import sample, stacked
from gpuarrays.ndimage.spline import TAP_MODES, Spline

_PARAMETERS = """
input
    A dask, CuPy or NumPy array. The result is of the same kind, on the same device.
matrix
    Maps an index of the result to a position in the input, as ``matrix @ index + offset``. It has a
    row for each axis of the input and a column for each axis of the result. It may also be just the
    diagonal, or be homogeneous, with the offset as a further column.
offset
    The position in the input of the result's first pixel: one number, or one for each axis. A
    homogeneous `matrix` has its own, and this is then ignored.
output_shape
    The shape of the result. By default it is the input's.
coordinates
    The positions in pixels, with the axis that they are for along the first dimension. It is a
    dask, CuPy or NumPy array, or a list of them. If it is lazy, so is the result. A position that
    is NaN gives `cval`.
zoom
    The factor by which an axis grows: one for all axes, or one for each. Give ``(2, 2, 1)`` to
    leave the colours of an RGB image alone.
shift
    How many pixels to move the image towards higher indices: one number for all axes, or one for
    each. A lazy one, such as `ga.fft.phase_cross_correlation` gives, is computed now.
angle
    In degrees. With the default axes, a positive angle turns the picture anticlockwise.
axes
    The two axes of the plane in which to turn.
reshape
    Whether the result grows to hold the whole input. Otherwise it has the input's shape.
output
    The dtype of the result. By default it is the input's, but integers give floats if `cval` is
    outside their range. An integer result is rounded half to even and clipped to its range.
order
    0 takes the nearest pixel, as labels need. 1 is linear, and 3 is a cubic spline.
mode
    How the input continues beyond its edges. Before a row ``a b c d``, "reflect" and "grid-mirror"
    put ``c b a``, "mirror" ``d c b``, "nearest" ``a a a``, "grid-wrap" ``b c d``, and
    "grid-constant" repeats `cval`. "constant" gives `cval` for any position beyond the centres of
    the outer pixels, and "wrap" lays the last pixel on the first.
cval
    The value beyond the edges when `mode` is "constant" or "grid-constant".
prefilter
    Whether a cubic spline passes through the pixels. Without it, the input is taken for the
    spline's coefficients, and the result is slightly blurred.
grid_mode
    Whether the outer edges of the input and the result coincide, as in most image libraries.
    Otherwise the centres of their outer pixels do. Use it with a `mode` such as "nearest".
"""
_documented = shared_parameters(_PARAMETERS)
_AXES = """
axes
    The adjacent axes that `coordinates` are for. The default is all of them. The others are kept,
    so ``(0, 1)`` gives the three colours of an RGB image at each point.
"""


@dataarrays.warped
@_documented
def affine_transform(
    input: Any,
    matrix: ArrayLike,
    offset: ArrayLike = 0.0,
    output_shape: Integers | None = None,
    output: Output = None,
    order: int = 3,
    mode: str = "constant",
    cval: float = 0.0,
    prefilter: bool = True,
) -> Any:
    """Turn, scale, shear and move an array, as `scipy.ndimage.affine_transform`.

    Each block reads only the input under it, and the chunks are chosen to suit the matrix. An axis
    with a row and a column of the identity, such as that of the colours, is not interpolated.

    Examples
    --------
    >>> matrix = [[0.99, -0.02, 0], [0.02, 0.99, 0], [0, 0, 1]]
    >>> moved = ga.ndimage.affine_transform(slide[0], matrix, (40, -25, 0), order=1)
    """
    array, spline = _spline(input, output, order, mode, cval, prefilter)
    ndim, factors = array.ndim, small_array("matrix", matrix)
    if factors.dtype.kind == "c" or not np.isfinite(factors := factors.astype(float)).all():
        raise ArgumentError(f"matrix must be real and finite, not {matrix!r}")
    lengths = np.atleast_1d(array.shape if output_shape is None else output_shape)
    shape = tuple(as_integer("output_shape", length, 0) for length in lengths)
    if factors.shape in ((ndim, ndim + 1), (ndim + 1, ndim + 1)):
        if (factors[ndim:] != np.eye(ndim + 1)[-1]).any():
            raise ArgumentError(f"a homogeneous matrix ends with (0, ..., 0, 1), not {factors[-1]}")
        factors, offset = factors[:ndim, :ndim], factors[:ndim, ndim]
    start = _for_each_axis("offset", offset, ndim)
    if factors.shape == (ndim,) == (len(shape),):
        # SciPy moves first and then scales, which rounds differently.
        before = np.divide(start, factors, out=np.zeros(ndim), where=factors != 0)
        return transform(array, spline, shape, np.diag(factors), start * (factors == 0), before)
    if factors.shape != (ndim, len(shape)) or not shape:
        raise ArgumentError(
            f"a matrix of shape {factors.shape} cannot map a result of {shape} to an input of "
            f"{array.shape}. It needs a row for every axis of the input, the colours included"
        )
    return transform(array, spline, shape, factors, start)


@dataarrays.zoomed
@_documented
def zoom(
    input: Any,
    zoom: ArrayLike,
    output: Output = None,
    order: int = 3,
    mode: str = "constant",
    cval: float = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
) -> Any:
    """Enlarge or reduce an array, as `scipy.ndimage.zoom`.

    A reduction samples the input and does not average it, so fine detail aliases.

    Examples
    --------
    >>> doubled = ga.ndimage.zoom(slide[1], (2, 2, 1), order=1, mode="nearest", grid_mode=True)
    """
    array, spline = _spline(input, output, order, mode, cval, prefilter)
    factors = _for_each_axis("zoom", zoom, array.ndim)
    if factors.min() < 0:
        raise ArgumentError(f"zoom cannot be negative, but is {zoom!r}")
    shape = tuple(map(round, (factors * array.shape).tolist()))
    old, new = (np.array(each, float) - (not grid_mode) for each in (array.shape, shape))
    steps = np.divide(old, new, out=np.ones(array.ndim), where=new != 0)
    half = np.full(array.ndim, 0.5 if grid_mode else 0.0)
    return transform(array, spline, shape, np.diag(steps), -half, half)


@dataarrays.shifted
@_documented
def shift(
    input: Any,
    shift: ArrayLike,
    output: Output = None,
    order: int = 3,
    mode: str = "constant",
    cval: float = 0.0,
    prefilter: bool = True,
) -> Any:
    """Move an array by any fraction of a pixel, as `scipy.ndimage.shift`.

    Examples
    --------
    >>> moved = ga.ndimage.shift(slide[0], (12.5, -3.25, 0), order=1)
    """
    array, spline = _spline(input, output, order, mode, cval, prefilter)
    moves = _for_each_axis("shift", shift, array.ndim)
    return transform(array, spline, array.shape, np.eye(array.ndim), -moves)


@dataarrays.rotated
@_documented
def rotate(
    input: Any,
    angle: float,
    axes: tuple[int, int] = (1, 0),
    reshape: bool = True,
    output: Output = None,
    order: int = 3,
    mode: str = "constant",
    cval: float = 0.0,
    prefilter: bool = True,
) -> Any:
    """Turn each plane of an array about its centre, as `scipy.ndimage.rotate`.

    Examples
    --------
    >>> turned = ga.ndimage.rotate(slide[0], 30, order=1, cval=255)
    """
    from scipy.special import cosdg, sindg

    array, spline = _spline(input, output, order, mode, cval, prefilter)
    plane, degrees = sorted(as_axes(axes, array.ndim)), _number("angle", *dask.compute(angle))
    if len(plane) != 2:
        raise ArgumentError(f"axes must be the two axes of a plane, not {axes!r}")
    cos, sin = cosdg(degrees), sindg(degrees)
    turn, shape = np.array([[cos, sin], [-sin, cos]]), np.array(array.shape)
    height, width = given = shape[plane]
    if reshape:
        corners = turn @ np.array([[0, 0, height, height], [0, width, 0, width]])
        shape[plane] = np.ptp(corners, axis=1) + 0.5
    matrix, offset = np.eye(array.ndim), np.zeros(array.ndim)
    matrix[np.ix_(plane, plane)] = turn
    offset[plane] = (given - 1) / 2 - turn @ ((shape[plane] - 1) / 2)
    others = [axis for axis in range(array.ndim) if axis not in plane]
    return transform(array, spline, tuple(shape.tolist()), matrix, offset, planes=others)


@shared_parameters(_PARAMETERS, _AXES)
@dataarrays.sampled
def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Output = None,
    order: int = 3,
    mode: str = "constant",
    cval: float = 0.0,
    prefilter: bool = True,
    *,
    axes: Axes = None,
) -> Any:
    """The values of an array at any positions, as `scipy.ndimage.map_coordinates`.

    The result has the chunks of lazy coordinates. Each task reads the input under its own points,
    a bounded part at a time. If a large input is neither a file's nor computed from one by
    gpuarrays, this call computes the coordinates once to learn which of its blocks they need.

    Examples
    --------
    >>> rows, columns = [10.5, 11, 11.5], [40, 41.25, 42.5]
    >>> profile = ga.ndimage.map_coordinates(slide[0], [rows, columns], order=1, axes=(0, 1))
    """
    array, spline = _spline(input, output, order, mode, cval, prefilter)
    if isinstance(coordinates, list | tuple) and any(getattr(c, "ndim", 0) for c in coordinates):
        coordinates = stacked([as_real_array(row) for row in coordinates])
    points, along = as_real_array(coordinates), as_axes(axes, array.ndim)
    if not along or along != tuple(range(along[0], along[-1] + 1)):
        raise ArgumentError(f"axes must be adjacent and in rising order, not {axes!r}")
    if points.ndim < 2 or len(points) != len(along):
        raise ArgumentError(
            f"coordinates for {len(along)} axes need a shape of ({len(along)}, ...), not "
            f"{points.shape}. To leave out an axis such as the colours, give axes"
        )
    return sample(array, points, replace(spline, axes=along))


def _spline(
    input: Any, output: Output, order: int, mode: str, cval: Any, prefilter: bool
) -> tuple[Any, Spline]:
    array, order = as_array(input), as_integer("order", order)
    if not (array.ndim and array.size):
        raise ArgumentError(f"an array of shape {array.shape} has nothing to interpolate")
    if order not in (0, 1, 3):
        raise ArgumentError(f"order must be 0 (nearest), 1 (linear) or 3 (cubic), not {order}")
    mode = choice("mode", mode, (*TAP_MODES, "grid-mirror")).replace("grid-mirror", "reflect")
    given, cval = array.dtype.newbyteorder("="), as_cval(cval, array.dtype)
    in_range = continues_in_range(given, mode.removeprefix("grid-"), cval)
    dtype = output_dtype(given, output, in_range=in_range)
    prefilter = order == 3 and bool(prefilter)
    return array, Spline(array.shape, given, (), order, mode, cval * 1.0, prefilter, dtype)


def _for_each_axis(name: str, values: Any, ndim: int) -> NDArray[np.float64]:
    (values,) = dask.compute(values)
    return np.array([_number(name, value) for value in per_axis(name, values, ndim)])


def _number(name: str, value: Any) -> float:
    if not (isinstance(value := as_scalar(value), Real) and math.isfinite(value)):
        raise ArgumentError(f"{name} must be real and finite, not {value!r}")
    return float(value)
