"""Steps that each need the array cut in a different way, with an exchange between each two.

Nothing of a step can start before most of the one before it has ended, so the whole array is held
in between. If it is too large for the device budget, it waits on the host.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from gpuarrays.graph.gather import Inputs, edges_of, join, pieces, window_of
from gpuarrays.graph.recover import source_for
from gpuarrays.model import Block, Chunks, Device, Region
from gpuarrays.runtime.arrays import device_of, finish, meta_for, to_device, to_host
from gpuarrays.runtime.memory import device_budget, reserve

_SHARE_HELD = 4
"""An array stays on the device if it takes no more than the budget divided by this."""


@dataclass(frozen=True)
class Step:
    function: Callable[[Block], Block]
    takes: Chunks
    gives: Chunks
    """As many blocks as it takes."""
    dtype: np.dtype[Any]
    bytes_per_value: int
    """The function's peak memory, over the size of its argument."""


@dataclass(frozen=True)
class _Parcel:
    """What one block sends to another."""

    values: Block
    device: Device
    """Where it came from, and is going."""

    def __sizeof__(self) -> int:
        return int(self.values.nbytes)


def run_steps(array: da.Array, steps: Sequence[Step], label: str) -> da.Array:
    """Run the steps on an array that is not empty."""
    if steps[0].takes != array.chunks and not source_for(array, steps[0].takes):
        own = tuple(tuple(filter(None, sizes)) for sizes in array.chunks)
        steps = [Step(_unchanged, own, own, array.dtype, array.itemsize), *steps]
    token = tokenize(array, steps)
    inputs = Inputs([array], steps[0].takes)
    tasks: dict[Any, Any] = {}
    parcels: dict[tuple[int, ...], list[Any]] = {}
    for n, step in enumerate(steps):
        name = f"{label}-{token}" if step is steps[-1] else f"{label}-step{n}-{token}"
        arrived, parcels = parcels, {}
        results = Region.grid(step.gives)
        for index, region in Region.grid(step.takes).items():
            work: Callable[[Block], Any] = step.function
            if step is not steps[-1]:
                receivers, sizes = _overlaps(results[index], steps[n + 1].takes)
                total = math.prod(map(sum, step.gives)) * step.dtype.itemsize
                work = partial(_send, work, sizes, total)
                for number, receiver in enumerate(receivers):
                    key = (f"{label}-parcel{n}-{token}", *index, number)
                    tasks[key] = (operator.getitem, (name, *index), number)
                    parcels.setdefault(receiver, []).append(key)
            if n == 0:
                tasks[(name, *index)] = inputs.task(work, window_of(region), step.bytes_per_value)
            else:
                _, sizes = _overlaps(region, steps[n - 1].gives)
                receive = partial(_receive, work, sizes, step.bytes_per_value)
                tasks[(name, *index)] = (receive, arrived[index])
    meta = meta_for(device_of(array._meta), array.ndim, steps[-1].dtype)
    return da.Array(inputs.graph(name, tasks), name, steps[-1].gives, meta=meta)


def _unchanged(block: Block) -> Block:
    return block


def _overlaps(region: Region, chunks: Chunks) -> tuple[list[tuple[int, ...]], Chunks]:
    """The blocks that a region touches, in C order, and the sizes that they cut it into."""
    axes = list(map(pieces, window_of(region), edges_of(chunks)))
    blocks = itertools.product(*([index for index, _ in axis] for axis in axes))
    return list(blocks), tuple(tuple(part.stop - part.start for _, part in axis) for axis in axes)


def _send(work: Callable[[Block], Block], sizes: Chunks, total: int, block: Block) -> list[_Parcel]:
    result = work(block)
    device = device_of(result)
    spills = device == "cuda" and total > device_budget() // _SHARE_HELD
    parts = (result[region.key] for region in Region.grid(sizes).values())
    return [_Parcel(to_host(part) if spills else part.copy(), device) for part in parts]


def _receive(
    work: Callable[[Block], Any], sizes: Chunks, bytes_per_value: int, parcels: list[_Parcel]
) -> Any:
    device, itemsize = parcels[0].device, parcels[0].values.itemsize
    by_index = dict(zip(np.ndindex(*map(len, sizes)), parcels, strict=True))
    with reserve(device, math.prod(map(sum, sizes)) * (itemsize + bytes_per_value)):
        parts = [list(enumerate(axis)) for axis in sizes]
        block = join(parts, lambda index: to_device(by_index[index].values, device))
        result = work(block)
        finish(block)
        return result
