"""The graph that writes every level of a pyramid in one pass over its input.

One task reads or computes a shard of level 0, writes it, and returns it halved. Those halves are
joined into the shards of the next level, and so on. A shard that an earlier run finished is not
written again, and is read back only if a coarser one is missing.
"""

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from gpuarrays import reader
from gpuarrays.errors import ArgumentError, CorruptTileError, ResumeError
from gpuarrays.graph.build import new_array
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.windows import Grid, join, window_of
from gpuarrays.model import Block, Chunks, Device, Region
from gpuarrays.runtime.arrays import device_of, finish, to_device
from gpuarrays.runtime.kernel import Kernel
from gpuarrays.runtime.memory import reserve
from gpuarrays.workers.tasks import task
from gpuarrays.writing.container import StoredLevel, StoredPyramid
from gpuarrays.writing.halve import shrink
from gpuarrays.writing.pyramid import Index
from gpuarrays.writing.staging import Attempt

Key = tuple[Any, ...]
Shrink = Callable[[Block], Block]
"""From a shard to its part of the next level."""


class Tasks:
    def __init__(
        self,
        stored: StoredPyramid[StoredLevel],
        attempt: Attempt,
        finished: Mapping[str, Any],
        *,
        shared: bool,
    ) -> None:
        """If the input is `shared` with other pyramids, all take its blocks."""
        pyramid = self._pyramid = stored.plan
        self._levels = stored.levels
        self._attempt, self._finished = attempt, finished
        self._token, self._device = uuid.uuid4().hex, pyramid.image.device
        chunks = _as_input(pyramid.order, pyramid.levels[0].shards)
        array = _lazy(pyramid.image.array, chunks)
        self._inputs = Inputs(f"pyramid-{self._token}", [array], chunks, from_blocks=shared)
        coarser = pyramid.levels[1:]
        self._shrinks = [partial(shrink, pyramid.method, level.step) for level in coarser]
        self._halves = [Grid(fine.shrunk(coarse.step)) for fine, coarse in pairwise(pyramid.levels)]
        self._tasks: dict[Key, Any] = {}
        self.names = {
            self._written(number, index): name
            for number, level in enumerate(self._levels)
            for name, index in level.shard_names().items()
            if name not in finished
        }
        """Of each shard to write, by a key whose result is None."""

    @property
    def graph(self) -> HighLevelGraph:
        return self._inputs.graph(self._tasks)

    def _shard(self, number: int, index: Index) -> "_Shard":
        return _Shard(self._attempt, self._levels[number], index)

    def _key(self, step: str, number: int, index: Index) -> Key:
        return (f"{step}-level{number}-{self._token}", *index)

    def _written(self, number: int, index: Index) -> Key:
        key = self._key("write", number, index)
        if number == 0:
            self._tasks[key] = (_drop, self._half(0, index))
        else:  # Apart from the halving, so that the coarsest levels do not wait for each other.
            self._tasks[key] = (self._shard(number, index).write, self._block(number, index))
        return key

    def _half(self, number: int, index: Index) -> Key:
        if (key := self._key("halve", number, index)) in self._tasks:
            return key
        pyramid, shard = self._pyramid, self._shard(number, index)
        name = shard.level.shard_name(index)
        finished = name in self._finished
        if finished and shard.level.reads_back:
            self._tasks[key] = (partial(shard.halve_stored, self._device, self._shrinks[number]),)
        elif number > 0:
            self._tasks[key] = (partial(_halve, self._shrinks[number]), self._block(number, index))
        else:
            region = Region(_as_input(pyramid.order, shard.region.spans))
            halve = self._shrinks[0] if self._shrinks else None
            work = partial(_first_level, pyramid.order, shard, not finished, halve)
            size = shard.level.working_bytes(index)
            self._tasks[key] = self._inputs.task(work, [window_of(region)], size)
        return key

    def _block(self, number: int, index: Index) -> Key:
        if (key := self._key("join", number, index)) not in self._tasks:
            region = self._pyramid.levels[number].region(index)
            sizes, pieces = self._halves[number - 1].cut(window_of(region))
            halves = [self._half(number - 1, finer) for finer, _ in pieces]
            self._tasks[key] = (partial(_join, sizes, [part for _, part in pieces]), *halves)
        return key


@dataclass(frozen=True)
class _Shard:
    attempt: Attempt
    level: StoredLevel
    index: Index

    @property
    def region(self) -> Region:
        return self.level.plan.region(self.index)

    def checked(self, block: Block) -> Block:
        """dask takes a function's word for the dtype and the shape of its blocks."""
        dtype, shape = self.level.plan.dtype, self.region.shape
        if block.shape != shape or not np.can_cast(block.dtype, dtype):
            raise ArgumentError(
                f"the array gave {block.shape} of {block.dtype}, but declares {shape} of {dtype}"
            )
        return block.astype(dtype, copy=False)

    @task
    def write(self, block: Block) -> None:
        with reserve(device_of(block), self.level.working_bytes(self.index)):
            files, notes = self.level.files(self.index, block)
            self.attempt.put(self.level.shard_name(self.index), files, notes)

    @task
    def halve_stored(self, device: Device, halve: Shrink) -> Block:
        file, level, region = self.level.staged(self.attempt.image, self.index)
        with reserve(device, reader.working_bytes(level, region)):
            try:
                block = reader.read(file, level, region, device, reader.Options())
                return _halve(halve, self.level.as_planned(block, self.index))
            except CorruptTileError as error:
                advice = f"delete {self.attempt.store.parent} to start again"
                raise ResumeError(f"a finished shard has since been damaged; {advice}") from error


def _first_level(
    order: Sequence[int | None], shard: _Shard, writes: bool, halve: Shrink | None, block: Block
) -> Block | None:
    block = block.transpose([axis for axis in order if axis is not None])
    block = block[tuple(None if axis is None else slice(None) for axis in order)]
    if not (Kernel.takes(block) and block.dtype.isnative):
        block = np.ascontiguousarray(block, block.dtype.newbyteorder("="))
    block = shard.checked(block)
    half = halve(block) if halve else None
    if writes:
        shard.write(block)
    return half


@task
def _halve(halve: Shrink, block: Block) -> Block:
    return finish(halve(block))


@task
def _join(sizes: Chunks, parts: Sequence[Region], *halves: Block) -> Block:
    # Those that were read back are on the device that the input claimed to be on.
    device: Device = "cuda" if "cuda" in map(device_of, halves) else "cpu"
    with reserve(device, math.prod(map(sum, sizes)) * halves[0].itemsize):
        pieces = (
            to_device(half[part.key], device) for half, part in zip(halves, parts, strict=True)
        )
        return finish(join(sizes, pieces))


def _drop(half: Block) -> None:
    """Tells that a shard is written, without keeping its half alive."""


def _as_input(order: Sequence[int | None], stored: Sequence[Any]) -> tuple[Any, ...]:
    """From a value for each stored axis to one for each of the input's."""
    return tuple(stored[order.index(axis)] for axis in sorted(a for a in order if a is not None))


def _lazy(array: Any, chunks: Chunks) -> da.Array:
    """`from_array` would copy all of an eager array, and a memory map may not fit."""
    if isinstance(array, da.Array):
        return array
    name = f"array-{uuid.uuid4().hex}"
    plain = np.asarray(array) if isinstance(array, np.memmap) else array
    views = {(name, *index): plain[region.key] for index, region in Region.grid(chunks).items()}
    return new_array(name, views, chunks, array.dtype, "cpu")
