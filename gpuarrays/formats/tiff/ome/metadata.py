"""What OME-XML says about the meaning of an image's pixels."""

from dataclasses import replace
from xml.etree.ElementTree import Element

from tifffile import TiffPage

from gpuarrays.formats import text, units, xml
from gpuarrays.formats.tiff import dialect, tags
from gpuarrays.formats.tiff.ome.document import Document, entries_of
from gpuarrays.model import Calibration, Channel, Description, Level
from gpuarrays.model.axes import channel_count
from gpuarrays.model.ome import DISCRETE, PROPERTIES


def describe(document: Document, image: Element, page: TiffPage, level: Level) -> Description:
    """`page` is one of level 0. Its tags fill in for what the XML leaves out."""
    description, pixels = tags.describe(page, level), image.findall("Pixels")[0]
    calibrations = dict(description.calibrations)
    for axis in "zyx":
        name = f"PhysicalSize{axis.upper()}"
        if step := _quantity(pixels, name, units.MICROMETRES, "um"):
            calibrations[axis] = Calibration.micrometres(step)
        elif text.positive(pixels.get(name)):  # In "pixel", or another unit that is no length.
            calibrations.pop(axis, None)
    if step := _quantity(pixels, "TimeIncrement", units.SECONDS, "s"):
        calibrations["t"] = Calibration(step, "second")
    notes = document.annotations(image)
    own = {**description.properties, **_properties(document, image)}
    return replace(
        description,
        name=image.get("Name") or None,
        calibrations={axis: at for axis, at in calibrations.items() if axis in level.axes},
        channels=_channels(pixels, level, description.channels),
        properties=own | entries_of(notes, PROPERTIES),
        discrete=description.discrete or any(note.get("Namespace") == DISCRETE for note in notes),
    )


def _quantity(pixels: Element, name: str, known: dict[str, float], default: str) -> float | None:
    return units.quantity(pixels.get(name), pixels.get(f"{name}Unit", "").strip() or default, known)


def _channels(pixels: Element, level: Level, samples: tuple[Channel, ...]) -> tuple[Channel, ...]:
    """A ``Channel`` of RGB samples has one name for all three, so those keep their own."""
    listed = tuple(map(_channel, pixels.iterfind("Channel")))
    if len(listed) != channel_count(level.axes, level.shape):
        return samples
    if len(samples) != len(listed):
        return listed
    if len(listed) > 1 and not any(channel.name for channel in listed):
        return samples
    pairs = zip(listed, samples, strict=True)
    return tuple(replace(given, colour=given.colour or sample.colour) for given, sample in pairs)


def _channel(element: Element) -> Channel:
    name = element.get("Name") or element.get("Fluor") or None
    rgba = text.number(element.get("Color"))  # As one signed integer.
    return Channel(name, None if rgba is None else f"{int(rgba) >> 8 & 0xFFFFFF:06X}")


def _properties(document: Document, image: Element) -> dict[str, str]:
    fields = {
        "Creator": document.root.get("Creator"),
        "Name": image.get("Name"),
        "AcquisitionDate": xml.text_at(image, "AcquisitionDate"),
        "Description": xml.text_at(image, "Description"),
    }
    for settings in image.iterfind("ObjectiveSettings"):
        if (objective := document.objectives.get(settings.get("ID"))) is not None:
            fields |= {name: objective.get(name) for name in ("NominalMagnification", "LensNA")}
    pixels = image.findall("Pixels")[0].attrib
    stated = ("DimensionOrder", "PhysicalSize", "TimeIncrement", "SignificantBits")
    fields |= {name: value for name, value in pixels.items() if name.startswith(stated)}
    return dialect.prefixed("ome", fields)
