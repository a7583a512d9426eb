"""An image as the arguments of a napari layer. napari itself is never imported."""

import math
from pathlib import PurePosixPath
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from gpuarrays.graph import to_numpy, with_chunks
from gpuarrays.graph.find_source import source_of
from gpuarrays.model import Channel
from gpuarrays.slide.preview import colours
from gpuarrays.slide.slide import Slide
from gpuarrays.viewer import still
from gpuarrays.viewer.image import Image

_CHUNK_EDGE = 1024
_SAMPLE_EDGE = 1024
_REMEDY = (
    "napari reads the whole of the coarsest level. Give it a part of the image, or a pyramid, "
    "such as to_zarr writes"
)


def to_napari(
    image: Any,
    *,
    mpp: float | tuple[float, float] | None = None,
    axes: str | None = None,
    limit: int | str = "1 GiB",
) -> dict[str, Any]:
    """The keyword arguments of napari's ``add_image``, or of ``add_labels`` for a label image.

    "data" holds the levels, lazily, in small NumPy blocks. The rest gives the scale, and each
    channel's name, colour and contrast limits. Limits that the file lacks are found now, from one
    plane of the coarsest level.

    Parameters
    ----------
    image
        A slide; a dask, CuPy or NumPy array; or a list of levels, finest first.
    mpp
        Micrometres per pixel, or (x, y). A slide has its own.
    axes
        A letter for each axis of an array, such as "czyx", if the guess from its shape is wrong.
    limit
        The bytes that a plane of the coarsest level may take to compute, such as "20 GiB". napari
        reads that whole, so beyond this `ArgumentError` is raised.

    Examples
    --------
    >>> napari.Viewer().add_image(**ga.to_napari(slide))
    """
    found = Image.of(image, axes, mpp)
    picked = [0, 1, 2] if found.rgb else list(range(len(found.channels)))
    width, height = found.size(last := len(found.levels) - 1)
    step = math.ceil(max(width, height) / _SAMPLE_EDGE)
    sample = found.cutout(last, range(height), range(width), step, still.plane(None, found), picked)
    still.require_within(limit, [sample], _REMEDY)

    levels = [_level(level, found) for level in found.levels]
    spacing = dict(image.spacing) if isinstance(image, Slide) and found.mpp else {}
    spacing |= zip("xy", found.mpp or (), strict=False)
    kept = [*(axis for axis, _ in found.stack), "y", "x"]
    layer = {
        "data": levels if last else levels[0],
        "multiscale": bool(last),
        "name": PurePosixPath(image.path).name if isinstance(image, Slide) else None,
        "scale": tuple(spacing.get(axis) or 1.0 for axis in kept),
        "units": tuple("micrometer" if spacing.get(axis) else "pixel" for axis in kept),
        "axis_labels": tuple(kept),
    }
    if found.discrete and len(picked) == 1:
        return layer

    channels = [found.channels[n] for n in picked]
    stated = all(channel.window for channel in channels)
    pixels = np.empty((0, 0, len(picked))) if stated else np.asarray(sample.pixels())
    windows = colours.windows_of(pixels, channels, rgb=found.rgb)
    if found.rgb or len(channels) == 1:
        low, high = zip(*windows, strict=True)
        return layer | {"rgb": found.rgb, "contrast_limits": (min(low), max(high))}
    return layer | {
        "rgb": False,
        "channel_axis": 0,
        "name": [channel.name for channel in channels],
        "colormap": list(map(_colormap, channels)),
        "contrast_limits": windows,
        "visible": [channel.active for channel in channels],
    }


def _level(array: Any, image: Image) -> Any:
    """With y and x last, before only RGB. Other channels come first, and a lone one is dropped."""
    axes = image.axes
    if isinstance(array, da.Array) and (source := source_of(array)):
        chunks = [
            edge * math.ceil(_CHUNK_EDGE / edge) if axis in "yx" else edge
            for axis, edge in zip(axes, source.native_chunks, strict=True)
        ]
        if image.rgb:
            chunks[axes.index("c")] = -1
        array = with_chunks(array, normalize_chunks(tuple(chunks), array.shape))
    array = to_numpy(array)
    order = [n for n, axis in enumerate(axes) if axis not in "yxc"]
    order += axes.index("y"), axes.index("x")
    if "c" in axes:
        order.insert(len(order) if image.rgb else 0, axes.index("c"))
    if order != sorted(order):
        array = array.transpose(order)
    return array[0] if "c" in axes and len(image.channels) == 1 else array


def _colormap(channel: Channel) -> dict[str, Any]:
    ends = [[0, 0, 0, 1], [*colours.rgb_of(channel).tolist(), 1]]
    return {"name": f"#{channel.colour}", "colors": ends}
