"""What the axes of a NRRD array mean. Lists here have the fastest axis first, as in the header."""

import math
import re
from collections.abc import Mapping, Sequence

from gpuarrays.formats import text
from gpuarrays.formats.volumes import geometry
from gpuarrays.formats.volumes.header import Fields, keyword, words
from gpuarrays.model import Channel, Description
from gpuarrays.model.axes import UNKNOWN
from gpuarrays.model.layout import RGB_NAMES

_UNSAID = ("", "none")
_DOMAINS = ("domain", "space", *_UNSAID)
_COLOURS = {"rgbcolor": RGB_NAMES, "rgbacolor": (*RGB_NAMES, "alpha")}
_DIRECTION = re.compile(r"\(([^()]{0,500})\)|none", re.IGNORECASE)
_QUOTED = re.compile(r'"([^"]*)"')
_LONGEST_VALUE = 1 << 13
_UNREAD = {
    "measurement frame": "the measurement frame",
    **dict.fromkeys(("old min", "old max"), "the range of the values before they were quantised"),
    **dict.fromkeys(("axis mins", "axis maxs"), "where the axes start and end"),
}
_SLICER_LABELS = "nrrd.Segment0_ID"


def describe(
    fields: Fields, shape: Sequence[int], properties: Mapping[str, str]
) -> tuple[str, Description, tuple[str, ...]]:
    """The letters of the axes in C order, the description, and what that leaves out."""
    count = len(shape)
    kinds = _for_each_axis([*map(keyword, words(fields.get("kinds")))], count)
    directions = _for_each_axis(_vectors(fields.get("space directions")), count)
    spacings = fields.numbers("spacings", count)
    measured = [bool(vector or step) for vector, step in zip(directions, spacings, strict=True)]
    letters = _letters(kinds, measured)
    channels = _COLOURS.get(kinds[letters.index("c")], ()) if "c" in letters else ()
    if channels and len(channels) != shape[::-1][letters.index("c")]:
        channels = ()
    axes = {
        letter: _axis(fields, n, letter, directions[n], spacings)
        for n, letter in enumerate(letters)
        if letter in geometry.PLACED and measured[n]
    }
    calibrations, unread = geometry.calibrations(axes, _origin(fields))
    description = Description(
        calibrations=calibrations,
        channels=tuple(map(Channel, channels)),
        properties=properties,
        discrete=_SLICER_LABELS in properties,
    )
    others = (phrase for name, phrase in _UNREAD.items() if re.search(r"\d", fields.get(name)))
    return letters[::-1], description, (*unread, *dict.fromkeys(others))


def _for_each_axis(values: list[str], count: int) -> list[str]:
    return values if len(values) == count else [""] * count


def _letters(kinds: Sequence[str], measured: Sequence[bool]) -> str:
    """An axis of no kind lies in space, unless others have a spacing and it has none."""
    spatial = [
        kind in _DOMAINS and (has_step or kind not in _UNSAID or sum(measured) < 2)
        for kind, has_step in zip(kinds, measured, strict=True)
    ]
    if sum(spatial) < 2:  # An image needs y and x, whatever they stand for.
        return "xyzt"[: len(kinds)].ljust(len(kinds), UNKNOWN)
    space = iter("xyz" if "time" in kinds else "xyzt")
    time, channel = iter("t"), iter("c")
    return "".join(
        next(space if in_space else time if kind == "time" else channel, UNKNOWN)
        for kind, in_space in zip(kinds, spatial, strict=True)
    )


def _axis(
    fields: Fields, number: int, letter: str, direction: str, spacings: Sequence[float | None]
) -> geometry.Axis:
    units = _strings(fields.get("units"))
    unit = units[number] if len(units) == len(spacings) else ""
    if not direction:
        step = spacings[number] or 0
        return geometry.Axis(abs(step), unit, [step * (each == letter) for each in geometry.PLACED])
    vector = _vector(fields, "space directions", direction)
    if not 0 < (step := math.hypot(*vector)) < math.inf:
        return geometry.Axis(None, unit, [])
    space_units = _strings(fields.get("space units"))
    if len(space_units) == len(vector):
        unit, *others = {name for name, part in zip(space_units, vector, strict=True) if part}
        unit = "" if others else unit
    return geometry.Axis(step, unit, vector)


def _origin(fields: Fields) -> Sequence[float | None]:
    if not re.search(r"\d", written := fields.get("space origin")):  # Teem's unknown is NaN.
        return []
    return _vector(fields, "space origin", "".join(_vectors(written)[:1])) or [None]


def _vectors(value: str) -> list[str]:
    """What stands in each pair of brackets, and nothing for a "none"."""
    return _DIRECTION.findall(value[:_LONGEST_VALUE])


def _strings(value: str) -> list[str]:
    return _QUOTED.findall(value := value[:_LONGEST_VALUE]) or value.split()


def _vector(fields: Fields, name: str, written: str) -> list[float]:
    """One of the vectors in the field `name`. It is empty unless all its numbers are known."""
    (declared,), space = fields.numbers("space dimension", 1), keyword(fields.get("space"))
    count = int(declared or (4 if space.endswith(("time", "ast", "pst")) else 3))
    numbers = [*map(text.number, written.split(","))]
    if len(numbers) > count:
        raise fields.refusal(name, f"has a vector of over {count} numbers. Use decimal points")
    return [] if None in numbers or len(numbers) < count else [each or 0.0 for each in numbers]
