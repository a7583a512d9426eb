"""Where and when OME-XML says that an image's planes were taken."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from xml.etree.ElementTree import Element

from gpuarrays.formats import text, units
from gpuarrays.formats.tiff.microscopes.notes import JITTER
from gpuarrays.model import Calibration, Layout

_NAMES = {"x": "PositionX", "y": "PositionY", "z": "PositionZ", "t": "DeltaT"}
_UNREAD = {
    **dict.fromkeys("xy", "the stage positions along x and y"),
    "z": "the stage positions along z",
    "t": "the times of the planes",
}


def placed(layout: Layout, image: Element) -> Layout:
    """With origins, and with the steps along z and t that only the planes give."""
    level, calibrations = layout.levels[0], dict(layout.description.calibrations)
    stated = {axis: _stated(image, axis) for axis in _NAMES}
    for axis in "zt":
        count = text.number(image.findall("Pixels")[0].get(f"Size{axis.upper()}"))
        # An axis that a Modulo annotation unfolds is no longer what the planes count along.
        if axis in level.axes and count == level.shape[level.axes.index(axis)]:
            line = dict(reversed(stated[axis]))  # Each index has the value of its first plane.
            if found := _along(axis, line, int(count), calibrations.get(axis)):
                calibrations[axis] = found
    corner = {axis: stated[axis][0][1] for axis in "xy" if stated[axis] and axis in calibrations}
    if len(corner) == 2 and all(map(math.isfinite, corner.values())):
        calibrations |= {a: replace(calibrations[a], origin=at) for a, at in corner.items()}
    left = (
        _UNREAD[axis]
        for axis, planes in stated.items()
        # Some writers put zeros where they know nothing.
        if any(value for _, value in planes)
        and not (axis in calibrations and _fits(planes, calibrations[axis]))
    )
    description = replace(layout.description, calibrations=calibrations)
    return replace(layout, description=description, unread=(*layout.unread, *left))


def _stated(image: Element, axis: str) -> list[tuple[float, float]]:
    """Each plane's index along an axis, and its coordinate, which is NaN if it has no meaning.

    The planes are in order, and then comes the label of the stage.
    """
    known, default = (units.SECONDS, "s") if axis == "t" else (units.MICROMETRES, "reference frame")
    number = cache(lambda written: text.number(written) or 0)

    @cache
    def coordinate(written: str, unit: str) -> float:
        if not (value := text.number(written)):  # Zero is zero in any unit.
            return math.nan if value is None else 0.0
        return value * (units.quantity(1, unit, known) or math.nan)

    name, letter = _NAMES[axis], axis.upper()
    planes = [plane for plane in image.iterfind("Pixels/Plane") if plane.get(name)]
    planes.sort(key=lambda plane: [number(plane.get(f"The{each}")) for each in "TZC"])
    holders = [(plane, name) for plane in planes]
    holders += [(label, letter) for label in image.iterfind("StageLabel") if label.get(letter)]
    return [
        (
            # A label does not say which plane of a stack it means.
            number(each.get(f"The{letter}")) if key == name or axis in "xy" else math.nan,
            coordinate(each.get(key), each.get(f"{key}Unit", "").strip() or default),
        )
        for each, key in holders
    ]


def _along(
    axis: str, line: Mapping[float, float], count: int, given: Calibration | None
) -> Calibration | None:
    """None unless the planes are evenly spaced. Falling ones give a step, but no origin."""
    first, last = line.get(0, math.nan), line.get(count - 1, math.nan)
    step = given.step if given else (last - first) / max(1, count - 1)
    found = Calibration(step, "second" if axis == "t" else "micrometer", first)
    pairs = [(index, value) for index, value in line.items() if not math.isnan(index)]
    is_known = given or len(pairs) >= count
    if not (is_known and step and math.isfinite(step + first) and _fits(pairs, found)):
        return None
    return found if step > 0 else Calibration(-step, found.unit)


def _fits(stated: list[tuple[float, float]], at: Calibration) -> bool:
    """Whether a calibration says all that these planes do."""
    slack = JITTER * abs(at.step)
    return all(abs(at.origin + index * at.step - value) <= slack for index, value in stated)
