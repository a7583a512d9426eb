"""`to_tiff`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gpuarrays.errors import ArgumentError
from gpuarrays.slide import Slide
from gpuarrays.writing.halve import Method
from gpuarrays.writing.request import Request, store_at
from gpuarrays.writing.tiff.container import Tiff


def to_tiff(
    image: Slide | Any,
    destination: str | os.PathLike[str],
    *,
    codec: Literal["copy", "jpeg", "deflate", "zstd"] | None = None,
    quality: int = 90,
    axes: str | None = None,
    mpp: float | Sequence[float] | None = None,
    channels: Sequence[str | Mapping[str, Any]] | None = None,
    associated: bool | Sequence[str] = False,
    properties: bool = False,
    chunks: int | None = None,
    levels: int | None = None,
    downsample: Method | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Compute an image and write it as a tiled, pyramidal OME-TIFF, which QuPath and Fiji open.

    Each block of the input is computed once, and is halved and encoded on its device. The file
    appears only when it is whole. After a kill or a failure, the same call resumes if the pixels
    are provably the same, and else starts again. At the end, a warning on the ``gpuarrays`` logger
    names whatever of a slide was left out.

    Parameters
    ----------
    image
        A slide, whose level 0 and metadata are written; a DataArray, which counts as a slide; or a
        dask, CuPy or NumPy array. A slide that was opened without ``series`` brings all the images
        of its file, unless you pass `axes`, `mpp` or `channels`, which describe one.
    destination
        A file such as "NAME.ome.tif", beside which workers have to be able to write, or an fsspec
        URL.
    codec
        By default nothing is lost: a scanner's JPEG or JPEG 2000 tiles are copied into level 0, and
        other pixels are compressed with "deflate". "jpeg" encodes 8-bit pixels anew. "copy" fails
        if the tiles cannot be copied. "deflate" and "zstd" are lossless at every level.
    quality
        Of new JPEG, from 1 to 100, as in libjpeg. The coarser levels of copied tiles may get less,
        to keep the file small.
    axes
        A letter of "tczyx" for each of the image's axes, such as "yxc". By default a slide's own,
        or "yx" for two dimensions.
    mpp
        Micrometres per pixel, as one number, (x, y) or (x, y, z). By default a slide's own.
    channels
        For each channel a name, or a dict with "name" and "color" (such as "FF00FF"). By default a
        slide's own. The image is stored as RGB if they are "red", "green" and "blue", or if it has
        three unnamed channels along its last axis.
    associated
        True, or their names, to keep a slide's label, macro and thumbnail photographs. They can
        show patient details, as DICOM attributes can, which only True keeps.
    properties
        True keeps all of a slide's properties, and its name. They can name a patient, so by default
        only those that are known to be technical are kept.
    chunks
        The edge of a tile in pixels, a multiple of 16. By default 512. Copied tiles keep their
        size, so passing this turns copying off.
    levels
        How many to write. By default, until the coarsest is 512 pixels or less.
    downsample
        How each level is made from the 2 x 2 pixels of the one before: their "mean", or their
        commonest value, "mode". The default is "mode" for labels, booleans and 32-bit integers, and
        else "mean".
    overwrite
        Replace a destination that is an OME-TIFF, once the new file is whole, and discard an
        unfinished conversion that this one cannot resume.
    storage_options
        For a URL, the arguments of its fsspec file system.

    Examples
    --------
    >>> ga.to_tiff(slide, "scan.ome.tif")
    >>> ga.to_tiff(slide.with_pixels(normalised), "normalised.ome.tif", codec="jpeg")
    """
    if isinstance(image, str | os.PathLike):
        raise ArgumentError("the image comes first, as in ga.to_tiff(ga.open(path), destination)")
    request = Request(
        axes=axes,
        mpp=mpp,
        channels=channels,
        associated=associated,
        properties=properties,
        codec=codec,
        quality=quality,
        chunks=chunks,
        levels=levels,
        downsample=downsample,
        overwrite=overwrite,
        container=Tiff,
    )
    store, every = (
        store_at(destination, storage_options),
        all(v is None for v in (axes, mpp, channels)),
    )
    request.conversion(image, store, every_series=every).run_and_log()
