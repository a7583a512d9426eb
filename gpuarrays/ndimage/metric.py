"""Squared distances as integers, so that sums and ties are exact whatever the blocks or device."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_spacing
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import module_of

_ROUNDING = Fraction(1, 10**15)
_LEAST_WEIGHT = 10**5
"""A weight that had to be rounded keeps at least this much precision."""


@dataclass(frozen=True)
class Metric:
    """A distance is ``unit * sqrt(square)``, where a square is the sum of ``weight * gap**2``."""

    weights: dict[int, int]
    """By axis, in rising order."""
    unit: float
    cap: float
    limit: int
    """The least square that is beyond `cap`, or beyond any two pixels. It stands for all such."""

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        axes: tuple[int, ...],
        name: str,
        spacing: Any,
        cap: float,
        bits: int = 59,
    ) -> Self:
        """`name` is that of the argument `spacing`. The limit will fit in `bits`."""
        steps = [*map(Fraction, as_spacing(name, spacing, len(axes), len(shape)))]
        if not steps:
            raise ArgumentError("expected at least one axis to measure along")
        unit = min(steps)
        ratios = [_simplest(step / unit) ** 2 for step in steps]
        most = sum(ratio * shape[axis] ** 2 for axis, ratio in zip(axes, ratios, strict=True))
        if cap < math.inf:
            most = min(most, (Fraction(cap) / unit * (1 + _ROUNDING)) ** 2)
        # As many weights as there is room for are exact, and the others take all the digits left.
        scale, room = 1, math.floor(2**bits / (most + 64 * max(ratios)))
        for denominator in sorted(ratio.denominator for ratio in ratios):
            scale = both if (both := math.lcm(scale, denominator)) <= room else scale
        if not room or any(scale % ratio.denominator for ratio in ratios):
            scale *= room // scale
            if scale < _LEAST_WEIGHT:
                raise ArgumentError(
                    f"with {name}={spacing!r}, distances across {shape} have too many digits; "
                    f"round {name}, or set a bound on the distance"
                )
        limit = math.floor(most * scale) + 1
        weights = [min(math.floor(ratio * scale), limit) for ratio in ratios]
        pairs = sorted(zip(axes, weights, strict=True))
        return cls(dict(pairs), float(unit) / math.sqrt(scale), cap, limit)

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the squares. It holds the largest sum that ``nearest.cu`` makes."""
        sums = 12 * self.limit + 512 * max(self.weights.values())
        return np.dtype("u4" if sums < 2**32 else "u8")

    def reach(self, axis: int, square: int | None = None) -> int:
        """The greatest gap along an axis that stays below a square, by default the limit."""
        return math.isqrt(((square or self.limit) - 1) // self.weights[axis])

    def depth(self, ndim: int) -> tuple[int, ...]:
        return tuple(self.reach(axis) if axis in self.weights else 0 for axis in range(ndim))

    def distances(self, squares: Block, dtype: np.dtype[Any]) -> Block:
        """As ``nearest.cu`` computes them."""
        xp = module_of(squares)
        found = xp.sqrt(squares, dtype=float)
        found *= self.unit
        xp.copyto(found, self.cap, where=(squares >= self.limit) | (found > self.cap))
        return found.astype(dtype, copy=False)


def _simplest(ratio: Fraction) -> Fraction:
    """0.3 over 0.1 is meant to be 3."""
    simple = ratio.limit_denominator(10**6)
    return simple if abs(simple - ratio) <= ratio * _ROUNDING else ratio
