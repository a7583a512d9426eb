"""Adds a label image to an OME-Zarr image that exists."""

import warnings
from typing import Any

from gpuarrays import reader
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Layout, Url
from gpuarrays.model.zarr import ATTRIBUTE, LABELS, ROOT_FILES
from gpuarrays.storage.location import explained, identify
from gpuarrays.writing import staging
from gpuarrays.writing.options import Format, Options
from gpuarrays.writing.store import Store, parsed
from gpuarrays.writing.zarr import ngff
from gpuarrays.writing.zarr.arrays import group_documents


def labelled_image(destination: Store) -> tuple[Layout, Format] | None:
    """If the destination is IMAGE/labels/NAME, that image and its format."""
    if destination.parent.name != LABELS:
        return None
    image = destination.parent.parent
    if not image.root():
        if image.name.lower().endswith((".ozx", ".zip")):
            raise ArgumentError(
                f"nothing can be added to a zip file, such as {image}. Write the image with its "
                "labels, as in ga.to_zarr(slide, 'new.ozx', labels={'nuclei': nuclei})"
            )
        if image.name.lower().endswith(".zarr"):
            raise ArgumentError(f"there is no image at {image} to add labels to; write it first")
        return None
    file, series = reader.current(identify(image.place), None)
    layout = reader.layout_of(file, series)
    if layout.format == "zarr":
        raise ArgumentError(f"{image} is a plain array, which has no place for labels")
    if layout.group:
        raise ArgumentError(
            f"labels belong under their image, as in {image / layout.group}/{LABELS}"
        )
    if layout.format.startswith("ome-zarr 0.6"):
        return layout, "0.6"
    return layout, "0.5" if file.member == "zarr.json" else "0.4"


def register(label: Store, options: Options) -> None:
    """Add a finished label image to the list, and keep whatever else the group says.

    Another writer may put back an older list. So each also adds the finished label images of the
    others, and looks again after it has written.
    """
    group = label.parent
    while True:
        attributes = group.attributes()
        listing = attributes.pop("ome", {})
        # Some writers leave the list of version 0.5 where it was in 0.4.
        names = [*attributes.pop(LABELS, ()), *listing.get(LABELS, ())]
        unlisted = (
            n
            for n in sorted({*group.names()} - {*names, *ROOT_FILES})
            if not n.endswith(staging.SUFFIX)
        )
        if not (added := [name for name in unlisted if ATTRIBUTE in (group / name).attributes()]):
            break
        listing |= {LABELS: [*dict.fromkeys(names + added)]}
        attributes |= ngff.nested(options.format, listing)
        group.write_json(group_documents("", options.zarr_format, attributes))
        group.sync([""])
    _consolidate_again(group.parent)


def _consolidate_again(image: Store) -> None:
    """If the image keeps a copy of all its metadata at its root, zarr-python reads only that."""
    import zarr

    v2, v3 = map(parsed, image.read([".zmetadata", "zarr.json"]))
    if v2 or v3.get("consolidated_metadata"):
        store: Any = image.place
        if isinstance(store, Url):
            store = zarr.storage.FsspecStore.from_url(store.text, dict(store.options))
        with explained(image.place, "write to"), warnings.catch_warnings(action="ignore"):
            zarr.consolidate_metadata(store)
