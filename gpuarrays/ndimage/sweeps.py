"""Filters that pick one of each pixel's neighbours, once or several times in a row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Stencil, apply_stencil, small_array
from gpuarrays.graph.arguments import Axes, as_axes
from gpuarrays.graph.boundary import as_cval, copy_box, holds
from gpuarrays.model import Block, Region
from gpuarrays.ndimage.arguments import (
    Integers,
    Modes,
    Output,
    as_modes,
    as_origins,
    as_sizes,
    continues_in_range,
    output_dtype,
    real_dtype,
)
from gpuarrays.ndimage.extreme import Extreme
from gpuarrays.ndimage.footprint import Footprint
from gpuarrays.ndimage.selection import SCRATCH, Selection
from gpuarrays.runtime.arrays import as_computable, cast, computable, module_of

Sweep = Extreme | Selection
"""Takes a block and a place in it, and returns that place's results, maybe as a view."""


def sweep_for(footprint: Footprint, rank: int) -> Sweep:
    """Rank 0 is the smallest neighbour, and -1 the largest."""
    if rank in (0, -1, len(footprint.offsets) - 1):
        return Extreme.of(footprint, rank != 0)
    return Selection(footprint, rank, footprint.runs())


def members_of(size: Integers | None, footprint: Any, count: int) -> NDArray[np.bool_]:
    """As in SciPy, a footprint comes before a size."""
    if footprint is not None:
        return small_array("footprint", footprint).astype(bool)
    if size is None:
        raise ArgumentError("give a size or a footprint")
    return np.ones(as_sizes(size, count), bool)


def footprints_of(
    array: Any,
    size: Integers | None,
    footprint: Any,
    structure: Any,
    mode: Modes,
    cval: float,
    origin: Integers,
    axes: Axes,
) -> list[Footprint]:
    """What a minimum or a maximum sweeps with. A flat box falls apart into one line an axis."""
    axes, cval = as_axes(axes, array.ndim), as_cval(cval, array.dtype)
    heights = None
    if structure is not None:
        heights = small_array("structure", structure)
        if heights.dtype.kind == "c":
            raise ArgumentError("structure must be real")
        heights = heights.astype(float)
        footprint = np.ones(heights.shape) if footprint is None else footprint
    members = members_of(size, footprint, len(axes))
    if heights is not None and heights.shape != members.shape:
        raise ArgumentError(f"structure is {heights.shape}, but footprint is {members.shape}")
    if heights is not None or members.ndim != len(axes) or not (members.size and members.all()):
        return [Footprint.of(members, heights, axes, array.ndim, origin, mode, cval)]
    origins, modes = as_origins(origin, members.shape), as_modes(mode, len(axes))
    return [
        Footprint.of(np.ones(length, bool), None, (axis,), array.ndim, shift, own, cval)
        for axis, length, shift, own in zip(axes, members.shape, origins, modes, strict=True)
        if length > 1
    ]


def erosion(footprints: Sequence[Footprint]) -> list[Sweep]:
    return [
        sweep_for(one if one.values is None else replace(one, values=-one.values), 0)
        for one in footprints
    ]


def dilation(footprints: Sequence[Footprint]) -> list[Sweep]:
    return [sweep_for(one.mirrored(), -1) for one in footprints]


def depth_of(sweeps: Sequence[Sweep], ndim: int) -> tuple[int, ...]:
    return tuple(sum(sweep.footprint.depth[axis] for sweep in sweeps) for axis in range(ndim))


def run(sweeps: Sequence[Sweep], block: Block, place: Region) -> Block:
    """The results for a place, as a view."""
    for n, sweep in enumerate(sweeps, 1):
        # Later sweeps need these results only as far as they look.
        reach = depth_of(sweeps[n:], block.ndim)
        spans = (range(s.start - far, s.stop + far) for s, far in zip(place, reach, strict=True))
        needed = Region(tuple(spans)).clip(block.shape)
        for axis in {axis for later in sweeps[n:] for axis in later.footprint.wraps}:
            needed = needed.replace(axis, range(block.shape[axis]))
        block, place = sweep(block, needed), place.shift([-start for start in needed.start])
    return block[place.key]


def with_margin(bytes_per_value: int, footprints: Sequence[Footprint], array: Any) -> int:
    """Padding makes an array larger than any window of it, by much if the array is thin."""
    whole = Region.whole([max(1, length) for length in array.shape])
    largest = max((one.under(whole).size for one in footprints), default=whole.size)
    return math.ceil(bytes_per_value * largest / whole.size)


def sweep_array(array: Any, sweeps: Sequence[Sweep], output: Output, tophat: int = 0) -> Any:
    """A `tophat` of 1 gives the array less the sweeps' result, and -1 the result less the array."""
    footprints = [sweep.footprint for sweep in sweeps]
    in_range = all(
        (one.values is None or not one.values.any())
        and continues_in_range(array.dtype, one.mode, one.cval)
        for one in footprints
    )
    dtype = output_dtype(array.dtype, output, in_range=in_range)
    working = computable(array.dtype)
    for footprint in footprints:
        foreign = footprint.mode == "constant" and not holds(array.dtype, footprint.cval)
        if foreign or footprint.values is not None:
            working = real_dtype(array.dtype, dtype)
    wraps = tuple(sorted({axis for sweep in sweeps for axis in sweep.footprint.wraps}))
    # A sweep holds its input, a padded copy, and the results of two passes or its scratch memory.
    sorts = working.itemsize > 1 and any(isinstance(sweep, Selection) for sweep in sweeps)
    held = (3 + (SCRATCH if sorts else 1)) * working.itemsize
    if tophat and working.kind != "f" and not working.kind == dtype.kind == "u":
        held += 2 * working.itemsize
    depth, size = (
        depth_of(sweeps, array.ndim),
        with_margin(held, footprints, array) + dtype.itemsize,
    )
    job = _Job(sweeps, working, dtype, tophat)
    return apply_stencil(Stencil(job, dtype, depth, size, wraps), array)


@dataclass(frozen=True)
class _Job:
    sweeps: Sequence[Sweep]
    working: np.dtype[Any]
    dtype: np.dtype[Any]
    tophat: int

    def __call__(self, window: Block, place: Region) -> Block:
        values = as_computable(window).astype(self.working, copy=False)
        found = run(self.sweeps, values, place)
        found = copy_box(found, Region.whole(found.shape))
        is_boolean = window.dtype == bool and self.working.kind == "u"
        if self.tophat and is_boolean and self.dtype == bool:
            found ^= values[place.key]
        elif self.tophat:
            return cast(self._subtract(*(values[place.key], found)[:: self.tophat]), self.dtype)
        return cast(found.view(bool) if is_boolean else found, self.dtype)

    def _subtract(self, a: Block, b: Block) -> Block:
        """Integers do not wrap round, unless their difference needs more than 64 bits."""
        xp = module_of(a)
        if a.dtype.kind == self.dtype.kind == "u":
            return xp.maximum(a, b) - b
        wide = a.dtype if a.dtype.kind == "f" else np.dtype(f"i{min(8, 2 * a.itemsize)}")
        return xp.subtract(a, b, dtype=wide, casting="unsafe")
