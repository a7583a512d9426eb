"""Grey morphology."""

from typing import Any

from gpuarrays.graph.arguments import Axes, as_real_array
from gpuarrays.ndimage.arguments import Integers, Modes, Output
from gpuarrays.ndimage.sweeps import dilation, erosion, footprints_of, sweep_array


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
    """An erosion and then a dilation, as `scipy.ndimage.grey_opening`."""
    array = as_real_array(input)
    footprints = footprints_of(array, size, footprint, structure, mode, cval, origin, axes)
    return sweep_array(array, erosion(footprints) + dilation(footprints), output)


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
    """A dilation and then an erosion, as `scipy.ndimage.grey_closing`."""
    array = as_real_array(input)
    footprints = footprints_of(array, size, footprint, structure, mode, cval, origin, axes)
    return sweep_array(array, dilation(footprints) + erosion(footprints), output)
