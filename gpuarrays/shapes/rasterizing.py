"""Shapes as lazy labels."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_integer, as_number, per_axis
from gpuarrays.graph.raster import prepared, raster_of
from gpuarrays.workers.target import resolve_device

_LONGEST = 1 << 24


def rasterize(
    shapes: Any,
    shape: Sequence[int],
    *,
    values: Any = None,
    downsample: float | Sequence[float] = 1,
    chunks: Any = None,
    device: str = "auto",
) -> da.Array:
    """Paint polygons into lazy labels, whose background is 0.

    A pixel is inside a polygon if its centre is. A centre that lies exactly on an edge belongs to
    the side to the right of it, or below it, so shapes that share an edge neither overlap nor leave
    a gap. Where shapes overlap, the later one wins. Points and lines have no area: they are left
    out, with a warning.

    Parameters
    ----------
    shapes
        A GeoDataFrame, a GeoSeries, a shapely geometry or a list of them, in pixels. The lazy
        result of `outlines` is computed now.
    shape
        (height, width) of the result. Whatever lies outside it is cut off.
    values
        What to paint: the name of a column, a value for each shape, or one for all. By default it
        is the column "label" if that holds whole numbers, and else the row's position from 1.
        Text is numbered from 1 in sorted order, and a categorical in the order of its categories.
        Shapes whose value is missing are left out, with a warning.
    downsample
        How many of the shapes' pixels one of the result's spans, or its (y, x). For a level of a
        slide, pass that level's entry of `slide.downsamples`.
    chunks
        As dask takes them. Arithmetic with an image stays fused if you pass ``image.chunks[:2]``.
    device
        "auto", "cuda" or "cpu", as in `gpuarrays.open`.

    Returns
    -------
    A dask array. Whole numbers give int32 unless they need more. Booleans and floats stay so.

    Examples
    --------
    >>> regions = ga.shapes.read("notes.geojson")
    >>> classes = ga.shapes.rasterize(regions, slide[0].shape[:2], values="classification")
    >>> coarse = ga.shapes.rasterize(
    ...     regions, slide[2].shape[:2], downsample=slide.downsamples[2]
    ... )
    """
    if not np.iterable(shape) or len(shape) != 2:
        raise ArgumentError(f"shape must be (height, width), as slide[0].shape[:2], not {shape!r}")
    shape = tuple(as_integer("shape", length, 1) for length in shape)
    down, across = (as_number("downsample", each) for each in per_axis("downsample", downsample, 2))
    if max(shape) > _LONGEST or not (down and across):
        raise ArgumentError(f"shape must be at most {_LONGEST:,} long, and downsample above 0")
    try:
        chunks = None if chunks is None else normalize_chunks(chunks, shape, dtype=np.int32)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise ArgumentError(f"chunks={chunks!r} does not suit {shape}: {error}") from None
    polygons, numbers = prepared("shapes", shapes, shape, (down, across), values)
    return raster_of(polygons, numbers, shape, resolve_device(device), chunks)
