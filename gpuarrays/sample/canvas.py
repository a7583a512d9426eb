"""A section to paint on, in amounts of two stains. Lengths are in pixels, and points are (y, x)."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuarrays.sample.noise import Field, noise, ramp, tiled

Window = tuple[slice, slice]

_GLASS = (244, 243, 245)
_HAEMATOXYLIN = (0.88, 1.05, 0.48)
_EOSIN = (0.07, 0.85, 0.45)
"""Optical densities in red, green and blue."""

_UNIT = 100
"""The byte that stands for an amount of 1."""
_STRIP = 32
_DIRECTIONS = 24
_GAP = 7
"""The least room between nuclei, which is enough to keep them apart after some smoothing."""


class Stain(NamedTuple):
    haematoxylin: Any
    eosin: Any


class Canvas:
    def __init__(self, shape: tuple[int, int], rng: np.random.Generator) -> None:
        self.shape, self.rng = shape, rng
        self.nuclei: list[tuple[Window, _Oval]] = []
        """They are painted last, so that nothing hides one."""
        self.taken = np.zeros(shape, bool)
        """Where no nucleus may go."""
        self._stains = np.zeros((2, *shape), np.uint8)

    def strips(self) -> Iterator[Window]:
        """Windows that cover the canvas, and are small enough for the processor's cache."""
        for top in range(0, self.shape[0], _STRIP):
            yield slice(top, top + _STRIP), slice(0, self.shape[1])

    def paint(self, window: Window, cover: Field, stain: Stain) -> None:
        """Replace the share `cover` of what is there."""
        for plane, amount in zip(self._stains, stain, strict=True):
            old = plane[window].astype(np.float32)
            plane[window] = old + cover * (amount * _UNIT - old) + 0.5

    def paint_oval(
        self, y: int, x: int, axes: tuple[float, float], angle: float, stain: Stain
    ) -> None:
        oval = _oval(axes, angle)
        self.paint(around(y, x, oval.reach), oval.cover, stain)

    def add_nucleus(self, y: int, x: int, axes: tuple[float, float], angle: float) -> None:
        """Add one, if there is room."""
        if self.taken[y, x]:
            return
        oval = _oval(axes, angle)
        window = around(y, x, oval.reach)
        if (self.taken[window] & oval.body).any():
            return
        self.taken[window] |= oval.surroundings
        self.nuclei.append((window, oval))

    def photograph(self) -> NDArray[np.uint8]:
        """RGB pixels, by the law of Beer and Lambert, with some speckle in each stain."""
        for window, oval in self.nuclei:
            self.paint(window, oval.cover, Stain(self.rng.uniform(1.3, 1.5) * oval.shading, 0.35))
        speckle = noise(self.rng, (500, 500), 0.9), noise(self.rng, (540, 540), 0.9)
        gains = [(1 + np.float32(0.13) * field) / _UNIT for field in speckle]
        pixels = np.empty((*self.shape, 3), np.uint8)
        for window in self.strips():
            h, e = (p[window] * tiled(g, *window) for p, g in zip(self._stains, gains, strict=True))
            for c, glass in enumerate(_GLASS):
                pixels[*window, c] = glass * np.exp(h * -_HAEMATOXYLIN[c] - e * _EOSIN[c])
        return pixels


def around(y: int, x: int, reach: int) -> Window:
    return slice(y - reach, y + reach + 1), slice(x - reach, x + reach + 1)


def turned(reach: int, angle: float) -> tuple[Field, Field]:
    """Coordinates along and across a direction, from the middle of a window."""
    x = np.arange(-reach, reach + 1, dtype=np.float32)
    y, cos, sin = x[:, None], math.cos(angle), math.sin(angle)
    return x * cos + y * sin, y * cos - x * sin


class _Oval(NamedTuple):
    reach: int
    cover: Field
    shading: Field
    body: Field
    surroundings: Field


def _oval(axes: tuple[float, float], angle: float) -> _Oval:
    """Sizes and angles are rounded, so that a few shapes serve for thousands of cells."""
    direction = round(angle / math.pi * _DIRECTIONS) % _DIRECTIONS
    return _rounded_oval(round(axes[0]), round(2 * axes[1]) / 2, direction)


@lru_cache(maxsize=2048)
def _rounded_oval(long: float, short: float, direction: int) -> _Oval:
    reach = math.ceil(max(long, short)) + _GAP
    along, across = turned(reach, direction * math.pi / _DIRECTIONS)
    radius = np.hypot(along / long, across / short)
    cover = ramp((1 - radius) * short, 1.6)
    surroundings = np.hypot(along / (long + _GAP), across / (short + _GAP)) < 1
    return _Oval(reach, cover, 0.9 + 0.25 * radius.clip(0, 1) ** 2, radius < 1, surroundings)
