"""Spreads a plan over an array: one task a block on a source, and else from the array's blocks."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import dask.array as da
from dask.array.core import normalize_chunks
from dask.base import tokenize

from gpuarrays.graph import Derived, LevelSource
from gpuarrays.graph.find_source import MOST_BRANCHES, planned_device, source_of
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.windows import window_of
from gpuarrays.interop.onnx.plans import Plan
from gpuarrays.model import Block, Chunks, Region
from gpuarrays.runtime.arrays import device_of, finish, meta_for
from gpuarrays.workers.target import block_size


def spread(plan: Plan, array: Any) -> Any:
    """Lazy in, lazy out; eager in, eager out."""
    shape, dtype = plan.arranged(plan.lengths), plan.chain.dtype
    if not isinstance(array, da.Array):
        whole = Region.whole(shape)
        return finish(plan.apply(whole, array[plan.under(whole).key]))
    chunks = _chunks(plan, array)
    if source := source_of(array):
        return _Inferred(shape, dtype, source.device, source, plan).to_dask(chunks)
    name = f"onnx-{tokenize(array, plan, chunks)}"
    inputs, tasks = Inputs(name, [array]), {}
    for index, region in Region.grid(chunks).items():
        under, size = plan.under(region), plan.working_bytes(region, array.itemsize)
        function = partial(plan.apply, region)
        tasks[(name, *index)] = inputs.task(function, window_of(under), size // max(1, under.size))
    meta = meta_for(device_of(array._meta), len(shape), dtype)
    return da.Array(inputs.graph(tasks), name, chunks, meta=meta)


def _chunks(plan: Plan, array: da.Array) -> Chunks:
    """Whole windows over about a block of the image, or fewer if their results would be larger."""
    pairs = zip(plan.axes, plan.grid.lines, strict=False)
    counts = [min(n.count, -(-max(array.chunks[axis]) // n.stride)) for axis, n in pairs]
    down, across = (tile.stride for tile in plan.tiles)
    each = down * across * math.prod(plan.lengths[2:]) * plan.chain.dtype.itemsize
    most = max(1, block_size(planned_device(array)) // max(1, each))
    while math.prod(counts) > most:
        counts[counts.index(max(counts))] -= max(counts) // 2
    steps = (counts[0] * down, counts[1] * across, *plan.lengths[2:])
    return tuple(normalize_chunks(plan.arranged(steps), plan.arranged(plan.lengths)))


@dataclass(frozen=True)
class _Inferred(Derived):
    plan: Plan

    @property
    def origins(self) -> tuple[LevelSource, ...]:
        """Each branch of an expression would run the model for itself, so it counts as them all."""
        return tuple(islice(cycle(self.source.origins), MOST_BRANCHES))

    @property
    def grain(self) -> tuple[int, ...]:
        plan, grain = self.plan, self.source.grain
        each = zip(plan.axes, plan.grid.lines, plan.tiles, strict=False)
        plane = (-(-grain[axis] // line.stride) * tile.stride for axis, line, tile in each)
        return plan.arranged((*plane, *plan.lengths[2:]))

    def read(self, region: Region) -> Block:
        return self.plan.apply(region, self.source.read(self.plan.under(region)))

    def working_bytes(self, region: Region) -> int:
        reading = self.source.working_bytes(self.plan.under(region))
        return max(reading, self.plan.working_bytes(region, self.source.dtype.itemsize))
