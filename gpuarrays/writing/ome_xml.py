"""The part of OME-XML that a TIFF and a Zarr store of several images both have."""

import re
from xml.etree.ElementTree import Element, SubElement, tostring

from gpuarrays._util.printing import printable
from gpuarrays.writing.image import UNNAMED, Image

PIXEL_TYPES = {"bool": "bit", "float32": "float", "float64": "double"} | {
    f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32)
}
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def root() -> Element:
    return Element("OME", xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06")


def image(parent: Element, number: int, of: Image) -> Element:
    """Adds an ``Image``, whose ``Pixels`` are still without channels or data."""
    lengths = dict(zip(of.axes or "", of.array.shape, strict=True))
    name, spacing = of.description.name, of.description.spacing
    element = SubElement(parent, "Image", ID=f"Image:{number}")
    if name and name != UNNAMED:
        element.set("Name", name)
    SubElement(
        element,
        "Pixels",
        {f"Size{axis.upper()}": str(lengths.get(axis, 1)) for axis in "xyzct"}
        | {f"PhysicalSize{axis.upper()}": str(spacing[axis]) for axis in "xyz" if axis in spacing},
        ID=f"Pixels:{number}",
        DimensionOrder="XYZCT",
        Type=PIXEL_TYPES[of.dtype.name],
    )
    return element


def encoded(document: Element) -> bytes:
    """With the characters that XML forbids spelled out.

    It is UTF-8, since Bio-Formats garbles numbered characters, and then rejects a unit such as µm.
    """
    text = _NOT_IN_XML.sub(lambda found: printable(found[0]), tostring(document, "unicode"))
    declared = f'<?xml version="1.0" encoding="UTF-8"?>{text}'.replace("\r", "&#13;")
    return declared.encode()
