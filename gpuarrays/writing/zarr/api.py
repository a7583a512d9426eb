"""`to_zarr`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from gpuarrays.errors import ArgumentError
from gpuarrays.slide import Slide
from gpuarrays.writing.halve import Method
from gpuarrays.writing.options import CodecName, Format
from gpuarrays.writing.request import Request, container_named, store_at
from gpuarrays.writing.zarr.ozx import Ozx


def to_zarr(
    image: Slide | Any,
    destination: str | os.PathLike[str],
    *,
    axes: str | None = None,
    mpp: float | Sequence[float] | None = None,
    channels: Sequence[str | Mapping[str, Any]] | None = None,
    labels: Mapping[str, Any] | None = None,
    associated: bool | Sequence[str] = False,
    properties: bool = False,
    format: Format | None = None,
    codec: CodecName | None = None,
    chunks: int | Sequence[int] | Mapping[str, int] | None = None,
    shards: str | None = None,
    levels: int | None = None,
    downsample: Method | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Compute an image and write it, with coarser levels, as OME-Zarr.

    Each block of the input is computed once, and is halved and compressed on its device. The
    destination appears only when it is whole. After a kill or a failure, the same call resumes
    if the pixels are provably the same, and else starts again. At the end, a warning on the
    ``gpuarrays`` logger names whatever of a slide was left out.

    Parameters
    ----------
    image
        A slide, whose level 0 and metadata are written; a DataArray, which counts as a slide; or a
        dask, CuPy or NumPy array. A slide is one series;
        ``gpuarrays convert`` writes all those of a file.
    destination
        A folder, which workers have to see at the same path, or an fsspec URL. A name that ends
        in ".ozx" gives one zip file in place of a folder. In ``IMAGE/labels/NAME``, the array is
        added to an OME-Zarr image as a label image.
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
        show patient details, as DICOM attributes can, which only True keeps.
    properties
        True keeps all of a slide's properties, and its name. They can name a patient, so by default
        only those that are known to be technical are kept.
    format
        "0.5" (the default) for sharded OME-Zarr, "0.4" for viewers that need Zarr v2, "0.6"
        to keep the direction of a turned or flipped volume, or "array" for one Zarr v3 array of any
        rank, with its axes left in their order.
    codec
        "zstd" (the default), "gzip" or "none". Format "0.4" also has "zlib" and "blosc", its
        default. "copy" keeps a slide's JPEG tiles, which only zarr-python with gpuarrays installed
        can read.
    chunks
        The edge of a chunk, which for a volume counts along z too; a size for each of the image's
        axes, in their order; or sizes by letter, such as ``{"z": 16}``. By default a chunk is 512
        pixels of one plane, or 1,024 for format "0.4". A volume's has 64 planes, and up to 1 MiB.
    shards
        The most that a shard holds before compression. By default "256 MiB" on a large GPU, and
        "48 MiB" on the CPU.
    levels
        How many to write. By default, until the coarsest is at most 512 pixels, or a volume 256.
    downsample
        How each pixel is made from those under it in the level before: their "mean", or their
        commonest value, "mode". The default is "mode" for labels, booleans and integers of 32 bits
        or more, and else "mean". Levels halve y and x, or a volume's finest axes among z, y and x.
    overwrite
        Replace a destination that holds Zarr, once the new image is whole, and discard an
        unfinished conversion that this one cannot resume.
    storage_options
        For a URL, the arguments of its fsspec file system.

    Examples
    --------
    >>> ga.to_zarr(slide, "scan.ome.zarr")
    >>> ga.to_zarr(nuclei, "scan.ome.zarr/labels/nuclei")
    >>> ga.to_zarr(slide.with_pixels(smooth), "s3://bucket/smooth.ome.zarr")
    """
    if isinstance(image, str | os.PathLike):
        raise ArgumentError("the image comes first, as in ga.to_zarr(ga.open(path), destination)")
    store = store_at(destination, storage_options)
    request = Request(
        axes=axes,
        mpp=mpp,
        channels=channels,
        labels=labels,
        associated=associated,
        properties=properties,
        format=format,
        codec=codec,
        chunks=chunks,
        shards=shards,
        levels=levels,
        downsample=downsample,
        overwrite=overwrite,
        container=Ozx if container_named(store.name) is Ozx else Request.container,
    )
    request.conversion(image, store).run_and_log()
