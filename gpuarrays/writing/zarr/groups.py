"""The groups above the images of a store: a bioformats2raw layout, or a plate."""

from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import SubElement

from gpuarrays.model import Channel, Plate
from gpuarrays.model.zarr import ATTRIBUTE, INDEX, LAYOUT, OME_XML, VERSION
from gpuarrays.writing import ome_xml
from gpuarrays.writing.collection import Collection
from gpuarrays.writing.options import Options
from gpuarrays.writing.zarr import ngff
from gpuarrays.writing.zarr.arrays import group_documents


def documents(
    collection: Collection, options: Options, extras: Mapping[str, Any]
) -> dict[str, Any]:
    """The metadata above the images' own, the root's last. A lone image is its own root."""
    zarr_format, members = options.zarr_format, collection.members
    # Bio-Formats, which reads only Zarr v2, would match the XML's first image to a photograph.
    is_misread = zarr_format == 2 and any(each.associated for each in members.values())
    has_none = is_misread or collection.plate or options.format == "array"
    described = {} if has_none else _xml(collection)
    if lone := members.get(""):
        is_read = described and zarr_format == 2 and lone.image.description.label is None
        return described | group_documents(INDEX, 2, {}) if is_read else {}
    groups = (
        _plate(collection, zarr_format, collection.plate)
        if collection.plate
        else _series(collection)
    )
    *inner, (_, root) = (
        (path, ngff.nested(options.format, ome) if ome else {}) for path, ome in groups.items()
    )
    documents: dict[str, Any] = dict(described)
    for path, attributes in inner:
        documents |= group_documents(path, zarr_format, attributes)
    own = {"version": VERSION, **extras} | (
        {"series": collection.first} if collection.first else {}
    )
    return documents | group_documents("", zarr_format, root | {ATTRIBUTE: own})


def _series(collection: Collection) -> dict[str, Any]:
    return {INDEX: {"series": list(collection.members)}, "": {LAYOUT: 3}}


def _plate(collection: Collection, zarr_format: int, plate: Plate) -> dict[str, Any]:
    version = {"version": "0.4"} if zarr_format == 2 else {}
    wells: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for path in collection.members:
        row, column, name = path.split("/")
        taken = (
            {"acquisition": collection.acquisitions[path]}
            if path in collection.acquisitions
            else {}
        )
        wells.setdefault((row, column), []).append({"path": name} | taken)
    rows, columns = (
        list(dict.fromkeys([*filter(str.isalnum, listed), *(well[n] for well in wells)]))
        for n, listed in enumerate((plate.rows, plate.columns))
    )
    described = version | {
        "rows": [{"name": name} for name in rows],
        "columns": [{"name": name} for name in columns],
        "wells": [
            {"path": f"{r}/{c}", "rowIndex": rows.index(r), "columnIndex": columns.index(c)}
            for r, c in wells
        ],
        "field_count": max(map(len, wells.values())),
    }
    if numbers := sorted({*collection.acquisitions.values()}):
        described["acquisitions"] = [{"id": number} for number in numbers]
    return (
        {f"{r}/{c}": {"well": version | {"images": found}} for (r, c), found in wells.items()}
        | {row: {} for row, _ in wells}
        | {"": {"plate": described}}
    )


def _xml(collection: Collection) -> dict[str, bytes]:
    """Bio-Formats takes pixel sizes only from here, and napari finds the images through it.

    It has no name for some dtypes.
    """
    root = ome_xml.root()
    for number, contents in enumerate(collection.members.values()):
        if contents.image.dtype.name not in ome_xml.PIXEL_TYPES:
            return {}
        (pixels,) = ome_xml.image(root, number, contents.image)
        channels = contents.image.description.channels or [Channel()] * int(pixels.attrib["SizeC"])
        for n, channel in enumerate(channels):
            named = {"Name": channel.name} if channel.name else {}
            SubElement(pixels, "Channel", named, ID=f"Channel:{number}:{n}", SamplesPerPixel="1")
        SubElement(pixels, "MetadataOnly")
    return {f"{INDEX}/{OME_XML}": ome_xml.encoded(root)}
