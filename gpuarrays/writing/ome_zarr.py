"""`to_zarr`: from its arguments to a conversion."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuarrays.errors import ArgumentError
from gpuarrays.slide import Slide
from gpuarrays.storage.location import locate
from gpuarrays.writing.conversion import Conversion
from gpuarrays.writing.folder import Folder
from gpuarrays.writing.image import as_image, as_label, associated_images
from gpuarrays.writing.labels import labelled_image
from gpuarrays.writing.options import CodecName, Format, Options
from gpuarrays.writing.output import Contents
from gpuarrays.writing.remote import Remote
from gpuarrays.writing.store import Store


def to_zarr(
    image: Slide | Any,
    destination: str | os.PathLike[str],
    *,
    axes: str | None = None,
    mpp: float | Sequence[float] | None = None,
    channels: Sequence[str | Mapping[str, Any]] | None = None,
    labels: Mapping[str, Any] | None = None,
    associated: bool | Sequence[str] = False,
    format: Format | None = None,
    codec: CodecName | None = None,
    chunks: int | None = None,
    shards: str | None = None,
    levels: int | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Compute an image and write it, with coarser levels, as OME-Zarr.

    Each block of the input is computed once, and is halved and compressed on its device. The
    destination appears only when it is whole. After a kill or a failure, the same call resumes.

    Parameters
    ----------
    image
        A slide, whose level 0 and metadata are written, or a dask, CuPy or NumPy array.
    destination
        A folder, which workers have to see at the same path, or an fsspec URL. In
        ``IMAGE/labels/NAME``, the array is added to an OME-Zarr image as a label image.
    axes
        A letter of "tczyx" for each of the image's axes, such as "yxc". They are stored in the
        order t, c, z, y, x. By default a slide's own, or "yx" for two dimensions.
    mpp
        Micrometres per pixel, as one number, (x, y) or (x, y, z). By default a slide's own.
    channels
        For each channel a name, or a dict with any of "name", "color" (such as "FF00FF") and
        "window" (start, end). By default a slide's own.
    labels
        Integer or boolean arrays by name. Each has the image's axes, or those without c, or y and
        x alone. By default a slide's own.
    associated
        True, or their names, to keep a slide's label, macro and thumbnail photographs. They can
        show patient details.
    format
        "0.5" (the default) for sharded OME-Zarr, "0.4" for viewers that need Zarr v2, or "array"
        for one Zarr v3 array of any rank, with its axes left in their order.
    codec
        "zstd" (the default), "gzip" or "none". Format "0.4" also has "zlib", its default. "copy"
        keeps a slide's JPEG tiles, which only zarr-python with gpuarrays installed can read.
    chunks
        The edge of a chunk in pixels. By default 512.
    shards
        The most that a shard holds before compression. By default "256 MiB" on a large GPU, and
        "48 MiB" on the CPU.
    levels
        How many to write. By default, until the coarsest is 512 pixels or less.
    overwrite
        Replace a destination that holds Zarr, once the new image is whole, and discard an
        unfinished conversion that this one cannot resume.
    storage_options
        For a URL, the arguments of its fsspec file system.

    Examples
    --------
    >>> ga.to_zarr(slide, "scan.ome.zarr")
    >>> ga.to_zarr(nuclei, "scan.ome.zarr/labels/nuclei")
    >>> ga.to_zarr(smooth, "s3://bucket/smooth.ome.zarr", axes="yxc", mpp=slide.mpp)
    """
    store = store_at(destination, storage_options)
    found = labelled_image(store)
    options = Options.of(format or (found[1] if found else "0.5"), codec, chunks, levels, shards)
    if not found:
        contents = contents_of(image, options, axes, mpp, channels, labels, associated)
        return Conversion(contents, options, store, overwrite).run()

    layout, version = found
    if options.format != version or any(v is not None for v in (mpp, channels, labels, levels)):
        raise ArgumentError(
            f"a label image takes its format ({version}), levels and pixel size from its image, "
            "and has no channels or labels"
        )
    base = layout.levels[0]
    label = as_label(store.name, image, base.axes, base.shape, layout.description, axes)
    options = replace(options.lossless, levels=len(layout.levels))
    contents = Contents(store.name, label, axes=base.axes)
    return Conversion(contents, options, store, overwrite, adds_label=True).run()


def store_at(
    destination: str | os.PathLike[str], options: Mapping[str, Any] | None = None
) -> Store:
    place = locate(destination, options)
    return Folder(place) if isinstance(place, Path) else Remote(place)


def contents_of(
    value: Any,
    options: Options,
    axes: str | None = None,
    mpp: Any = None,
    channels: Any = None,
    labels: Mapping[str, Any] | None = None,
    associated: bool | Sequence[str] = False,
) -> Contents:
    image = as_image(value, axes, mpp, channels, ome=options.format != "array")
    others = associated_images(value, associated)
    if options.format == "array":
        if labels or others:
            raise ArgumentError("a plain array has no place for labels or associated images")
        return Contents("image", image)
    if labels is None:
        labels = value.labels if isinstance(value, Slide) else {}
    if not isinstance(labels, Mapping):
        raise ArgumentError("labels must map names to arrays, as in {'nuclei': array}")
    like = image.axes or "", image.array.shape, image.description
    return Contents("image", image, {n: as_label(n, v, *like) for n, v in labels.items()}, others)
