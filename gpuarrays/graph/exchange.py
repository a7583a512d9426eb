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
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize

from gpuarrays.graph.build import new_array
from gpuarrays.graph.chunks import without_empty
from gpuarrays.graph.find_source import chain_for
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.windows import Grid, join, window_of
from gpuarrays.model import Block, Chunks, Device, Region
from gpuarrays.runtime.arrays import device_of, finish, to_device, to_host
from gpuarrays.runtime.memory import device_budget, require_room, reserve
from gpuarrays.workers.tasks import task

_MOST_PIECES = 64
"""For each block, on average. Each is a task, so beyond this an exchange goes in two rounds."""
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


class _Piece(NamedTuple):
    """What one block sends to another."""

    values: Block
    device: Device
    """Where it came from, and is going."""


def _waits_on_host(nbytes: float) -> bool:
    return nbytes > device_budget() // _SHARE_HELD


def run_steps(array: da.Array, steps: Sequence[Step], label: str) -> da.Array:
    """Run the steps on an array that is not empty."""
    if steps[0].takes != array.chunks and not chain_for(array, steps[0].takes):
        steps = [_passing_on(without_empty(array.chunks), array.dtype), *steps]
    steps = [steps[0], *(step for pair in itertools.pairwise(steps) for step in _rounds(*pair))]
    token = tokenize(array, steps)
    inputs = Inputs(f"{label}-{token}", [array], steps[0].takes)
    tasks: dict[Any, Any] = {}
    pieces: dict[tuple[int, ...], list[Any]] = {}
    for n, step in enumerate(steps):
        last = n == len(steps) - 1
        name = f"{label}-{token}" if last else f"{label}-step{n}-{token}"
        arrived, pieces = pieces, {}
        senders, receivers = Grid(steps[n - 1].gives), Grid(steps[0 if last else n + 1].takes)
        results = Region.grid(step.gives)
        total = math.prod(map(sum, step.gives)) * step.dtype.itemsize
        for index, region in Region.grid(step.takes).items():
            work: Callable[[Block], Any] = step.function
            if not last:
                sizes, targets = receivers.cut(window_of(results[index]))
                work = partial(_send, work, sizes, total)
                for number, (receiver, _) in enumerate(targets):
                    key = (f"{label}-piece{n}-{token}", *index, number)
                    tasks[key] = (operator.getitem, (name, *index), number)
                    pieces.setdefault(receiver, []).append(key)
            if n == 0:
                size = step.bytes_per_value * region.size
                tasks[(name, *index)] = inputs.task(work, [window_of(region)], size)
            else:
                sizes, _ = senders.cut(window_of(region))
                receive = partial(_receive, work, sizes, step.bytes_per_value)
                tasks[(name, *index)] = (receive, arrived[index])
    return new_array(name, inputs.graph(tasks), step.gives, step.dtype, device_of(array._meta))


def _rounds(before: Step, after: Step) -> list[Step]:
    """From n rows to n columns takes n^2 pieces, but by way of squares only 2 n^1.5."""
    pairs = list(zip(before.gives, after.takes, strict=True))
    blocks = max(math.prod(map(len, chunks)) for chunks in (before.gives, after.takes))
    if math.prod(len(a) + len(b) - 1 for a, b in pairs) <= _MOST_PIECES * blocks:
        return [after]
    between = []
    for coarse, fine in (sorted(pair, key=len) for pair in pairs):
        group = math.isqrt(len(fine) // len(coarse))
        between.append(tuple(sum(fine[n : n + group]) for n in range(0, len(fine), group)))
    return [_passing_on(tuple(between), before.dtype), after]


def _passing_on(chunks: Chunks, dtype: np.dtype[Any]) -> Step:
    return Step(_unchanged, chunks, chunks, dtype, dtype.itemsize)


def _unchanged(block: Block) -> Block:
    return block


def _send(work: Callable[[Block], Block], sizes: Chunks, total: int, block: Block) -> list[_Piece]:
    result = work(block)
    device = device_of(result)
    spills = device == "cuda" and _waits_on_host(total)
    parts = (result[region.key] for region in Region.grid(sizes).values())
    return [_Piece(to_host(part) if spills else part.copy(), device) for part in parts]


@task
def _receive(
    work: Callable[[Block], Any], sizes: Chunks, bytes_per_value: int, pieces: list[_Piece]
) -> Any:
    device, itemsize = pieces[0].device, pieces[0].values.itemsize
    count = math.prod(map(sum, sizes))
    require_room(device, count * itemsize)
    with reserve(device, count * (itemsize + bytes_per_value)):
        block = join(sizes, (to_device(piece.values, device) for piece in pieces))
        result = work(block)
        finish(block)
        return result
