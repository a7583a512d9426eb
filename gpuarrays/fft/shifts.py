"""Moving the zero frequency to the centre and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpuarrays.graph import BlockOp, dataarrays, map_regions
from gpuarrays.graph.arguments import Axes, as_array, as_axes
from gpuarrays.graph.windows import Window
from gpuarrays.model import Block, Region


@dataarrays.rolled(1)
def fftshift(x: Any, axes: Axes = None) -> Any:
    """Move the zero frequency to the centre, as `numpy.fft.fftshift`. The chunks stay the same.

    Parameters
    ----------
    x
        A dask, CuPy or NumPy array.
    axes
        The axes to shift; by default all.
    """
    return _roll(as_array(x), axes, 1)


@dataarrays.rolled(-1)
def ifftshift(x: Any, axes: Axes = None) -> Any:
    """The inverse of `fftshift`, as `numpy.fft.ifftshift`.

    Parameters
    ----------
    x
        A dask, CuPy or NumPy array.
    axes
        The axes to shift; by default all.
    """
    return _roll(as_array(x), axes, -1)


def _roll(array: Any, axes: Axes, sign: int) -> Any:
    axes = as_axes(axes, array.ndim)
    shifts = [sign * (n // 2) * (axis in axes) for axis, n in enumerate(array.shape)]
    if not (any(shifts) and array.size):
        return array.copy()
    return map_regions(_Roll(array.shape, array.dtype, tuple(shifts)), array)


@dataclass(frozen=True, eq=False)
class _Roll(BlockOp):
    shifts: tuple[int, ...]

    def needs(self, region: Region) -> Sequence[Window]:
        return [list(map(_from, region, self.shifts, self.shape))]

    def apply(self, region: Region, *windows: Block) -> Block:
        return windows[0]

    def working_bytes(self, region: Region) -> int:
        return 0


def _from(span: range, shift: int, length: int) -> list[range]:
    start = (span.start - shift) % length
    stop = start + len(span)
    return [range(start, stop)] if stop <= length else [range(start, length), range(stop - length)]
