"""Plans an iterated filter: its blocks, and how many iterations pass between exchanges of halos.

Each iteration widens a block's halo. Long rounds therefore repeat more of the neighbours' work,
and short ones spend more on exchanges.
"""

import math
from dataclasses import dataclass, replace

from gpuarrays.model import even_step, grid_shape

_STREAMING_GAIN = 2
"""A single round holds no intermediate result, which is worth this many times the work."""


@dataclass(frozen=True)
class Rounds:
    shape: tuple[int, ...]
    reach: tuple[int, ...]
    """For each axis, how far one iteration looks."""
    iterations: tuple[int, ...]
    """Those of each round, with the longest first."""
    block: tuple[int, ...]

    @property
    def halo(self) -> list[int]:
        return [self.iterations[0] * reach for reach in self.reach]

    @property
    def window_size(self) -> int:
        """The values of the largest block with its halo, and with a transform's padding."""
        axes = zip(self.shape, self.block, self.halo, self.reach, strict=True)
        return math.prod(
            min(n, edge + halo * (2 if 2 * edge < n else 1)) + reach // 2
            for n, edge, halo, reach in axes
        )

    @property
    def values_per_pass(self) -> int:
        """Those of all the blocks, each with its halo."""
        axes = zip(self.shape, grid_shape(self.shape, self.block), self.halo, strict=True)
        return math.prod(n + 2 * halo * (count - 1) for n, count, halo in axes)


def plan_rounds(
    shape: tuple[int, ...], reach: tuple[int, ...], iterations: int, room: int, exchange: float
) -> Rounds:
    """The least work with windows of up to `room` values, or else the smallest windows.

    An exchange costs as much as `exchange` iterations.
    """

    def with_rounds(count: int) -> Rounds:
        each, longer = divmod(iterations, count)
        lengths = (each + 1,) * longer + (each,) * (count - longer)
        return _fitted(Rounds(shape, reach, lengths, shape), room)

    def cost(plan: Rounds) -> tuple[int, float]:
        count = len(plan.iterations)
        work = plan.values_per_pass * (iterations + exchange * count)
        return max(plan.window_size, room), work / (_STREAMING_GAIN if count == 1 else 1)

    counts = {1, *(-(-iterations // length) for length in range(1, iterations + 1))}
    return min(map(with_rounds, sorted(counts)), key=cost)


def _fitted(plan: Rounds, room: int) -> Rounds:
    """Cuts the blocks further, each time along the axis where that adds the least work."""

    def price(finer: Rounds) -> float:
        growth = math.log(finer.values_per_pass / plan.values_per_pass)
        return growth / math.log(plan.window_size / finer.window_size)

    while plan.window_size > room:
        cuts = [_finer(plan, axis) for axis in range(len(plan.shape))]
        if not any(cuts):
            break
        plan = min(filter(None, cuts), key=price)
    return plan


def _finer(plan: Rounds, axis: int) -> Rounds | None:
    """A halo is never wider than a block, which bounds the neighbours that a task needs."""
    edge = plan.block[axis]
    while (edge := even_step(plan.shape[axis], edge * 9 // 10)) >= plan.halo[axis]:
        finer = replace(plan, block=(*plan.block[:axis], edge, *plan.block[axis + 1 :]))
        if finer.window_size < plan.window_size:
            return finer
        if edge == 1:
            break
    return None
