"""Which axes each level of an image halves, and how many levels there are."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from gpuarrays.model import Calibration, Layout, grid_shape
from gpuarrays.slide.grids import level_factors

Zyx = tuple[int, ...]
"""A number for each of z, y and x."""

_THIN, _FLAT = 16, 100
"""A volume has more planes than the first, and at most the second's pixels across for each."""
_COARSEST_PLANE, _COARSEST_VOLUME = 512, 256
"""The longest edge that a viewer can show at once."""
_PLANE = (1, 2, 2)


class Scale(NamedTuple):
    lengths: Zyx
    step: Zyx = (1, 1, 1)
    """How many samples of the level before make one. Each is a power of two."""


@dataclass(frozen=True)
class Scales:
    """The levels of an image, which its labels follow."""

    levels: tuple[Scale, ...]
    is_volume: bool

    @classmethod
    def planned(
        cls,
        lengths: Zyx,
        calibrations: Mapping[str, Calibration],
        count: int | None,
        *,
        is_volume: bool,
    ) -> Self:
        """Without a `count`, they end once a viewer can show the coarsest at once."""
        levels = _halvings(lengths, calibrations if is_volume else None, endless=bool(count))
        return cls(tuple(itertools.islice(levels, count)), is_volume)

    @classmethod
    def stored(cls, image: Layout) -> Self:
        """Those of a file. If halving cannot give them, there are as many that halve y and x."""
        base, count = image.levels[0], len(image.levels)
        levels, before = [Scale(as_zyx(base.axes, base.shape))], (1, 1, 1)
        for level, declared in [*itertools.zip_longest(image.levels, image.factors)][1:]:
            factors = level_factors(base.axes, base.shape, level.shape, declared)
            now = tuple(2 ** round(math.log2(factor)) for factor in as_zyx(base.axes, factors))
            step = tuple(max(1, a // b) for a, b in zip(now, before, strict=True))
            lengths = as_zyx(base.axes, level.shape)
            rounded_up = zip(grid_shape(levels[-1].lengths, step), lengths, strict=True)
            if not all(0 <= a - b <= 1 for a, b in rounded_up):
                return cls.planned(levels[0].lengths, {}, count, is_volume=False)
            levels.append(Scale(lengths, step))
            before = now
        has_depth = before[0] > 1 or as_zyx(base.axes, base.native_chunks)[0] > 1
        return cls(tuple(levels), has_depth and is_deep(levels[0].lengths))

    @property
    def only_halve_planes(self) -> bool:
        return self == self.planned(self.levels[0].lengths, {}, len(self.levels), is_volume=False)

    def over(self, lengths: Zyx) -> Iterator[Scale]:
        """The levels of an array that has other lengths along some axes, such as 1 along z."""
        same = [a == b for a, b in zip(lengths, self.levels[0].lengths, strict=True)]
        for level in self.levels:
            options = zip(same, level.lengths, grid_shape(lengths, level.step), strict=True)
            lengths = tuple(theirs if is_same else own for is_same, theirs, own in options)
            yield Scale(lengths, level.step)


def as_zyx(axes: str, values: Sequence[Any]) -> tuple[Any, ...]:
    """An axis that is absent has 1."""
    return tuple(values[axes.index(axis)] if axis in axes else 1 for axis in "zyx")


def is_deep(lengths: Zyx) -> bool:
    """Unlike a few confocal planes, or the focal planes of a slide."""
    return lengths[0] > _THIN and lengths[0] * _FLAT >= max(lengths)


def _halvings(
    lengths: Zyx, volume: Mapping[str, Calibration] | None, *, endless: bool
) -> Iterator[Scale]:
    """`volume` has its calibrations. Anything else is halved along y and x."""
    z, y, x = ((volume or {}).get(axis, Calibration()) for axis in "zyx")
    by_size = volume is not None and z.unit == y.unit == x.unit
    sizes, step = [z.step, y.step, x.step], Scale(lengths).step
    coarsest = _COARSEST_PLANE if volume is None else _COARSEST_VOLUME
    while True:
        yield Scale(lengths, step)
        if not endless and max(lengths if by_size else lengths[1:]) <= coarsest:
            return
        step = _finest(lengths, sizes) if by_size and max(lengths) > 1 else _PLANE
        lengths = grid_shape(lengths, step)
        sizes = [size * by for size, by in zip(sizes, step, strict=True)]


def _finest(lengths: Zyx, sizes: list[float]) -> Zyx:
    """Halve the finest axis, and each that would otherwise be left further from it."""
    sizes = [size if n > 1 else math.inf for n, size in zip(lengths, sizes, strict=True)]
    return tuple(2 if size <= min(sizes) * math.sqrt(2) else 1 for size in sizes)
