"""A level as this process reads it, whether a file holds it or it has to be computed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import dask.array as da
import numpy as np

from gpuarrays import reader
from gpuarrays.graph import LevelSource, choose_chunks
from gpuarrays.model import Block, DelegatedLevel, Device, Level, Region
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import finish
from gpuarrays.runtime.memory import reserve
from gpuarrays.workers.target import block_size

_BLOCKS_AT_ONCE = 2


def batch_bytes(device: Device) -> int:
    """How much of a level's patches to work on at a time."""
    return _BLOCKS_AT_ONCE * block_size(device)


@dataclass(frozen=True)
class Pixels(ABC):
    """Its pairs are (y, x)."""

    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: Device
    """Where the results are."""
    background: float

    @abstractmethod
    def read(self, region: Region) -> Block:
        """A region that lies in the level, in memory of its own."""

    @abstractmethod
    def read_patches(self, corners: Column, out: Block) -> Block:
        """Fill `out`, and return it complete. What lies outside the level is background."""

    def prepare(self) -> None:  # noqa: B027
        """Do now what all reads share, so that a loader's threads and processes need not."""

    @abstractmethod
    def in_blocks(self) -> tuple[Any, bool]:
        """The level as an array, and whether this process can compute it alone."""

    @property
    def plane(self) -> tuple[int, int]:
        """The positions of the axes y and x."""
        return self.axes.index("y"), self.axes.index("x")

    def rectangle(self, corner: Sequence[int], size: Sequence[int]) -> Region:
        """With the other axes whole. It may stick out of the level."""
        region = Region.whole(self.shape)
        for axis, start, length in zip(self.plane, corner, size, strict=True):
            region = region.replace(axis, range(start, start + length))
        return region


@dataclass(frozen=True)
class FromFile(Pixels):
    source: LevelSource

    @classmethod
    def of(cls, source: LevelSource) -> Self:
        level = source.level
        return cls(level.axes, level.shape, level.dtype, source.device, level.background, source)

    @cached_property
    def _kept(self) -> Level | None:
        """A loader may have more slides than a process caches, so it keeps their tile indexes.

        It keeps no other library's reader, which has a large cache and may not survive a fork.
        """
        return None if isinstance((level := self.source.level).as_stored, DelegatedLevel) else level

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept"}

    def read(self, region: Region) -> Block:
        return self.source[region.key]

    def read_patches(self, corners: Column, out: Block) -> Block:
        source, level = self.source, self._kept or self.source.level
        each = reader.working_bytes(level, Region.whole(out.shape[1:]))
        with reserve(self.device, min(len(out) * each, 3 * batch_bytes(self.device))):
            reader.read_patches(source.file, level, corners, out, self.device, source.options)
            return finish(out)

    def in_blocks(self) -> tuple[da.Array, bool]:
        source = replace(self.source, options=replace(self.source.options, all_cores=False))
        return source.to_dask(choose_chunks(source.level, self.device, "auto")), True
