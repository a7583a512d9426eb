"""Filters that pick one of each pixel's neighbours, once or several times in a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Stencil, apply_stencil, small_array
from gpuarrays.graph.arguments import Axes, as_axes
from gpuarrays.graph.boundary import as_cval, holds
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
from gpuarrays.ndimage.footprint import Footprint
from gpuarrays.runtime.arrays import cast, computable


@dataclass(frozen=True)
class Sweep:
    footprint: Footprint
    rank: int
    """0 is the smallest neighbour, and -1 the largest."""

    def __call__(self, block: Block, place: Region) -> Block:
        count = len(self.footprint.offsets)
        if self.rank % count in (0, count - 1):
            return self.footprint.extreme(self.rank != 0, block, place)
        return self.footprint.ranked(self.rank, block, place)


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
        Sweep(one if one.values is None else replace(one, values=-one.values), 0)
        for one in footprints
    ]


def dilation(footprints: Sequence[Footprint]) -> list[Sweep]:
    return [Sweep(one.mirrored(), -1) for one in footprints]


def depth_of(sweeps: Sequence[Sweep], ndim: int) -> tuple[int, ...]:
    return tuple(sum(sweep.footprint.depth[axis] for sweep in sweeps) for axis in range(ndim))


def run(sweeps: Sequence[Sweep], block: Block, place: Region) -> Block:
    if not sweeps:
        return block[place.key].copy()
    for n, sweep in enumerate(sweeps, 1):
        # Later sweeps need these results only as far as they look.
        reach = depth_of(sweeps[n:], block.ndim)
        spans = (range(s.start - far, s.stop + far) for s, far in zip(place, reach, strict=True))
        needed = Region(tuple(spans)).clip(block.shape)
        for axis in {axis for later in sweeps[n:] for axis in later.footprint.wraps}:
            needed = needed.replace(axis, range(block.shape[axis]))
        block, place = sweep(block, needed), place.shift([-start for start in needed.start])
    return block


def sweep_array(array: Any, sweeps: Sequence[Sweep], output: Output) -> Any:
    footprints = [sweep.footprint for sweep in sweeps]
    in_range = all(
        (one.values is None or not one.values.any())
        and continues_in_range(array.dtype, one.mode, one.cval)
        for one in footprints
    )
    dtype = output_dtype(array.dtype, output, in_range=in_range)
    working = computable(array.dtype)
    for footprint in footprints:
        foreign = footprint.mode == "constant" and not holds(working, footprint.cval)
        if foreign or footprint.values is not None:
            working = real_dtype(array.dtype, dtype)
    wraps = tuple(sorted({axis for sweep in sweeps for axis in sweep.footprint.wraps}))
    depth, size = depth_of(sweeps, array.ndim), 3 * working.itemsize + dtype.itemsize
    return apply_stencil(Stencil(_Job(sweeps, working, dtype), dtype, depth, size, wraps), array)


@dataclass(frozen=True)
class _Job:
    sweeps: Sequence[Sweep]
    working: np.dtype[Any]
    dtype: np.dtype[Any]

    def __call__(self, window: Block, place: Region) -> Block:
        return cast(run(self.sweeps, window.astype(self.working, copy=False), place), self.dtype)
