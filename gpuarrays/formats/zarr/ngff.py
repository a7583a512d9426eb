"""What the attributes of an OME-NGFF image, up to version 0.5, say about it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpuarrays.formats import text, units
from gpuarrays.model import Calibration, Channel, Level
from gpuarrays.model.axes import AXIS_TYPES, UNKNOWN, guess_axes, letter_of
from gpuarrays.model.layout import as_colour
from gpuarrays.model.zarr import ATTRIBUTE, LAYOUT

Multiscale = Mapping[str, Any]

_UNDERSTOOD = (ATTRIBUTE, LAYOUT, "version", "multiscales", "image-label", "_ARRAY_DIMENSIONS")
_PARTLY_UNDERSTOOD = {
    "omero": ("id", "version", "channels", "rdefs"),
    "plate": ("version", "rows", "columns", "wells", "field_count"),
    "well": ("version", "images"),
}
_OF_A_CHANNEL = ("label", "color", "window", "active", "inverted")
_PLAIN_CURVE = (("family", "linear"), ("coefficient", 1))


def axes_of(multiscale: Multiscale) -> str:
    """By the axes' names, or else by their types: the last ones in space are z, y and x."""
    axes = _axes(multiscale)
    letters = [letter_of(axis["name"]) for axis in axes]
    space = [letter for letter in "zyx" if letter not in letters]
    for n, axis in reversed([*enumerate(axes)]):
        if letters[n] == UNKNOWN:
            in_space = axis.get("type") == "space" and space
            letters[n] = space.pop() if in_space else letter_of(axis.get("type"))
    return guess_axes([0] * len(axes), letters)


def is_flipped(multiscale: Multiscale) -> bool:
    """It then gets no origin on any axis, since its pixels would be placed unflipped."""
    return any(step < 0 for step in _transform(multiscale, 0)[0])


def is_adrift(multiscale: Multiscale) -> bool:
    """Whether its translation is damaged, or is kept in an array. It then gets no origin either."""
    return not all(abs(origin) < units.FARTHEST for origin in _transform(multiscale, 0)[1])


def calibrations(multiscale: Multiscale, axes: str) -> dict[str, Calibration]:
    found = {}
    scales, origins = _transform(multiscale, 0)
    is_placed = not (is_flipped(multiscale) or is_adrift(multiscale))
    for letter, axis, step, origin in zip(axes, _axes(multiscale), scales, origins, strict=True):
        unit = axis.get("unit")
        if not 0 < abs(step) < math.inf:
            continue
        step, origin = abs(step), origin if is_placed else 0.0
        if factor := units.micrometres_in(unit):
            found[letter] = Calibration.micrometres(step * factor, origin * factor)
        else:
            found[letter] = Calibration(step, unit if isinstance(unit, str) else None, origin)
    return found


def factors(multiscale: Multiscale, levels: Sequence[Level]) -> tuple[dict[str, float], ...]:
    """As the scales declare them, if the shapes bear them out. y and x count only together."""
    base, found = levels[0], list[dict[str, float]]()
    finest = _transform(multiscale, 0)[0]
    for number, level in enumerate(levels):
        scales = _transform(multiscale, number)[0]
        sizes = zip(base.axes, finest, scales, base.shape, level.shape, strict=True)
        found.append(
            {
                axis: coarse / fine
                for axis, fine, coarse, n, m in sizes
                if axis in "zyx" and fine > 0 and coarse > 0 and abs(n * fine / coarse - m) < 1
            }
        )
    return tuple(found) if all({*"yx"} <= each.keys() for each in found) else ()


def channels(ome: Mapping[str, Any], count: int) -> tuple[Channel, ...]:
    """The rendering settings are optional, so whatever is wrong with them is left out."""
    match ome.get("omero"):
        case {"channels": [*entries]} if len(entries) == count:
            return tuple(_channel(entry if isinstance(entry, dict) else {}) for entry in entries)
    return ()


def first_view(ome: Mapping[str, Any]) -> dict[str, Any]:
    match ome.get("omero"):
        case {"rdefs": dict(given)}:
            found = {k: v for k in ("defaultT", "defaultZ") if type(v := given.get(k)) is int}
            is_known = given.get("model") in ("color", "greyscale")
            return found | ({"model": given["model"]} if is_known else {})
    return {}


def other_attributes(ome: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a group or an array that nothing here makes sense of, by dotted names."""
    found = {key: value for key, value in ome.items() if key not in _UNDERSTOOD}
    for key, known in _PARTLY_UNDERSTOOD.items():
        if isinstance(fields := found.pop(key, None), dict):
            found |= {f"{key}.{name}": v for name, v in fields.items() if name not in known}
    match ome.get("omero"):
        case {"channels": [*entries]}:
            for n, entry in enumerate(entries):
                fields = entry.items() if isinstance(entry, dict) else ()
                rest = (f for f in fields if f[0] not in _OF_A_CHANNEL and f not in _PLAIN_CURVE)
                found |= {f"omero.channels.{n}.{name}": value for name, value in rest}
    if all({*each} <= {"id"} for each in found.get("plate.acquisitions") or ()):
        found.pop("plate.acquisitions", None)
    return found


def _channel(entry: Mapping[str, Any]) -> Channel:
    name, window = entry.get("label"), entry.get("window")
    return Channel(
        name=None if name is None else str(name),
        colour=as_colour(entry.get("color")),
        window=_span(window, "start", "end"),
        active=entry.get("active") is not False,
        limits=_span(window, "min", "max"),
        inverted=entry.get("inverted") is True,
    )


def _span(window: Any, first: str, last: str) -> tuple[float, float] | None:
    match (window.get(first), window.get(last)) if isinstance(window, dict) else None:
        case (int(start) | float(start), int(end) | float(end)) if math.isfinite(end - start):
            return start, end
    return None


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
                    origins = [origin and origin * n for origin, n in zip(origins, by, strict=True)]
                case {"translation": [*by]} if len(by) == count:
                    shifts = (math.nan if (n := text.number(each)) is None else n for each in by)
                    origins = [origin + n for origin, n in zip(origins, shifts, strict=True)]
                case {"type": "translation"}:
                    origins = [math.nan] * count
    return scales, origins
