"""What acquisition software says about an image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from gpuarrays.formats import text, units
from gpuarrays.formats.tiff.stacks import Stack
from gpuarrays.model import Calibration, Channel, Description, Level
from gpuarrays.model.axes import channel_count

JITTER = 0.1
"""By how much of a step a stage or a clock may miss."""


@dataclass(frozen=True)
class Notes:
    steps: Mapping[str, float | None] = field(default_factory=dict)
    """In micrometres, and for t in seconds. Those of axes that the image lacks are ignored."""
    channels: Sequence[Channel] = ()
    stack: Stack | None = None
    """Where the axes are other than tifffile has them."""
    unread: tuple[str, ...] = ()
    origins: Mapping[str, float] = field(default_factory=dict)
    """In micrometres, for axes that have a step."""

    def over(self, earlier: "Notes") -> "Notes":
        steps = {**earlier.steps, **{axis: step for axis, step in self.steps.items() if step}}
        channels = _overruled(earlier.channels, self.channels)
        unread, origins = earlier.unread + self.unread, self.origins or earlier.origins
        return Notes(steps, channels, self.stack or earlier.stack, unread, origins)

    def added_to(self, description: Description, level: Level) -> Description:
        found = {
            axis: Calibration(
                step, "second" if axis == "t" else "micrometer", self.origins.get(axis, 0.0)
            )
            for axis, value in self.steps.items()
            if axis in level.axes and (step := text.positive(value))
        }
        channels = description.channels
        if len(self.channels) == channel_count(level.axes, level.shape):
            channels = _overruled(channels, self.channels)
        return replace(
            description, calibrations={**description.calibrations, **found}, channels=channels
        )


def _overruled(old: Sequence[Channel], new: Sequence[Channel]) -> tuple[Channel, ...]:
    if len(old) != len(new):
        return tuple(new or old)
    return tuple(
        Channel(b.name or a.name, b.colour or a.colour, b.window or a.window)
        for a, b in zip(old, new, strict=True)
    )


def length(number: object, unit: object) -> float | None:
    """In micrometres."""
    return units.quantity(number, str(unit).casefold(), units.MICROMETRES)


def duration(number: object, unit: object) -> float | None:
    """In seconds."""
    return units.quantity(number, str(unit).casefold(), units.SECONDS)


def step_between(positions: ArrayLike) -> float | None:
    """None unless they are evenly spaced."""
    steps = np.diff(np.asarray(positions, np.float64))
    if not (steps.size and np.isfinite(steps).all()):
        return None
    mean = float(steps.mean())
    return abs(mean) if mean and abs(steps - mean).max() <= JITTER * abs(mean) else None
