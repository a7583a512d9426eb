"""Cuts patches of one size and scale from a slide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from dask.utils import format_bytes

from gpuarrays import reader
from gpuarrays.errors import ArgumentError, DeviceMemoryError
from gpuarrays.graph import LevelSource
from gpuarrays.model import Block, DelegatedLevel, Level, Region
from gpuarrays.model.tiles import Column
from gpuarrays.ndimage.resample import pick_nearest, resize
from gpuarrays.runtime.arrays import finish, module_for, module_of
from gpuarrays.runtime.memory import is_out_of_memory, reserve
from gpuarrays.workers.target import block_size
from gpuarrays.workers.tasks import task

_COARSER = 1.05
"""A level this much coarser than the target still serves: scanners' 20x is 0.46 to 0.53 µm."""
_BLOCKS_AT_ONCE = 2
_MOST_RESIZED = 4 << 30


def level_for(mpp: float, finest: Sequence[float], downsamples: Sequence[float]) -> int:
    """The coarsest level that is fine enough, or else the finest."""
    fine = [n for n, ratio in enumerate(downsamples) if max(finest) * ratio <= mpp * _COARSER]
    return max(fine, default=0)


@dataclass(frozen=True)
class Cutter:
    """Its pairs are (y, x). Only locations, as users give them, are (x, y)."""

    source: LevelSource
    downsample: float
    extent: tuple[int, int]
    """Of what a patch covers, in the level's pixels."""
    size: tuple[int, int]
    discrete: bool
    """Whether to take the nearest value, and make no new one."""

    def __post_init__(self) -> None:
        covered = self.source.dtype.itemsize * math.prod(self._shape_of(self.extent))
        if self.extent != self.size and covered > _MOST_RESIZED:
            raise ArgumentError(
                f"at this mpp a patch is made from {format_bytes(covered)} of "
                f"{self.source.file.path}; choose a smaller size, or use thumbnail"
            )

    @cached_property
    def axes(self) -> str:
        return self.source.level.axes

    @property
    def plane(self) -> tuple[int, int]:
        """The positions of the axes y and x."""
        return self.axes.index("y"), self.axes.index("x")

    @cached_property
    def _kept(self) -> Level | None:
        """A loader may have more slides than a process caches, so it keeps their tile indexes.

        It keeps no other library's reader, which has a large cache and may not survive a fork.
        """
        return None if isinstance(level := self.source.level, DelegatedLevel) else level

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept"}

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a patch."""
        return self._shape_of(self.size)

    def allocate(self, count: int) -> Block:
        shape, dtype = (count, *self.shape), self.source.dtype
        try:
            return module_for(self.source.device).empty(shape, dtype)
        except MemoryError as error:
            if not is_out_of_memory(error):
                raise
        size = format_bytes(math.prod(shape) * dtype.itemsize)
        raise DeviceMemoryError(
            f"{count:,} patches, {size}, do not fit the GPU; read fewer at once"
        )

    @task
    def cut(self, locations: Column, out: Block) -> Block:
        """Fill `out`, and return it complete."""
        corners = np.floor(locations[:, ::-1] / self.downsample + 0.5).astype(np.int64)
        if self.extent == self.size:
            return self._read(corners, out)
        shape, plane = self._shape_of(self.extent), [axis + 1 for axis in self.plane]
        scale = pick_nearest if self.discrete else resize
        step = max(1, self._batch_bytes // (math.prod(shape) * out.itemsize))
        for start in range(0, len(out), step):
            part = out[start : start + step]
            unscaled = module_of(out).empty((len(part), *shape), out.dtype)
            scale(self._read(corners[start : start + step], unscaled), part, *plane)
        return finish(out)

    @property
    def _batch_bytes(self) -> int:
        return _BLOCKS_AT_ONCE * block_size(self.source.device)

    def _read(self, corners: Column, out: Block) -> Block:
        source, level = self.source, self._kept or self.source.level
        each = reader.working_bytes(level, Region.whole(out.shape[1:]))
        with reserve(source.device, min(len(out) * each, 3 * self._batch_bytes)):
            reader.read_patches(source.file, level, corners, out, source.device, source.options)
            return finish(out)

    def _shape_of(self, size: tuple[int, int]) -> tuple[int, ...]:
        shape, (y, x) = list(self.source.shape), self.plane
        shape[y], shape[x] = size
        return tuple(shape)
