"""Where a volume lies in space, as far as a step and an origin for each axis can say it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuarrays.formats import units
from gpuarrays.model import Calibration

PLACED = "xyzt"
"""The axes that can have a place, in the order of the coordinates of space."""

_STRAIGHT = 1e-6
"""In radians. Writers leave rounding errors such as 6e-17 in a direction."""
_POSITION = "the orientation and position in space, which OME-Zarr's coordinates cannot express"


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
        return aside < _STRAIGHT * self.direction[number]


def calibrations(
    axes: Mapping[str, Axis], origin: Sequence[float | None]
) -> tuple[dict[str, Calibration], tuple[str, ...]]:
    """With what they leave unsaid. None in `origin` is a coordinate that is damaged.

    Either every axis has its origin or none has, since a part of a position is a wrong position.
    """
    starts = dict(zip(PLACED, origin, strict=False))
    is_upright = all(axis.lies_along(PLACED.index(letter)) for letter, axis in axes.items())
    measured = {letter: axis for letter, axis in axes.items() if axis.step}
    is_whole = all(start is not None and abs(start) < units.FARTHEST for start in origin)
    is_whole &= not any(origin[len(PLACED) :])
    is_whole &= all(letter in measured for letter, start in starts.items() if start)
    if not (is_placed := is_upright and is_whole):
        starts = {}
    found = {
        letter: _calibration(letter, axis.step or 1.0, axis.unit, starts.get(letter) or 0.0)
        for letter, axis in measured.items()
    }
    return found, () if is_placed else (_POSITION,)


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
