"""An image as the arguments of a napari layer, and the reader in `napari.yaml`.

napari itself is never imported.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from gpuarrays._util.printing import printable
from gpuarrays.errors import GPUArraysError
from gpuarrays.graph import to_numpy, with_chunks
from gpuarrays.graph.find_source import source_of
from gpuarrays.model import Calibration, Channel
from gpuarrays.slide import opening
from gpuarrays.slide.metadata import measured
from gpuarrays.slide.preview import colours
from gpuarrays.slide.slide import Slide
from gpuarrays.viewer import still
from gpuarrays.viewer.image import Image

_log = logging.getLogger("gpuarrays")

_CHUNK_EDGE = 1024
_SAMPLE_EDGE = 1024
_REMEDY = (
    "napari reads the whole of the coarsest level. Give it a part of the image, or a pyramid, "
    "such as to_zarr writes"
)


def to_napari(
    image: Any,
    *,
    mpp: float | Sequence[float] | None = None,
    axes: str | None = None,
    limit: int | str = "1 GiB",
) -> dict[str, Any]:
    """The keyword arguments of napari's ``add_image``, or of ``add_labels`` for a label image.

    "data" holds the levels, lazily, in small NumPy blocks. The rest gives the steps and the origin,
    in micrometres and seconds, and each channel's name, colour and contrast limits. Limits that the
    file lacks are found now, from one plane of the coarsest level.

    Parameters
    ----------
    image
        A slide; a DataArray; a dask, CuPy or NumPy array; or a list of levels, finest first.
    mpp
        Micrometres per pixel, as one number, (x, y) or (x, y, z). A slide has its own.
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
    kept = [*(axis for axis, _ in found.stack), "y", "x"]
    placed = [_placed(axis, found.calibrations.get(axis, Calibration())) for axis in kept]
    layer = {
        "data": levels if last else levels[0],
        "multiscale": bool(last),
        "name": PurePosixPath(image.path).name or None if isinstance(image, Slide) else None,
        "scale": tuple(at.step for at in placed),
        "translate": tuple(at.origin for at in placed),
        "units": tuple(at.unit for at in placed),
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


def get_reader(path: str | list[str]) -> Callable[[Any], list[tuple[Any, ...]]] | None:
    """napari's hook. It gives None for what it cannot open, so that another plugin may try."""
    if not isinstance(path, str):
        return None
    try:
        slide = opening.open(path)
    except (GPUArraysError, OSError) as error:
        _log.warning("%s", printable(str(error)))
        return None
    return lambda _: _layers(slide)


def _layers(slide: Slide) -> list[tuple[Any, ...]]:
    """The image, and then its label images."""
    if (count := len(slide.series_names)) > 1:
        _log.warning("%s holds %d images, and one is shown", printable(slide.path), count)
    layers = [to_napari(slide)]
    for name, labels in slide.labels.items():
        layer = to_napari(labels)
        layers.append(layer if "channel_axis" in layer else layer | {"name": name})
    return [(each.pop("data"), each, "image" if "rgb" in each else "labels") for each in layers]


def _placed(axis: str, at: Calibration) -> Calibration:
    """In a unit that napari is sure to know."""
    return measured(axis, at) or replace(at, unit="pixel")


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
