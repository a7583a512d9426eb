"""What OME-XML says about the meaning of an image's pixels."""

import math
import unicodedata
from dataclasses import replace
from xml.etree.ElementTree import Element

from tifffile import TiffPage

from gpuarrays.formats import text, xml
from gpuarrays.formats.tiff import dialect, tags
from gpuarrays.model import Calibration, Channel, Description, Level
from gpuarrays.model.axes import channel_count

# Bio-Formats writes a question mark for the micro sign where its locale has none.
_MICRO = ("\N{GREEK SMALL LETTER MU}", "u", "?", "\N{REPLACEMENT CHARACTER}", "\xc2\u03bc")
_PREFIXES = {"p": -12, "n": -9, **dict.fromkeys(_MICRO, -6), "m": -3, "c": -2, "d": -1, "": 0}
_MICROMETRES = {
    **{f"{prefix}m": 10.0 ** (power + 6) for prefix, power in _PREFIXES.items()},
    **dict.fromkeys(("micron", "microns", "micrometer", "micrometre"), 1.0),
    "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}": 1e-4,
    "in": 25_400.0,
}
_SECONDS = {
    **{f"{prefix}s": 10.0**power for prefix, power in _PREFIXES.items()},
    "min": 60.0,
    "h": 3_600.0,
    "d": 86_400.0,
}


def describe(root: Element, image: Element, page: TiffPage, level: Level) -> Description:
    """`page` is one of level 0. Its tags fill in for what the XML leaves out."""
    description, pixels = tags.describe(page, level), image.findall("Pixels")[0]
    calibrations = dict(description.calibrations)
    for axis in "zyx":
        name = f"PhysicalSize{axis.upper()}"
        if step := _quantity(pixels, name, _MICROMETRES, "um"):
            calibrations[axis] = Calibration.micrometres(step)
        elif text.positive(pixels.get(name)):  # In "pixel", or another unit that is no length.
            calibrations.pop(axis, None)
    if step := _quantity(pixels, "TimeIncrement", _SECONDS, "s"):
        calibrations["t"] = Calibration(step, "second")
    return replace(
        description,
        name=image.get("Name") or None,
        calibrations={axis: at for axis, at in calibrations.items() if axis in level.axes},
        channels=_channels(pixels, level, description.channels),
        properties={**description.properties, **_properties(root, image)},
    )


def _quantity(pixels: Element, name: str, units: dict[str, float], default: str) -> float | None:
    # Unicode has two micro signs, and two for the angstrom.
    unit = unicodedata.normalize("NFKC", pixels.get(f"{name}Unit", "")).strip() or default
    value = (text.positive(pixels.get(name)) or 0) * units.get(unit, 0)
    return value if 0 < value < math.inf else None


def _channels(pixels: Element, level: Level, samples: tuple[Channel, ...]) -> tuple[Channel, ...]:
    """A ``Channel`` of RGB samples has one name for all three, so those keep their own."""
    listed = tuple(map(_channel, pixels.iterfind("Channel")))
    if len(listed) != channel_count(level.axes, level.shape):
        return samples
    return listed if any(channel.name for channel in listed) else samples or listed


def _channel(element: Element) -> Channel:
    name = element.get("Name") or element.get("Fluor") or None
    rgba = text.number(element.get("Color"))  # As one signed integer.
    return Channel(name, None if rgba is None else f"{int(rgba) >> 8 & 0xFFFFFF:06X}")


def _properties(root: Element, image: Element) -> dict[str, str]:
    fields = {
        "Creator": root.get("Creator"),
        "Name": image.get("Name"),
        "AcquisitionDate": xml.text_at(image, "AcquisitionDate"),
        "Description": xml.text_at(image, "Description"),
    }
    used = {settings.get("ID") for settings in image.iterfind("ObjectiveSettings")}
    for objective in root.iterfind("Instrument/Objective"):
        if objective.get("ID") in used:
            fields |= {name: objective.get(name) for name in ("NominalMagnification", "LensNA")}
    pixels = image.findall("Pixels")[0].attrib
    stated = ("DimensionOrder", "PhysicalSize", "TimeIncrement", "SignificantBits")
    fields |= {name: value for name, value in pixels.items() if name.startswith(stated)}
    return dialect.prefixed("ome", fields)
