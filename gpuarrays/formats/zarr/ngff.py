"""What the attributes of an OME-NGFF image say about it."""

import math
from collections.abc import Mapping
from typing import Any

from gpuarrays.formats.zarr.transforms import Axes
from gpuarrays.model import Channel
from gpuarrays.model.axes import UNKNOWN, guess_axes, letter_of
from gpuarrays.model.layout import as_colour
from gpuarrays.model.zarr import ATTRIBUTE, LAYOUT

_UNDERSTOOD = (ATTRIBUTE, LAYOUT, "version", "multiscales", "image-label", "_ARRAY_DIMENSIONS")
_PARTLY_UNDERSTOOD = {
    "omero": ("id", "version", "channels", "rdefs"),
    "plate": ("version", "rows", "columns", "wells", "field_count"),
    "well": ("version", "images"),
}
_OF_A_CHANNEL = ("label", "color", "window", "active", "inverted")
_PLAIN_CURVE = (("family", "linear"), ("coefficient", 1))


def letters_of(axes: Axes) -> str:
    """By the axes' names, or else by their types: the last ones in space are z, y and x."""
    letters = [letter_of(axis["name"]) for axis in axes]
    space = [letter for letter in "zyx" if letter not in letters]
    for n, axis in reversed([*enumerate(axes)]):
        if letters[n] == UNKNOWN:
            in_space = axis.get("type") == "space" and space
            letters[n] = space.pop() if in_space else letter_of(axis.get("type"))
    return guess_axes([0] * len(axes), letters)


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
