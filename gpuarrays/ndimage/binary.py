"""Binary morphology."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Stencil, apply_stencil, dataarrays, small_array
from gpuarrays.graph.arguments import (
    Axes,
    as_array,
    as_axes,
    as_dtype,
    as_integer,
    as_real_array,
    unmasked,
)
from gpuarrays.graph.boundary import copy_box
from gpuarrays.graph.build import as_lazy
from gpuarrays.graph.find_source import planned_device
from gpuarrays.model import Block, Region
from gpuarrays.ndimage.arguments import PARAMETERS, Integers, Output, in_rising_order
from gpuarrays.ndimage.footprint import Footprint
from gpuarrays.ndimage.sweeps import (
    Sweep,
    depth_of,
    dilation,
    erosion,
    footprints_of,
    run,
    with_margin,
)
from gpuarrays.runtime.arrays import device_of, meta_for, module_of, to_device
from gpuarrays.workers.target import block_size

_documented = shared_parameters(
    PARAMETERS,
    """
structure
    A boolean array that marks which neighbours count, with one dimension for each of `axes`. By
    default they are the pixel itself and those that share a face with it.
iterations
    How many times to repeat each erosion or dilation. The halo grows with it. A number below 1
    repeats until nothing changes, which no halo can hold, so the array then has to fit in a block.
mask
    An array of the input's shape. Only the pixels where it is not zero may change.
output
    The dtype of the result, which is bool by default.
border_value
    The value beyond the array's edges, 0 or 1.
brute_force
    It is accepted for SciPy's sake, and makes no difference.
""",
)

_SET, _MAY_CHANGE = 1, 2
"""The bits of an input that carries its mask."""
_BYTES_PER_VALUE = 6


@dataarrays.filtered
@_documented
def binary_erosion(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Output = None,
    border_value: int = 0,
    origin: Integers = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Any:
    """Shrink the objects, which are the pixels other than 0, as `scipy.ndimage.binary_erosion`."""
    return _morph([erosion], input, structure, iterations, mask, output, border_value, origin, axes)


@dataarrays.filtered
@_documented
def binary_dilation(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Output = None,
    border_value: int = 0,
    origin: Integers = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Any:
    """Grow the objects, which are the pixels other than 0, as `scipy.ndimage.binary_dilation`."""
    return _morph(
        [dilation], input, structure, iterations, mask, output, border_value, origin, axes
    )


@dataarrays.filtered
@_documented
def binary_opening(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    output: Output = None,
    origin: Integers = 0,
    mask: Any = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Any:
    """Remove specks by eroding and then dilating, as `scipy.ndimage.binary_opening`.

    Examples
    --------
    >>> nuclei = ga.ndimage.binary_opening(haematoxylin > 0.05, iterations=2)
    """
    return _morph(
        [erosion, dilation], input, structure, iterations, mask, output, border_value, origin, axes
    )


@dataarrays.filtered
@_documented
def binary_closing(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    output: Output = None,
    origin: Integers = 0,
    mask: Any = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Any:
    """Fill small gaps by dilating and then eroding, as `scipy.ndimage.binary_closing`."""
    return _morph(
        [dilation, erosion], input, structure, iterations, mask, output, border_value, origin, axes
    )


def _morph(
    operations: Sequence[Callable[[Sequence[Footprint]], list[Sweep]]],
    input: Any,
    structure: Any,
    iterations: int,
    mask: Any,
    output: Output,
    border_value: int,
    origin: Integers,
    axes: Axes,
) -> Any:
    from scipy.ndimage import generate_binary_structure

    array = as_real_array(input)
    axes, origin = in_rising_order(as_axes(axes, array.ndim), array.ndim, origin)
    iterations = as_integer("iterations", iterations)
    dtype = as_dtype("output", bool if output is None else output)
    members = generate_binary_structure(len(axes), 1) if structure is None else structure
    members, border = small_array("structure", members), int(bool(border_value))
    footprints = footprints_of(array, None, members, None, "constant", border, origin, axes)
    if mask is not None:
        array = _with_mask(array, as_array(mask))
    job = _Job(
        [operation(footprints) for operation in operations], iterations, mask is not None, dtype
    )
    depth = depth_of([sweep for stage in job.stages for sweep in stage], array.ndim)
    if iterations < 1:
        _check_it_settles(array, footprints, axes)
    stencil = Stencil(
        job,
        dtype,
        tuple(reach * max(iterations, 0) for reach in depth),
        with_margin(_BYTES_PER_VALUE, footprints, array) + dtype.itemsize,
        whole=tuple(axes) if iterations < 1 else (),
    )
    return apply_stencil(stencil, array)


def _check_it_settles(array: Any, footprints: Sequence[Footprint], axes: Sequence[int]) -> None:
    if any(footprint.offsets.any(axis=1).all() for footprint in footprints):
        raise ArgumentError("iterations below 1 might never end: the structure lacks its origin")
    if isinstance(array, da.Array) and any(array.numblocks[axis] > 1 for axis in axes):
        size = np.prod([array.shape[axis] for axis in axes], dtype=float)
        if size > (limit := block_size(planned_device(array))):
            raise ArgumentError(
                f"iterations below 1 need all {size:,.0f} pixels in one block, which holds "
                f"{limit:,}; give a number of iterations, or use a coarser level"
            )


def _with_mask(array: Any, mask: Any) -> Any:
    if mask.shape != array.shape:
        raise ArgumentError(f"mask is {mask.shape}, but the input is {array.shape}")
    if not isinstance(array, da.Array) and not isinstance(mask, da.Array):
        return _pack(array, mask)
    array, axes = as_lazy(array), tuple(range(array.ndim))
    meta = meta_for(device_of(array._meta), array.ndim, np.uint8)
    return da.blockwise(_pack, axes, array, axes, as_lazy(mask), axes, meta=meta)


def _pack(block: Block, mask: Block) -> Block:
    may_change = to_device(unmasked(mask) != 0, device_of(block))
    return (unmasked(block) != 0).view("u1") * _SET | may_change.view("u1") * _MAY_CHANGE


@dataclass(frozen=True)
class _Job:
    stages: Sequence[Sequence[Sweep]]
    iterations: int
    masked: bool
    dtype: np.dtype[Any]

    def __call__(self, window: Block, place: Region) -> Block:
        xp, everywhere = module_of(window), Region.whole(window.shape)
        state = window & _SET if self.masked else window.astype(bool, copy=False).view("u1")
        may_change = window >= _MAY_CHANGE if self.masked else None
        for sweeps in self.stages:
            for _ in range(self.iterations if self.iterations > 0 else window.size):
                before, state = state, run(sweeps, state, everywhere)
                if self.masked:
                    state = xp.where(may_change, state, before)
                if self.iterations < 1 and xp.array_equal(state, before):
                    break
        return copy_box(state, place).view(bool).astype(self.dtype, copy=False)
