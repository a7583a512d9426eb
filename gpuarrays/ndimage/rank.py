"""Filters that pick a value from a window: percentiles, extremes and grey morphology."""

from typing import Any

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import Axes, as_axes, as_number, as_real_array
from gpuarrays.graph.boundary import as_cval
from gpuarrays.ndimage.arguments import PARAMETERS, Integers, Modes, Output
from gpuarrays.ndimage.footprint import Footprint
from gpuarrays.ndimage.sweeps import (
    dilation,
    erosion,
    footprints_of,
    members_of,
    sweep_array,
    sweep_for,
)

_documented = shared_parameters(
    PARAMETERS,
    """
percentile
    From 0 for the minimum to 100 for the maximum. A negative number counts back from 100.
structure
    Heights that an erosion subtracts from the neighbours, and a dilation adds to them. It has the
    shape of `footprint`, or stands in for it. By default the window is flat.
""",
)


@dataarrays.smoothed
@_documented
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

    Of an even number of values, it takes the upper of the two in the middle.

    Examples
    --------
    >>> clean = ga.ndimage.median_filter(slide[0], 5, axes=(0, 1))
    """
    return percentile_filter(input, 50, size, footprint, output, mode, cval, origin, axes=axes)


@dataarrays.smoothed
@_documented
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
    return sweep_array(array, [sweep_for(window, min(rank, count - 1))], output)


@dataarrays.smoothed
@_documented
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
    return sweep_array(array, [sweep_for(one, 0) for one in footprints], output)


@dataarrays.smoothed
@_documented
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
    return sweep_array(array, [sweep_for(one, -1) for one in footprints], output)


@dataarrays.smoothed
@_documented
def grey_erosion(
    input: Any,
    size: Integers | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The least of the neighbours less their heights, as `scipy.ndimage.grey_erosion`."""
    array = as_real_array(input)
    footprints = footprints_of(array, size, footprint, structure, mode, cval, origin, axes)
    return sweep_array(array, erosion(footprints), output)


@dataarrays.smoothed
@_documented
def grey_dilation(
    input: Any,
    size: Integers | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The greatest of the neighbours plus their heights, as `scipy.ndimage.grey_dilation`."""
    array = as_real_array(input)
    footprints = footprints_of(array, size, footprint, structure, mode, cval, origin, axes)
    return sweep_array(array, dilation(footprints), output)


@dataarrays.smoothed
@_documented
def grey_opening(
    input: Any,
    size: Integers | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Remove bright details by eroding and then dilating, as `scipy.ndimage.grey_opening`."""
    array = as_real_array(input)
    footprints = footprints_of(array, size, footprint, structure, mode, cval, origin, axes)
    return sweep_array(array, erosion(footprints) + dilation(footprints), output)


@dataarrays.smoothed
@_documented
def grey_closing(
    input: Any,
    size: Integers | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Remove dark details by dilating and then eroding, as `scipy.ndimage.grey_closing`."""
    array = as_real_array(input)
    footprints = footprints_of(array, size, footprint, structure, mode, cval, origin, axes)
    return sweep_array(array, dilation(footprints) + erosion(footprints), output)


@dataarrays.filtered
@_documented
def white_tophat(
    input: Any,
    size: Integers | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The bright details that an opening removes, as `scipy.ndimage.white_tophat`.

    It is the input less its `grey_opening`, and for booleans the pixels where the two differ.
    Integers keep their dtype, and a difference that it cannot hold is clipped.

    Examples
    --------
    >>> spots = ga.ndimage.white_tophat(haematoxylin, 51)  # Without the uneven background
    """
    array = as_real_array(input)
    footprints = footprints_of(array, size, footprint, structure, mode, cval, origin, axes)
    return sweep_array(array, erosion(footprints) + dilation(footprints), output, tophat=1)


@dataarrays.filtered
@_documented
def black_tophat(
    input: Any,
    size: Integers | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Integers = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The dark details that a closing removes, as `scipy.ndimage.black_tophat`.

    It is the input's `grey_closing` less the input, and for booleans the pixels where the two
    differ. Integers keep their dtype, and a difference that it cannot hold is clipped.
    """
    array = as_real_array(input)
    footprints = footprints_of(array, size, footprint, structure, mode, cval, origin, axes)
    return sweep_array(array, dilation(footprints) + erosion(footprints), output, tophat=-1)
