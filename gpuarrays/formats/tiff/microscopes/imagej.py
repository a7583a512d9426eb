"""ImageJ, its forerunner NIH Image, and tifffile's descriptions, which borrow ImageJ's fields."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from tifffile import TiffPage

from gpuarrays.formats import text
from gpuarrays.formats.tiff import tags, unread
from gpuarrays.formats.tiff.microscopes.notes import Notes, duration, length
from gpuarrays.formats.tiff.stacks import Stack
from gpuarrays.model import Channel

_ESCAPE = re.compile(r"\\u([0-9a-f]{4})", re.IGNORECASE)
_PRINTERS_UNITS = ("cm", "inch")
"""ImageJ takes them from a resolution such as 72 dpi."""
_UNREAD = {
    "ImageJ's selection and overlays": ("ROI", "Overlays"),
    "ImageJ's slice labels": ("Labels",),
    "ImageJ's notes on the image": ("Info", "Properties", "Plot"),
    "the scale of the values": ("cf",),
}
_NIH_UNITS = {0: "nm", 1: "um", 2: "mm", 3: "cm", 6: "inch"}
_NIH_RENUMBERED, _NIH_SHIFT = 154, 5
"""From this version on, the units' numbers start here."""


def read(stack: Stack) -> Notes | None:
    page = stack.first
    if not (page.is_imagej and (fields := page.parent.imagej_metadata)):
        return None
    tables = np.reshape(fields.get("LUTs", ()), (-1, 3, 256))
    colours = [tags.ramp_colour(table) for table in tables] or [tags.palette_colour(page)]
    count = stack.shape[stack.axes.index("C")] if "C" in stack.axes else page.samplesperpixel
    ranges = np.reshape(fields.get("Ranges", ()), (-1, 2)).tolist()
    ranges = ranges if len(ranges) == count else [(fields.get("min"), fields.get("max"))] * count
    colours = colours if len(colours) == count else [None] * count
    channels = [Channel(None, c, _window(ends)) for c, ends in zip(colours, ranges, strict=True)]
    left = {phrase: any(map(fields.get, keys)) for phrase, keys in _UNREAD.items()}
    left["ImageJ's colour tables"] = len(tables) > 0 and (len(tables) != count or None in colours)
    shown = any(channel.colour or channel.window for channel in channels)
    steps = _steps(fields, page)
    origins = _origins(fields, steps if "Z" in stack.axes else steps | {"z": None})
    left["ImageJ's origin"] = any(fields.get(f"{a}origin") and a not in origins for a in "xyz")
    left["ImageJ's inverted y axis"] = bool(fields.get("inverty"))
    return Notes(steps, channels if shown else (), unread=unread.those(left), origins=origins)


def shaped(stack: Stack) -> Notes | None:
    """Programs pass tifffile either ImageJ's fields or those of OME, whatever it then writes."""
    if not stack.first.is_shaped:
        return None
    fields = json.loads(stack.first.shaped_description or "")
    steps = _steps(fields, stack.first)
    for axis in "zyx":
        name = f"PhysicalSize{axis.upper()}"
        steps[axis] = length(fields.get(name), fields.get(f"{name}Unit", "um")) or steps[axis]
    interval = duration(fields.get("TimeIncrement"), fields.get("TimeIncrementUnit", "s"))
    listed = fields.get("Channel")
    names = listed.get("Name") if isinstance(listed, dict) else None
    channels = [Channel(str(name)) for name in names] if isinstance(names, list) else ()
    return Notes(steps | {"t": interval or steps["t"]}, channels)


def nih(stack: Stack) -> Notes | None:
    if not (fields := stack.first.tags.valueof("NIHImageHeader")):
        return None
    number = fields["UnitsID"]
    is_shifted = fields["Version"] >= _NIH_RENUMBERED and number >= _NIH_SHIFT
    unit = _NIH_UNITS.get(number - _NIH_SHIFT * is_shifted, fields["XUnit"])
    width = length(1 / fields["XScale"], unit) if fields["XScale"] else None
    steps = {"t": fields["FrameInterval"]}
    if width:  # The other lengths are in its pixels.
        height, depth = fields["PixelAspectRatio"] or 1, fields["SliceSpacing"]
        steps |= {"z": width * depth, "y": width * height, "x": width}
    axis = "Z" if fields["SliceSpacing"] > 0 else "T" if steps["t"] > 0 else "Q"
    return Notes(steps, stack=stack.arranged(axis, (stack.count,)))


def _steps(fields: Mapping[str, Any], page: TiffPage) -> dict[str, float | None]:
    def unit_of(axis: str) -> str:
        written = str(fields.get(f"{axis}unit", fields.get("unit")))
        return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), written)

    sizes = {"z": fields.get("spacing"), **{axis: tags.pixel_size(page, axis) for axis in "yx"}}
    if not page.is_imagej and sizes["y"] == sizes["x"] == 1:
        sizes |= {"y": None, "x": None}  # tifffile's default.
    steps = {axis: length(size, unit_of(axis)) for axis, size in sizes.items()}
    is_bare = unit_of("x") in _PRINTERS_UNITS and sizes["z"] is None
    if is_bare and tags.is_for_print(steps["x"] or 0, unit_of("x")):
        steps = dict.fromkeys(steps)
    return steps | {"t": duration(fields.get("finterval"), fields.get("tunit", "s"))}


def _origins(fields: Mapping[str, Any], steps: Mapping[str, float | None]) -> dict[str, float]:
    """ImageJ's own origin is the pixel whose coordinate is zero."""
    found = {}
    for axis in "xyz":
        pixel, step = text.number(fields.get(f"{axis}origin", 0)), steps.get(axis)
        if pixel is not None and step and math.isfinite(pixel * step):
            found[axis] = 0 - pixel * step
    return found if found.keys() >= {"x", "y"} and not fields.get("inverty") else {}


def _window(ends: tuple[object, object]) -> tuple[float, float] | None:
    low, high = map(text.number, ends)
    return (low, high) if low is not None and high is not None and low < high else None
