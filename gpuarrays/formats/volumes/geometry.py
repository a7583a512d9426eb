"""Where a volume lies in space: a step, an origin and a direction for each axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpuarrays.formats import units
from gpuarrays.model import Calibration
from gpuarrays.model.layout import STRAIGHT, directed

PLACED = "xyzt"
"""The axes that can have a place, in the order of the coordinates of space."""
TOWARDS = {
    **{"l": "right-to-left", "p": "anterior-to-posterior", "s": "inferior-to-superior"},
    **{"r": "left-to-right", "a": "posterior-to-anterior", "i": "superior-to-inferior"},
}
"""The way that a coordinate runs, by its letter in the name of a space such as LPS."""

_POSITION = "the direction and position in space, which are damaged or do not suit the axes"


@dataclass(frozen=True)
class Axis:
    step: float | None
    """The distance between samples, if that is known."""
    unit: str
    direction: Sequence[float]
    """In space, of any length. Empty if it is damaged."""

    def lies_along(self, number: int) -> bool:
        """Whether it runs forwards along that coordinate of space."""
        if number >= len(self.direction):
            return False
        aside = math.hypot(*self.direction[:number], *self.direction[number + 1 :])
        return aside < STRAIGHT * self.direction[number]


def calibrations(
    axes: Mapping[str, Axis], origin: Sequence[float | None], space: str = ""
) -> tuple[dict[str, Calibration], tuple[str, ...]]:
    """With what they leave unsaid. None in `origin` is a coordinate that is damaged.

    `space` is such as "lps". A turned or flipped volume has its position in its directions, and
    no origin. A part of a position is a wrong position, so it is carried whole or not at all.
    """
    starts = dict(zip(PLACED, origin, strict=False))
    is_upright = all(axis.lies_along(PLACED.index(letter)) for letter, axis in axes.items())
    measured = {letter: axis for letter, axis in axes.items() if axis.step}
    is_whole = all(start is not None and abs(start) < units.FARTHEST for start in origin)
    is_whole &= not any(origin[len(PLACED) :])
    is_whole &= all(letter in measured for letter, start in starts.items() if start)
    spatial = [letter for letter in "zyx" if letter in axes]
    turn = None if is_upright else _turn(axes, spatial, starts)
    is_placed = is_whole and (is_upright or turn is not None)
    kept = {a: at for a, at in starts.items() if is_placed and (is_upright or a not in spatial)}
    found = {
        letter: _calibration(letter, axis.step or 1.0, axis.unit, kept.get(letter) or 0.0)
        for letter, axis in measured.items()
    }
    if not is_placed:
        return found, (_POSITION,)
    terms = dict(zip(PLACED, map(TOWARDS.__getitem__, space), strict=False))
    affine = np.eye(len(spatial), len(spatial) + 1) if turn is None else turn
    return directed(found, spatial, affine, [terms.get(letter, "") for letter in spatial]), ()


def _turn(
    axes: Mapping[str, Axis], spatial: Sequence[str], starts: Mapping[str, float | None]
) -> NDArray[np.float64] | None:
    """The affine matrix, unless the axes leave their own space or differ in their units."""
    numbers = [PLACED.index(letter) for letter in spatial]
    scales = {units.micrometres_in(axes[letter].unit) for letter in spatial}
    if len(scales) != 1 or not all(axes[a].lies_along(PLACED.index(a)) for a in {*axes} & {"t"}):
        return None
    columns = []
    for axis in (axes[letter] for letter in spatial):
        vector, length = [*axis.direction, *[0.0] * len(PLACED)], math.hypot(*axis.direction)
        aside = math.hypot(*(each for n, each in enumerate(vector) if n not in numbers))
        if not (axis.step and aside < STRAIGHT * length < math.inf):
            return None
        columns.append([vector[n] / length for n in numbers])
    scale = scales.pop() or 1
    offset = [(starts.get(letter) or 0) * scale for letter in spatial]
    return np.array([*columns, offset]).T if abs(np.linalg.det(columns)) > STRAIGHT else None


def _calibration(letter: str, step: float, unit: str, origin: float) -> Calibration:
    if letter == "t":
        scale, name = units.SECONDS.get(unit.strip().casefold()), "second"
    else:
        scale, name = units.micrometres_in(unit), "micrometer"
    return (
        Calibration(step * scale, name, origin * scale)
        if scale
        else Calibration(step, None, origin)
    )
