"""The Gaussian filter and its derivatives."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import as_array, as_axes
from gpuarrays.ndimage.separable import Pass, boundary_mode, correlate_axes, per_axis

_SMALLEST_SIGMA = 1e-15
"""SciPy leaves an axis alone up to here."""


def gaussian_filter(
    input: Any,
    sigma: float | Sequence[float],
    order: int | Sequence[int] = 0,
    output: DTypeLike | None = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: int | Sequence[int] | None = None,
) -> Any:
    """Multidimensional Gaussian filter, as `scipy.ndimage.gaussian_filter` on the whole array.

    Parameters
    ----------
    input
        A dask, CuPy or NumPy array. The result is of the same kind, on the same device, with the
        same chunks.
    sigma
        The standard deviation in pixels: one for all `axes`, or one for each. So too `order`,
        `mode` and `radius`.
    order
        0 smooths. A higher number takes that derivative.
    output
        The result's dtype; by default the input's. An integer result is the floating-point one
        rounded half to even and held to the dtype's range, where SciPy truncates after each axis.
    mode, cval
        How the array continues beyond its edges, as in SciPy.
    truncate, radius
        The kernel reaches `radius` pixels if that is given, else `truncate` standard deviations.
    axes
        The axes to filter; by default all of them, colour included.

    Examples
    --------
    >>> smooth = ga.ndimage.gaussian_filter(slide[0], 4, axes=(0, 1), output="float32")
    """
    array = as_array(input)
    axes = as_axes(axes, array.ndim)
    settings = {"sigma": sigma, "order": order, "radius": radius, "mode": mode}
    columns = (per_axis(name, value, len(axes)) for name, value in settings.items())
    passes = [
        Pass(axis, _weights(sigma, order, radius, truncate), boundary_mode(mode))
        for axis, sigma, order, radius, mode in zip(axes, *columns, strict=True)
    ]
    return correlate_axes(array, [step for step in passes if step.weights], output, cval)


def _weights(sigma: Any, order: Any, radius: Any, truncate: Any) -> tuple[float, ...]:
    """SciPy's own kernel, which is its response to an impulse, reversed."""
    from scipy.ndimage import gaussian_filter1d

    for name, value in (("sigma", sigma), ("truncate", truncate)):
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise ArgumentError(f"{name} must be a finite number of at least 0, not {value!r}")
    radius = int(float(truncate) * float(sigma) + 0.5) if radius is None else radius
    for name, value in (("order", order), ("radius", radius)):
        if not (isinstance(value, Integral) and int(value) >= 0):
            raise ArgumentError(f"{name} must be an integer of at least 0, not {value!r}")
    if sigma <= _SMALLEST_SIGMA:
        return ()
    impulse = np.zeros(2 * radius + 1)
    impulse[radius] = 1
    response = gaussian_filter1d(impulse, sigma, order=order, mode="constant", radius=radius)
    return tuple(response[::-1].tolist())
