"""`to_zarr`: from a slide or an array to a multiscale OME-Zarr image."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError, DestinationExistsError
from gpuarrays.graph import files_behind, with_chunks
from gpuarrays.graph.arguments import as_array
from gpuarrays.model import ngff
from gpuarrays.slide import Slide
from gpuarrays.writing.publish import staged_folder, write_file
from gpuarrays.writing.pyramid import plan_levels, write_levels
from gpuarrays.writing.shards import ShardedArray


def to_zarr(
    image: Slide | Any,
    destination: str | os.PathLike[str],
    *,
    axes: str | None = None,
    mpp: float | Sequence[float] | None = None,
    overwrite: bool = False,
) -> None:
    """Compute an image and write it, with coarser levels, as sharded OME-Zarr 0.5.

    Each block of the input is computed once. The destination appears only when it is complete.

    Parameters
    ----------
    image
        A slide, whose level 0 is written, or a dask, CuPy or NumPy array.
    destination
        A folder, which workers have to see at the same path.
    axes
        A letter of "tczyx" for each of the image's axes, such as "yxc". They are stored in the
        order t, c, z, y, x. By default a slide's own, or "yx" for two dimensions.
    mpp
        Micrometres per pixel, as one number or (x, y). By default a slide's own.
    overwrite
        Replace a destination that holds Zarr, once the new image is complete.

    Examples
    --------
    >>> ga.to_zarr(slide, "scan.ome.zarr")
    >>> ga.to_zarr(smooth, "smooth.ome.zarr", axes="yxc", mpp=slide.mpp)
    """
    if "://" in os.fspath(destination):
        raise ArgumentError("the destination must be a local folder, not a URL")
    folder = Path(destination).expanduser().resolve()
    names = None
    if isinstance(image, Slide):
        names = image.channel_names if axes in (None, image.axes) else None
        axes, mpp = axes or image.axes, image.mpp if mpp is None else mpp
        image = image[0]
    array = _lazy(image)
    axes = _checked_axes(axes, array.ndim)
    spacing = _spacing(mpp)
    if inside := [path for path in files_behind(array) if Path(path).is_relative_to(folder)]:
        raise DestinationExistsError(f"{folder} holds {inside[0]}, which is being read")
    order = [axes.index(axis) for axis in ngff.AXIS_TYPES if axis in axes]
    stored = "".join(axes[index] for index in order)

    with staged_folder(folder, overwrite=overwrite) as staging:
        shape = tuple(array.shape[index] for index in order)
        levels = plan_levels(staging, stored, shape, array.dtype.newbyteorder("="))
        for level in levels:
            for shard_folder in level.shard_folders():
                shard_folder.mkdir(parents=True)
        blocks = with_chunks(array, tuple(levels[0].shard[stored.index(axis)] for axis in axes))
        extremes = write_levels(blocks.transpose(order), levels)

        # Metadata comes last: until it is there, no reader takes the folder for an image.
        channels = _channels(levels[0], names, extremes)
        ome = ngff.image_metadata(stored, spacing, len(levels), channels)
        for level in levels:
            _write_metadata(level.folder, level.metadata())
        _write_metadata(
            staging, {"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}}
        )


def _lazy(image: Any) -> da.Array:
    array = as_array(image)
    if array.dtype.kind == "c" or array.dtype.itemsize > 8:
        raise ArgumentError(f"an image cannot hold {array.dtype}; write abs(x) or x.real")
    if not array.size:
        raise ArgumentError(f"an image of shape {array.shape} has no pixels")
    return array if isinstance(array, da.Array) else da.from_array(array, -1, name=False)


def _checked_axes(axes: str | None, ndim: int) -> str:
    if axes is None and ndim == 2:
        return "yx"
    letters = set(axes or "")
    if not axes or not len(axes) == len(letters) == ndim or not {*"yx"} <= letters <= {*"tczyx"}:
        raise ArgumentError(
            f"axes must name each of the {ndim} dimensions with its own letter of 'tczyx', "
            f"y and x among them, such as 'yxc'; not {axes!r}"
        )
    return axes


def _spacing(mpp: Any) -> dict[str, float]:
    if mpp is None:
        return {}
    try:
        x, y = map(float, np.broadcast_to(mpp, 2))
    except (ValueError, TypeError):
        x = y = math.nan
    if not (0 < x < math.inf and 0 < y < math.inf):
        raise ArgumentError(f"mpp must be a positive number, or two as (x, y), not {mpp!r}")
    return {"x": x, "y": y}


def _channels(
    level: ShardedArray, names: Sequence[str] | None, extremes: NDArray[np.float64]
) -> list[ngff.Channel]:
    """8-bit images show their whole range. Others show what the coarsest level holds."""
    planes = np.moveaxis(extremes, level.axes.index("c"), 0) if "c" in level.axes else [extremes]
    channels = []
    for index, values in enumerate(planes):
        low, high = float(values[..., 0].min()), float(values[..., 1].max())
        window = (low, high) if low < high else (0.0, 1.0) if low > high else (low, low + 1)
        limits = window
        if level.dtype.kind in "iu":
            limits = (np.iinfo(level.dtype).min, np.iinfo(level.dtype).max)
        name = names[index] if names else f"channel {index}"
        channels.append(ngff.Channel(name, limits, limits if level.dtype.itemsize == 1 else window))
    return channels


def _write_metadata(folder: Path, metadata: Mapping[str, Any]) -> None:
    write_file(folder / "zarr.json", [json.dumps(metadata, indent=2).encode()])
