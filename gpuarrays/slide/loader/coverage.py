"""How much of each patch of a grid a mask covers, exactly and in bounded memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays.graph.polygons import Polygons, bands_of
from gpuarrays.graph.summary import summarise
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import to_host
from gpuarrays.slide.computed import compute_here

Spans = NDArray[np.float64]
"""(2, n): where the patches start and stop along an axis, in the mask's pixels."""
_Part = tuple[NDArray[Any], NDArray[Any]]
"""Some rows of patches, and an area for each of their patches."""

_SLAB, _NARROWEST = 1 << 21, 1 << 11
"""The pixels that are added up at once. Their weights grow with the number of rows."""


def of_array(mask: Any, down: Spans, across: Spans) -> NDArray[Any]:
    """The area of what is not zero in each patch. The mask's axes are y and x."""
    parts = summarise(partial(_of_block, down, across), _joined, [mask], 1)
    return _added(compute_here([parts])[0] if isinstance(mask, da.Array) else parts, down, across)


def of_shapes(polygons: Polygons, shape: Sequence[int], down: Spans, across: Spans) -> NDArray[Any]:
    """The same for the pixels that they cover. Those are counted by runs, and never painted."""

    def parts() -> Iterator[_Part]:
        for band in bands_of(Region.whole(shape)):
            (height, width), (used, weights) = band.shape, _weights(down, band.spans[0])
            places = across.clip(0, width)[:, None] + width * np.arange(height)[:, None]
            for starts, stops, _ in polygons.runs(band):
                if len(starts):
                    ends = np.column_stack((starts, stops)).ravel()
                    before = np.r_[0, np.cumsum(stops - starts)].repeat(2)[1:-1]
                    low, high = np.interp(places, ends, before)
                    yield used, weights @ (high - low)

    return _added(parts(), down, across)


def _of_block(down: Spans, across: Spans, region: Region, block: Block) -> list[_Part]:
    (rows, columns), parts = region, []
    places = (across - columns.start).clip(0, len(columns))
    step = -(-_SLAB // max(len(columns), _NARROWEST))
    for start in range(0, len(rows), step):
        if (slab := to_host(block[start : start + step] != 0)).any():
            used, weights = _weights(down, rows[start : start + step])
            before = np.pad((weights @ slab).cumsum(axis=1), ((0, 0), (1, 1)))
            a, b = (before[:, places.astype(int) + n] for n in (0, 1))
            parts.append((used, np.diff(a + (b - a) * (places % 1), axis=1)[:, 0]))
    return parts


def _weights(spans: Spans, rows: range) -> _Part:
    """The rows of patches that meet some rows of pixels, and how much of each they hold."""
    used = np.flatnonzero((spans[0] < rows.stop) & (spans[1] > rows.start))
    starts, stops = (spans[:, used, None] - np.array(rows)).clip(0, 1)
    return used, stops - starts


def _joined(lists: Sequence[list[_Part]]) -> list[_Part]:
    return [*itertools.chain(*lists)]


def _added(parts: Iterable[_Part], down: Spans, across: Spans) -> NDArray[Any]:
    areas = np.zeros((down.shape[1], across.shape[1]))
    for rows, part in parts:
        areas[rows] += part
    return areas
