"""The median, other percentiles, the minimum and the maximum over a window."""

from typing import Any

from gpuarrays.graph.arguments import Axes, as_axes, as_number, as_real_array
from gpuarrays.graph.boundary import as_cval
from gpuarrays.ndimage.arguments import Integers, Modes, Output
from gpuarrays.ndimage.footprint import Footprint
from gpuarrays.ndimage.sweeps import Sweep, footprints_of, members_of, sweep_array


def median_filter(
    input: Any,
    size: Integers | None = None,
    footprint: Any = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The median over a box or a footprint, as `scipy.ndimage.median_filter`.

    Examples
    --------
    >>> clean = ga.ndimage.median_filter(slide[0], 5, axes=(0, 1))
    """
    return percentile_filter(input, 50, size, footprint, output, mode, cval, origin, axes=axes)


def percentile_filter(
    input: Any,
    percentile: float,
    size: Integers | None = None,
    footprint: Any = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """A percentile over a box or a footprint, as `scipy.ndimage.percentile_filter`.

    NaN ranks above every number, unless the percentile picks the minimum.
    """
    array = as_real_array(input)
    axes, cval = as_axes(axes, array.ndim), as_cval(cval, array.dtype)
    percentile = as_number("percentile", percentile, -100, 100)
    members = members_of(size, footprint, len(axes))
    window = Footprint.of(members, None, axes, array.ndim, origin, mode, cval)
    count = len(window.offsets)
    rank = int(count * (percentile + 100 * (percentile < 0)) / 100)
    return sweep_array(array, [Sweep(window, min(rank, count - 1))], output)


def minimum_filter(
    input: Any,
    size: Integers | None = None,
    footprint: Any = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The minimum over a box or a footprint, as `scipy.ndimage.minimum_filter`. NaN spreads."""
    array = as_real_array(input)
    footprints = footprints_of(array, size, footprint, None, mode, cval, origin, axes)
    return sweep_array(array, [Sweep(one, 0) for one in footprints], output)


def maximum_filter(
    input: Any,
    size: Integers | None = None,
    footprint: Any = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The maximum over a box or a footprint, as `scipy.ndimage.maximum_filter`. NaN spreads."""
    array = as_real_array(input)
    footprints = footprints_of(array, size, footprint, None, mode, cval, origin, axes)
    return sweep_array(array, [Sweep(one, -1) for one in footprints], output)
