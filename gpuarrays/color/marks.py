"""Finds what darkens a slide's overview and is not tissue: ink, shadows, edges and dust.

Colour alone cannot tell: blue ink has the pigment of Alcian blue, and red ink the colour of blood.
But tissue has texture in every direction, and its stains shade into one another. Ink is smooth, at
least along its stroke, and ends abruptly. In doubt, a thing counts as tissue.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import ndimage

from gpuarrays.color.planes import Colours, Plane, blur, widen

_GLASSY, _SMOOTH, _STREAKY = 0.005, 0.009, 0.028
"""Texture over darkness. The densest tissue has about 0.012, and most over 0.03."""
_DOT, _STROKE = 0.025, 0.05
"""Half the width of the largest, as a share of the image's length."""
_LONG = 2.5
"""A stroke is at least this many times as long as it is wide."""
_RIM = 4
"""How many pixels from an area its surroundings begin, beyond the blur of its edge."""
_FRINGE = 0.01
"""How far ink thins out round a mark, as a share of the image's length."""
_SAME_HUE, _NEAR_HUE = np.cos(np.radians([10, 15]))
_SPECK = 50
"""Pixels."""


def find_marks(passed: Colours, dark: Plane, bare: Plane) -> Plane:
    """The marks, with a margin.

    `passed` is the share of the light that each pixel lets through, `dark` what is darker than the
    glass, and `bare` what is surely glass.
    """
    view = _View(blur(passed, 1), _texture(passed.mean(axis=0), bare), dark)
    grey = _grey_marks(view)
    ink = _ink(view)
    marks = widen(grey | ink, 2)
    return marks | _leftovers(view, marks)


def _texture(grey: Plane, bare: Plane) -> Plane:
    """The slope in the direction in which there is least, less the noise. An edge has none."""
    down, across = blur(grey, 0.7, (1, 0)), blur(grey, 0.7, (0, 1))
    yy, xx, xy = blur(np.stack([down * down, across * across, down * across]), 1.5)
    least = np.sqrt(((yy + xx) / 2 - np.sqrt((yy - xx) ** 2 / 4 + xy * xy)).clip(0))
    return least - (1.5 * np.median(least[bare]) if bare.any() else 0)


@dataclass(frozen=True)
class _View:
    passed: Colours
    texture: Plane
    dark: Plane

    @cached_property
    def density(self) -> Colours:
        return -np.log(self.passed.clip(0.02))

    @cached_property
    def darkness(self) -> Plane:
        return (1 - self.passed.mean(axis=0)).clip(0.01)

    @cached_property
    def roughness(self) -> Plane:
        return self.texture / self.darkness

    @cached_property
    def colourless(self) -> Plane:
        """Grey, or the faint yellow of mounting medium."""
        red, green, blue = self.passed
        grey = np.ptp(self.passed, axis=0) < (0.2 * self.darkness).clip(0.02, 0.1)
        yellow = (self.darkness < 0.06) & (blue < red) & ((red + blue) / 2 - green < 0.005)
        return grey | yellow


class _Areas:
    """The connected parts of a mask. A property has a value for each label, 0 included."""

    def __init__(self, mask: Plane, view: _View) -> None:
        self._view, self._mask = view, mask
        self.labels, self._count = ndimage.label(mask, np.ones((3, 3)))
        self._numbers = self.labels[mask]
        self.size = np.bincount(self._numbers, minlength=self._count + 1)

    def where(self, chosen: Plane) -> Plane:
        return chosen[self.labels] & self._mask

    def mean(self, values: Plane) -> Plane:
        return self._mean(self._numbers, values[self._mask])

    def smoother_than(self, limit: float) -> Plane:
        """In a quarter of it, since the ends and bends of a stroke look like texture."""
        return self.mean(self._view.roughness < limit) > 0.25

    @cached_property
    def density(self) -> Colours:
        return np.stack([self.mean(channel) for channel in self._view.density])

    @cached_property
    def radius(self) -> Plane:
        """Of the largest circle within it."""
        depth = ndimage.distance_transform_edt(np.pad(self._mask, 1))[1:-1, 1:-1]
        radius = np.zeros(self._count + 1)
        np.maximum.at(radius, self._numbers, depth[self._mask])
        return radius

    @property
    def is_dot(self) -> Plane:
        return self.radius < max(_DOT * max(self._mask.shape), 2 * _RIM)

    @property
    def is_stroke(self) -> Plane:
        thin = self.radius < _STROKE * max(self._mask.shape)
        return thin & (self.length > _LONG)

    @property
    def length(self) -> Plane:
        """As a multiple of its width."""
        return self.size / (2 * self.radius.clip(1)) ** 2

    @property
    def on_glass(self) -> Plane:
        """The share of its surroundings that is."""
        rim, numbers = self._rim
        return self._mean(numbers, ~self._view.dark[rim])

    @property
    def ends_abruptly(self) -> Plane:
        rim, numbers = self._rim
        own = self.density[:, numbers]
        alike = _length(self._view.density[:, rim] - own) < 0.45 * _length(own)
        return self._mean(numbers, alike) < 0.25

    @property
    def fades_out(self) -> Plane:
        """Whether its hue goes on round it."""
        rim, numbers = self._rim
        own, theirs = _unit(self.density)[:, numbers], _unit(self._view.density[:, rim])
        alike = ((own * theirs).sum(axis=0) > _NEAR_HUE) & (self._view.darkness[rim] > 0.1)
        return self._mean(numbers, alike) > 0.3

    @cached_property
    def _rim(self) -> tuple[Plane, Plane]:
        """Pixels round the areas, and whose each is."""
        rim = widen(self._mask, _RIM) & ~widen(self._mask, _RIM - 2)
        return rim, ndimage.maximum_filter(self.labels, 2 * _RIM + 1)[rim]

    def _mean(self, numbers: Plane, values: Plane) -> Plane:
        counts = np.bincount(numbers, minlength=self._count + 1)
        return np.bincount(numbers, values, self._count + 1) / counts.clip(1)


def _grey_marks(view: _View) -> Plane:
    """Black ink, padding, shadows and the coverslip's edge have neither colour nor texture."""
    plain = view.dark & view.colourless & (view.roughness < _STREAKY)
    areas = _Areas(plain, view)
    border = np.ones_like(plain)
    border[1:-1, 1:-1] = False
    reaches_out = (areas.mean(border) > 0) & (areas.size > plain.size / 200)
    black = (areas.mean(view.darkness) > 0.5) & (areas.on_glass > 0.2)
    drawn = areas.is_stroke & (areas.size > _SPECK) & (black | areas.smoother_than(_GLASSY))
    # Any other such area within a section is pigment, or a stretch of even counterstain.
    apart = reaches_out | (areas.on_glass > 0.5)
    outline = (areas.radius <= 2) & (areas.on_glass < 0.75)  # Blurred, that of dark tissue is grey.
    return areas.where(~outline & (drawn | apart & areas.smoother_than(_SMOOTH)))


def _ink(view: _View) -> Plane:
    red, green, blue = view.density
    greenish = red - green > 0.1
    # Haematoxylin absorbs green more than red, and a good deal of blue.
    bluish = (red - blue > 0.3) & (red > 0.75 * green) & (blue < 0.33 * green)
    # Eosin lets more blue through, and DAB less.
    reddish = (green - red > 0.8) & (red < 0.3 * green) & (abs(blue - 0.95 * green) < 0.3 * green)
    ink = _ink_among(greenish | bluish, view) | _ink_among(reddish, view)
    return _with_fringe(ink, view) if ink.any() else ink


def _ink_among(hue: Plane, view: _View) -> Plane:
    """The less an area's shape and place speak for ink, the smoother it has to be."""
    if not hue.any():
        return hue
    areas = _Areas(hue, view)
    red, green, blue = areas.density
    is_red, is_green = red < green / 2, (red > green) & (blue > 0.9 * green)
    # A round spot of red is more often blood.
    shaped = areas.is_stroke | areas.is_dot & ~is_red
    distinct = shaped & areas.ends_abruptly
    # A section may have such a hue throughout, and then little of any other.
    foreign = np.count_nonzero(view.dark & ~widen(hue, _RIM)) > np.count_nonzero(hue) / 2
    fine = areas.is_dot & (is_red | ~areas.fades_out)
    likely = distinct & (fine | is_green) & (foreign | (areas.length > 6 * _LONG))
    # A lens gives a dark nucleus a blue rim, which is as smooth as ink.
    sliver = (areas.radius <= _RIM) & (areas.size < _SPECK * _RIM) & (areas.on_glass < 0.9)
    ink = (shaped | is_green) & areas.smoother_than(_GLASSY)
    ink |= distinct & areas.smoother_than(_SMOOTH)
    ink |= likely & areas.smoother_than(_STREAKY)
    ink &= (areas.size > _SPECK) & ~sliver
    found = areas.where(ink)
    # A drying pen leaves pale scraps of no shape. Blue ones could be a counterstained biopsy.
    ink &= is_red | is_green
    if not ink.any():
        return found
    largest = np.argmax(ink * areas.size)
    alike = np.tensordot(_unit(areas.density[:, largest]), _unit(view.density), 1) > _SAME_HUE
    scraps = _Areas(view.dark & ~found & (hue | alike & (view.darkness > 0.1)), view)
    same = (_unit(areas.density[:, ink]).T @ _unit(scraps.density)).max(axis=0) > _SAME_HUE
    small = scraps.is_dot & (scraps.size < areas.size[ink].sum())
    return found | scraps.where(same & small & (scraps.on_glass > 0.4))


def _with_fringe(ink: Plane, view: _View) -> Plane:
    distance, (y, x) = ndimage.distance_transform_edt(~ink, return_indices=True)
    near = view.dark & (distance < _FRINGE * max(ink.shape))
    hues, inks = _unit(view.density[:, near]), _unit(view.density[:, y[near], x[near]])
    near[near] = (hues * inks).sum(axis=0) > _SAME_HUE
    return ink | near


def _leftovers(view: _View, marks: Plane) -> Plane:
    """Dust, and the scraps that lie along a mark."""
    areas = _Areas(view.dark & ~marks, view)
    dust = areas.size < _SPECK * min(1, marks.size / 250_000)
    near, beside = (areas.mean(widen(marks, reach)) > 0.6 for reach in (3 * _RIM, _RIM))
    return areas.where(beside | (dust | near) & (areas.mean(view.colourless) > 0.5))


def _length(vectors: Any) -> Any:
    return np.sqrt((vectors * vectors).sum(axis=0))


def _unit(vectors: Any) -> Any:
    return vectors / _length(vectors).clip(1e-6)
