"""Cuts patches of one size and scale from a slide."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.utils import format_bytes

from gpuarrays.errors import ArgumentError, DeviceMemoryError
from gpuarrays.graph.arguments import as_number
from gpuarrays.model import Block, Device
from gpuarrays.model.tiles import Column
from gpuarrays.ndimage.resample import resize
from gpuarrays.runtime.arrays import finish, module_for, module_of
from gpuarrays.runtime.memory import is_out_of_memory
from gpuarrays.slide.arguments import width_and_height
from gpuarrays.slide.derived import Pyramid
from gpuarrays.slide.grids import level_for
from gpuarrays.slide.pixels import Pixels, batch_bytes
from gpuarrays.workers.tasks import task

_MOST_RESIZED = 4 << 30


@dataclass(frozen=True)
class Cutter:
    """Its pairs are (y, x). Only locations, as users give them, are (x, y)."""

    name: str
    """What messages call the slide."""
    source: Pixels
    downsample: tuple[float, float]
    extent: tuple[int, int]
    """Of what a patch covers, in the level's pixels."""
    size: tuple[int, int]
    discrete: bool
    """Whether to take the nearest value, and make no new one."""
    depth: tuple[int, float] = (1, 1)
    """The level's length along z, and how many planes of level 0 one of its own spans."""

    def __post_init__(self) -> None:
        covered = self.source.dtype.itemsize * math.prod(self._shape_of(self.extent))
        if self.extent != self.size and covered > _MOST_RESIZED:
            raise ArgumentError(
                f"at this mpp a patch is made from {format_bytes(covered)} of "
                f"{self.name}; choose a smaller size, or use thumbnail"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a patch."""
        return self._shape_of(self.size)

    def allocate(self, count: int) -> Block:
        return empty_patches(count, self.shape, self.source.dtype, self.source.device)

    def corners_of(self, locations: Column) -> Column:
        corners: Column = np.floor(locations[:, ::-1] / self.downsample + 0.5).astype(np.int64)
        return corners

    @task
    def cut(self, locations: Column, out: Block) -> Block:
        """Fill `out`, and return it complete."""
        corners = self.corners_of(locations)
        if self.extent == self.size:
            return self.source.read_patches(corners, out)
        shape, plane = self._shape_of(self.extent), [axis + 1 for axis in self.source.plane]
        step = max(1, batch_bytes(self.source.device) // (math.prod(shape) * out.itemsize))
        for start in range(0, len(out), step):
            part = out[start : start + step]
            unscaled = module_of(out).empty((len(part), *shape), out.dtype)
            self.source.read_patches(corners[start : start + step], unscaled)
            resize(unscaled, part, *plane, discrete=self.discrete)
        return finish(out)

    def _shape_of(self, size: tuple[int, int]) -> tuple[int, ...]:
        return self.source.rectangle((0, 0), size).shape


def empty_patches(
    count: int, shape: tuple[int, ...], dtype: np.dtype[Any], device: Device
) -> Block:
    try:
        return module_for(device).empty((count, *shape), dtype)
    except MemoryError as error:
        if not is_out_of_memory(error):
            raise
    size = format_bytes(count * math.prod(shape) * dtype.itemsize)
    raise DeviceMemoryError(f"{count:,} patches, {size}, do not fit the GPU; read fewer at once")


def cutter_of(slide: Pyramid, size: Any, level: int, mpp: float | None) -> Cutter:
    extent = size = width_and_height("size", size)[::-1]
    if mpp is not None:
        if level or not (mpp := as_number("mpp", mpp)):
            raise ArgumentError("give either a level, or an mpp above 0")
        if not (finest := slide.mpp):
            raise ArgumentError(
                f"{slide.name} does not state its mpp; give a level instead, or ga.open(mpp=)"
            )
        steps = [
            (finest[1] * y, finest[0] * x) for y, x in map(slide.scale, range(len(slide.shapes)))
        ]
        # As in `Slide.at`, z keeps its step.
        level = level_for(max(max(each) / mpp, slide.depth(n)[1]) for n, each in enumerate(steps))
        down, across = (mpp / own for own in steps[level])
        extent = max(1, round(size[0] * down)), max(1, round(size[1] * across))
    level = slide.number(level)
    pixels, scale, depth = slide.pixels(level), slide.scale(level), slide.depth(level)
    return Cutter(slide.name, pixels, scale, extent, size, slide.is_discrete, depth)
