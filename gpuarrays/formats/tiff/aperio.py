"""Aperio SVS: a plain pyramid whose description holds the scanner's fields."""

from dataclasses import replace

from gpuarrays.formats import text
from gpuarrays.formats.tiff import generic, tags
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.model import Choice, Layout


def recognises(tiff: Tiff) -> bool:
    return tiff.is_aperio


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    layout = generic.read_layout(tiff, series)
    description = layout.description.properties.get("tiff.ImageDescription", "")
    fields = (field.partition("=") for field in description.split("|")[1:])
    properties = {f"aperio.{key.strip()}": value.strip() for key, equals, value in fields if equals}
    mpp = text.positive(properties.get("aperio.MPP"))
    described = tags.amended(layout.description, properties, {"y": mpp, "x": mpp})
    return replace(layout, format="svs", description=described)
