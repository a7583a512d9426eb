"""Exact medians in two passes, with memory that does not follow the size of an object.

The first pass sorts each piece of an object that lies in one block. That gives the median of an
object in one piece. For the others, evenly spaced samples of the sorted values give two bounds with
few values between them. The second pass clips these objects to their bounds, which leaves their
medians as they are, and counts the distinct values.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block
from gpuarrays.ndimage.hulls import Points
from gpuarrays.ndimage.moments import Columns
from gpuarrays.ndimage.runs import Runs, is_new
from gpuarrays.runtime.arrays import integer_range, module_of, to_host

_STEP = 1024
"""One value in so many is a sample. The bounds hold about twice as many for each piece."""


def medians_of(runs: Runs, values: Block) -> tuple[Columns, Points]:
    """Each channel's medians, and its samples."""
    xp, row, (index, first) = module_of(values), _row_of_pixels(runs), runs.pixels
    count = xp.concatenate([first[1:], xp.full(1, len(index))]) - first
    sampled = xp.flatnonzero((xp.arange(len(row)) - first[row]) % _STEP == _STEP - 1)
    picks = xp.concatenate([*(first + rank for rank in _ranks(count)), sampled])
    planes = (values[..., channel] for channel in range(values.shape[-1]))
    found = np.array([to_host(_sorted_within(row, runs.gather(plane))[picks]) for plane in planes])
    *middle, samples = np.split(found, len(first) * np.arange(1, 4), axis=1)
    return _median(*middle), (runs.label[to_host(row[sampled])], samples.copy())


class Bounds(NamedTuple):
    """The objects that are in several pieces."""

    label: NDArray[Any]
    area: Columns
    low: Columns
    high: Columns

    @classmethod
    def of(cls, label: NDArray[Any], area: Columns, pieces: Columns, samples: Points) -> Self:
        label, area, pieces = (each[pieces > 1] for each in (label, area.astype(np.int64), pieces))
        labels, values = samples
        first, end = (np.searchsorted(labels, label, side) for side in ("left", "right"))
        row = np.cumsum(is_new(labels))
        values = np.array([_sorted_within(row, channel) for channel in values])
        extremes = (
            (-math.inf, math.inf) if values.dtype.kind == "f" else integer_range(values.dtype)
        )
        # Below sample n lie over n steps of values, and less than one step more for each piece.
        bounds = first + (area - 1) // 2 // _STEP - pieces, first + area // 2 // _STEP
        low, high = (np.full((len(values), len(label)), n, values.dtype) for n in extremes)
        for out, at in zip((low, high), bounds, strict=True):
            is_known = (first <= at) & (at < end)
            out[:, is_known] = values[:, at[is_known]]
        return cls(label, area, low, high)


class Counts(NamedTuple):
    """An item is one channel of an object. They are numbered object by object, as in the bounds.

    An item's counts give way to its median as soon as they add up to its area.
    """

    done: Columns
    median: Columns
    item: Columns
    area: Columns
    value: Columns
    times: Columns

    @classmethod
    def none(cls, dtype: np.dtype[Any]) -> Self:
        return cls(*(np.empty(0, kind) for kind in (int, float, int, int, dtype, int)))

    @classmethod
    def of(cls, runs: Runs, values: Block, bounds: Bounds) -> list[Self]:
        xp, channels = module_of(values), values.shape[-1]
        place = np.searchsorted(bounds.label, runs.label).clip(max=len(bounds.label) - 1)
        if not (is_wanted := bounds.label[place] == runs.label).any():
            return []
        kept, place = xp.flatnonzero(xp.asarray(is_wanted)[runs.row]), place[is_wanted]
        runs = Runs.of(runs.shape, runs.row[kept], runs.start[kept], runs.length[kept])
        row, found, none = _row_of_pixels(runs), [], cls.none(values.dtype)
        for channel in range(channels):
            low, high = (xp.asarray(each[channel, place])[row] for each in bounds[2:])
            own = xp.minimum(xp.maximum(runs.gather(values[..., channel]), low), high)
            own = _sorted_within(row, own)
            differs = is_new(own)
            differs[1:] &= own[:-1] == own[:-1]  # Only NaN follows NaN.
            first = xp.flatnonzero(differs | is_new(row))
            at, times = place[to_host(row[first])], np.diff(to_host(first), append=len(row))
            counts = at * channels + channel, bounds.area[at], to_host(own[first]), times
            found.append(cls(none.done, none.median, *counts))
        return found

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        done, median, *counts = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((counts[2], counts[0]))
        item, area, value, times = counts = [each[order] for each in counts]
        first, ends = np.flatnonzero(is_first := is_new(item)), np.cumsum(times)
        is_whole = np.add.reduceat(times, first) == area[first]
        whole, waits = first[is_whole], ~is_whole[np.cumsum(is_first) - 1]
        ranks = (ends[whole] - times[whole] + rank for rank in _ranks(area[whole]))
        found = _median(*(value[np.searchsorted(ends, rank, "right")] for rank in ranks))
        done, median = np.append(done, item[whole]), np.append(median, found)
        return cls(done, median, *(each[waits] for each in counts))


def _ranks(count: Block) -> tuple[Block, Block, Block]:
    """The two in the middle, and the last, which tells whether there is a NaN."""
    return (count - 1) // 2, count // 2, count - 1


@np.errstate(invalid="ignore")
def _median(low: Columns, high: Columns, last: Columns) -> Columns:
    return np.where(last != last, np.nan, low.astype(float) / 2 + high.astype(float) / 2)


def _row_of_pixels(runs: Runs) -> Block:
    xp, (index, first) = module_of(runs.start), runs.pixels
    steps = xp.zeros(len(index), np.int32)
    steps[first[1:]] = 1
    return xp.cumsum(steps, out=steps, dtype=np.int32)


def _sorted_within(row: Block, values: Block) -> Block:
    """Sort by row and then by value, as one key. Ranks stand for values that do not fit in it."""
    xp, keys = module_of(values), row.astype(np.int64) << 32
    if values.dtype.kind in "iu" and values.itemsize <= 4:
        keys += values
        keys.sort()
        return keys.astype(values.dtype)
    order = values.argsort()
    keys = keys[order] + xp.arange(len(order))
    keys.sort()
    return values[order[keys & 0xFFFFFFFF]]
