"""Measures the darkened areas of an overview: their colour, texture, shape and surroundings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import ndimage

from gpuarrays.color.planes import Colours, Plane, blur, widen

BORDER = 5
"""How many pixels from an area its surroundings lie, beyond the blur of its edge."""
SPECK = 50
"""Pixels."""
FAINT = 0.15
"""Ink is darker than this."""

_OPEN = 0.03
"""Glass that is narrower, as a share of the image's length, is a gap in the tissue."""


@dataclass(frozen=True)
class View:
    sharp: Colours
    """The share of the light that each pixel lets through."""
    dark: Plane
    """What is darker than the glass."""
    bare: Plane
    """What is surely glass."""

    @property
    def length(self) -> int:
        return int(max(self.dark.shape))

    @cached_property
    def passed(self) -> Colours:
        return blur(self.sharp, 1)

    @cached_property
    def density(self) -> Colours:
        return -np.log(self.passed.clip(0.02))

    @cached_property
    def darkness(self) -> Plane:
        return (1 - self.passed.mean(axis=0)).clip(0.01)

    @cached_property
    def chroma(self) -> Plane:
        return np.ptp(self.passed, axis=0)

    @cached_property
    def roughness(self) -> Plane:
        """The least slope in any direction, over the darkness. An edge has none."""
        grey = luma(self.sharp)
        down, across = blur(grey, 0.7, (1, 0)), blur(grey, 0.7, (0, 1))
        yy, xx, xy = blur(np.stack([down * down, across * across, down * across]), 1.5)
        squared = (yy + xx) / 2 - np.sqrt((yy - xx) ** 2 / 4 + xy * xy)
        noise = 2 * np.median(squared[self.bare][::7]) if self.bare.any() else 0
        return np.sqrt((squared - noise).clip(0)) / self.darkness

    @cached_property
    def by_open_glass(self) -> Plane:
        reach = max(BORDER, round(_OPEN * self.length / 2))
        clear = ndimage.uniform_filter(self.dark.astype("f4"), 2 * reach + 1) < 0.05
        return widen(clear, reach + 2 * BORDER)


class Areas:
    """The connected parts of a mask. A property has a value for each label, 0 included."""

    def __init__(self, mask: Plane, view: View) -> None:
        self.view, self._mask = view, mask
        self._labels, self._count = ndimage.label(mask, np.ones((3, 3)))
        self._numbers = self._labels[mask]
        self.size = np.bincount(self._numbers, minlength=self._count + 1)

    def where(self, chosen: Plane) -> Plane:
        found = np.zeros_like(self._mask)
        found[self._mask] = chosen[self._numbers]
        return found

    def choose(self, rule: Callable[["Areas"], Plane], roughest: float) -> Plane:
        """Those that meet a rule. Specks and rough areas, often all, are dropped unmeasured."""
        self._mask = self.where((self.size > SPECK) & self.smoother_than(roughest))
        self._labels *= self._mask
        self._numbers = self._labels[self._mask]
        return self.where(rule(self)) if self._numbers.size else self._mask

    def mean(self, values: Plane) -> Plane:
        return self._mean(self._numbers, values[self._mask])

    def around(self, values: Plane) -> Plane:
        """The mean over its surroundings."""
        border, numbers = self._border
        return self._mean(numbers, values[border])

    def smoother_than(self, limit: float, share: float = 0.25) -> Plane:
        """In a part of it, since the ends and bends of a stroke look like texture."""
        return self.mean(self.view.roughness < limit) > share

    def is_even(self, tolerance: float) -> Plane:
        """Whether most of its middle is of one darkness."""
        middle, numbers, _ = self._middle
        darkness = 1 - luma([channel[middle] for channel in self.view.passed])
        usual = ndimage.median(darkness, numbers, np.arange(self._count + 1))[numbers]
        return self._mean(numbers, abs(darkness - usual) < tolerance * usual) > 0.5

    @cached_property
    def density(self) -> Colours:
        """Along its middle, where the blur of its edges does not thin it."""
        middle, numbers, _ = self._middle
        return np.stack([self._mean(numbers, channel[middle]) for channel in self.view.density])

    @property
    def width(self) -> Plane:
        """At its widest."""
        return 2 * self._middle[2]

    @property
    def length(self) -> Plane:
        return self.size / self.width

    @cached_property
    def on_glass(self) -> Plane:
        """The share of its surroundings that is open glass."""
        return self.around(self.view.by_open_glass & (self.view.darkness < FAINT))

    @cached_property
    def ends_abruptly(self) -> Plane:
        border, numbers = self._border
        own = self.density[:, numbers]
        alike = norm(self.view.density[:, border] - own) < 0.45 * norm(own)
        return self._mean(numbers, alike) < 0.25

    @cached_property
    def _middle(self) -> tuple[tuple[Plane, ...], Plane, Plane]:
        """Pixels along the middles of the areas, whose each is, and how deep each area is."""
        depth = ndimage.distance_transform_cdt(np.pad(self._mask, 1), "taxicab")[1:-1, 1:-1]
        y, x = np.nonzero(self._mask & (depth == widen(depth, 1)))
        numbers, deepest = self._labels[y, x], np.ones(self._count + 1, depth.dtype)
        np.maximum.at(deepest, numbers, depth[y, x])
        inner = 3 * depth[y, x] > deepest[numbers]
        return (y[inner], x[inner]), numbers[inner], deepest

    @cached_property
    def _border(self) -> tuple[Plane, Plane]:
        """Pixels round the areas, and whose each is."""
        nearest = widen(self._labels, BORDER)
        border = (nearest > 0) & ~widen(self._mask, BORDER - 2)
        return border, nearest[border]

    def _mean(self, numbers: Plane, values: Plane) -> Plane:
        counts = np.bincount(numbers, minlength=self._count + 1)
        return np.bincount(numbers, values, self._count + 1) / counts.clip(1)


def luma(colours: Colours) -> Plane:
    """JPEG keeps it far better than any other mixture of the channels."""
    red, green, blue = colours
    return 0.299 * red + 0.587 * green + 0.114 * blue


def norm(vectors: Any) -> Any:
    return np.sqrt((vectors * vectors).sum(axis=0))
