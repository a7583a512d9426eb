"""What the attributes of an OME-NGFF image, up to version 0.5, say about it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpuarrays.model import Calibration, Channel, Level
from gpuarrays.model.layout import as_colour
from gpuarrays.model.zarr import AXIS_TYPES

Multiscale = Mapping[str, Any]

_MICROMETRES = {
    "angstrom": 1e-4,
    "picometer": 1e-6,
    "nanometer": 1e-3,
    "micrometer": 1.0,
    "millimeter": 1e3,
    "centimeter": 1e4,
    "decimeter": 1e5,
    "meter": 1e6,
    "inch": 25_400.0,
    # Not in the specification, but written all the same.
    **dict.fromkeys(
        ("micron", "microns", "um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m"), 1.0
    ),
    "nm": 1e-3,
    "mm": 1e3,
}
_LETTERS = {axis: axis for axis in AXIS_TYPES} | {"time": "t", "channel": "c", "channels": "c"}


def by_name(names: Sequence[Any]) -> str | None:
    """A letter for each axis, if y and x are among the names. Those that are unknown get q."""
    letters = "".join(_LETTERS.get(str(name).lower(), "q") for name in names)
    known = letters.replace("q", "")
    return letters if {"y", "x"} <= {*known} and len({*known}) == len(known) else None


def axes_of(multiscale: Multiscale) -> str:
    """By the axes' names, or else by their types: the last ones in space are z, y and x."""
    axes, space, letters = _axes(multiscale), list("zyx"), ""
    names = [axis["name"] for axis in axes]
    for axis in reversed(axes):
        kind = axis.get("type", "space" if len(letters) < 2 else None)
        letters = (space.pop() if kind == "space" and space else _LETTERS.get(kind, "q")) + letters
    if named := by_name(names):
        pairs = zip(named, letters, strict=True)
        return "".join(
            typed if name == "q" and typed not in named else name for name, typed in pairs
        )
    if by_name(letters) is None:
        raise ValueError(f"the axes {names} do not include two in space")
    return letters


def calibrations(multiscale: Multiscale, axes: str) -> dict[str, Calibration]:
    found = {}
    scales, origins = _transform(multiscale, 0)
    for letter, axis, step, origin in zip(axes, _axes(multiscale), scales, origins, strict=True):
        unit = axis.get("unit")
        if not (0 < step < math.inf and math.isfinite(origin)):
            continue
        if factor := _MICROMETRES.get(str(unit).lower().replace("metre", "meter")):
            found[letter] = Calibration.micrometres(step * factor, origin * factor)
        else:
            found[letter] = Calibration(step, unit if isinstance(unit, str) else None, origin)
    return found


def downsamples(multiscale: Multiscale, levels: Sequence[Level]) -> tuple[float, ...] | None:
    """As the scales declare them, if the shapes bear them out."""
    base, finest, found = levels[0], _transform(multiscale, 0)[0], []
    for number, level in enumerate(levels):
        scales, plane = _transform(multiscale, number)[0], (base.y_axis, base.x_axis)
        if not all(finest[axis] > 0 and scales[axis] > 0 for axis in plane):
            return None
        factors = {axis: scales[axis] / finest[axis] for axis in plane}
        if not all(abs(base.shape[a] / f - level.shape[a]) < 1 for a, f in factors.items()):
            return None
        found.append(sum(factors.values()) / 2)
    return tuple(found)


def channels(ome: Mapping[str, Any], count: int) -> tuple[Channel, ...]:
    """The rendering settings are optional, so whatever is wrong with them is left out."""
    match ome.get("omero"):
        case {"channels": [*entries]} if len(entries) == count:
            return tuple(_channel(entry if isinstance(entry, dict) else {}) for entry in entries)
    return ()


def _channel(entry: Mapping[str, Any]) -> Channel:
    name, window = entry.get("label"), None
    match entry.get("window"):
        case {"start": int(start) | float(start), "end": int(end) | float(end)}:
            window = (start, end) if math.isfinite(end - start) else None
    return Channel(None if name is None else str(name), as_colour(entry.get("color")), window)


def _axes(multiscale: Multiscale) -> list[Mapping[str, Any]]:
    """Version 0.3 lists names alone, and before it there were always five."""
    listed = multiscale.get("axes", AXIS_TYPES)
    return [{"name": axis} if isinstance(axis, str) else axis for axis in listed]


def _transform(multiscale: Multiscale, level: int) -> tuple[list[float], list[float]]:
    """The scale and the translation of a level: its own, and then those of all levels."""
    count = len(_axes(multiscale))
    scales, origins = [1.0] * count, [0.0] * count
    for holder in (multiscale["datasets"][level], multiscale):
        for step in holder.get("coordinateTransformations") or ():
            match step:
                case {"scale": [*by]} if len(by) == count:
                    scales = [scale * n for scale, n in zip(scales, by, strict=True)]
                    origins = [origin * n for origin, n in zip(origins, by, strict=True)]
                case {"translation": [*by]} if len(by) == count:
                    origins = [origin + n for origin, n in zip(origins, by, strict=True)]
    return scales, origins
