"""Adds a label image to an OME-Zarr image that exists."""

from gpuarrays import reader
from gpuarrays.model import Layout
from gpuarrays.model.zarr import LABELS
from gpuarrays.storage.location import identify
from gpuarrays.writing import ngff
from gpuarrays.writing.arrays import group_documents
from gpuarrays.writing.store import Store


def labelled_image(destination: Store) -> tuple[Layout, str] | None:
    """If the destination is IMAGE/labels/NAME, that image and the format to write."""
    if destination.parent.name != LABELS:
        return None
    image = destination.parent.parent
    attributes = image.attributes()
    if "multiscales" not in attributes and "multiscales" not in attributes.get("ome", ()):
        return None
    file = identify(image.place)
    return reader.layout_of(file, 0), "0.5" if file.member == "zarr.json" else "0.4"


def register(label: Store, zarr_format: int) -> None:
    """Add a finished label image to the list, and keep whatever else the group says."""
    attributes = label.parent.attributes()
    listing = attributes.pop("ome", {})
    # Some writers leave the list of version 0.5 where it was in 0.4.
    names = [*attributes.pop(LABELS, ()), *listing.get(LABELS, ()), label.name]
    attributes |= ngff.nested(zarr_format, listing | {LABELS: list(dict.fromkeys(names))})
    label.parent.write_json(group_documents("", zarr_format, attributes))
    label.parent.sync()
