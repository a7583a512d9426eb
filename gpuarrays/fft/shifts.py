"""Moving the zero frequency to the centre and back."""

from typing import Any

import dask.array as da
from dask.base import tokenize

from gpuarrays.graph.arguments import Axes, as_array, as_axes
from gpuarrays.graph.gather import Inputs
from gpuarrays.model import Region
from gpuarrays.runtime.arrays import compact, module_of


def fftshift(x: Any, axes: Axes = None) -> Any:
    """Move the zero frequency to the centre, as `numpy.fft.fftshift`. The chunks stay the same."""
    return _roll(as_array(x), axes, 1)


def ifftshift(x: Any, axes: Axes = None) -> Any:
    """The inverse of `fftshift`, as `numpy.fft.ifftshift`."""
    return _roll(as_array(x), axes, -1)


def _roll(array: Any, axes: Axes, sign: int) -> Any:
    axes = as_axes(axes, array.ndim)
    shifts = [sign * (n // 2) * (axis in axes) for axis, n in enumerate(array.shape)]
    if not (any(shifts) and array.size):
        return array.copy()
    if not isinstance(array, da.Array):
        return module_of(array).roll(array, shifts, tuple(range(array.ndim)))
    name = f"fftshift-{tokenize(array, shifts)}"
    inputs = Inputs(name, [array])
    tasks = {
        (name, *index): inputs.task(compact, list(map(_from, region, shifts, array.shape)), 0)
        for index, region in Region.grid(array.chunks).items()
    }
    return da.Array(inputs.graph(tasks), name, array.chunks, meta=array._meta)


def _from(span: range, shift: int, length: int) -> list[range]:
    start = (span.start - shift) % length
    stop = start + len(span)
    return [range(start, stop)] if stop <= length else [range(start, length), range(stop - length)]
