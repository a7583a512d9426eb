"""OME-NGFF 0.5 image metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

AXIS_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
"""Every axis that an image may have, in the order that the specification demands."""

RGB_NAMES = ("red", "green", "blue")
_COLOURS = ("FF0000", "00FF00", "0000FF", "FF00FF", "00FFFF", "FFFF00")


@dataclass(frozen=True)
class Channel:
    name: str
    limits: tuple[float, float]
    """The range of values that a viewer's slider offers."""
    window: tuple[float, float]
    """The range that it shows at first."""


def image_metadata(
    axes: str, spacing: Mapping[str, float], levels: int, channels: Sequence[Channel]
) -> dict[str, Any]:
    """The ``ome`` attribute of an image whose every level halves y and x by averaging."""
    colours = _COLOURS if len(channels) > 1 else ("FFFFFF",)
    multiscale = {
        "name": "image",
        "type": "mean",
        "metadata": {"description": "Each level is the 2 x 2 mean of the one before."},
        "axes": [
            {"name": axis, "type": AXIS_TYPES[axis]}
            | ({"unit": "micrometer"} if axis in spacing else {})
            for axis in axes
        ],
        "datasets": [_dataset(axes, spacing, level) for level in range(levels)],
    }
    rendering = [
        {
            "label": channel.name,
            "color": colours[index % len(colours)],
            "active": True,
            "window": dict(
                zip(("min", "max", "start", "end"), channel.limits + channel.window, strict=True)
            ),
        }
        for index, channel in enumerate(channels)
    ]
    return {"version": "0.5", "multiscales": [multiscale], "omero": {"channels": rendering}}


def _dataset(axes: str, spacing: Mapping[str, float], level: int) -> dict[str, Any]:
    steps = [(spacing.get(axis, 1.0), 2**level if axis in "yx" else 1) for axis in axes]
    return {
        "path": str(level),
        "coordinateTransformations": [
            {"type": "scale", "scale": [step * factor for step, factor in steps]},
            # Coordinates name pixel centres, and averaging f pixels moves the first by (f - 1) / 2.
            {"type": "translation", "translation": [step * (f - 1) / 2 for step, f in steps]},
        ],
    }
