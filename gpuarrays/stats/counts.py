"""Tables of how often values occur: between edges, or by one digit of their keys."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.runtime.arrays import to_host
from gpuarrays.stats import walk
from gpuarrays.stats.channels import Channels, Rows
from gpuarrays.stats.keys import keys_of, values_of

MOST_WIDE_ROWS = 64
"""Rows of 65,536 counts in one table, which every block makes anew: 32 MiB."""


def digit_bits(dtype: np.dtype[Any]) -> int:
    return min(16, 8 * dtype.itemsize)


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether a key is one digit, so that one pass counts every value there is."""
    return dtype.itemsize <= 2


def every_value(dtype: np.dtype[Any]) -> NDArray[Any]:
    """What the columns of a narrow type's `first_digits` stand for."""
    return values_of(np.arange(1 << digit_bits(dtype)), dtype)


def first_digits(channels: Channels, bits: int | None = None) -> Any:
    """A table of (channels, 1, digits)."""
    count = partial(_count_first_digits, bits or digit_bits(channels.dtype))
    return channels.tabulate(count, np.add)


def later_digits(channels: Channels, bits: int, place: int, prefixes: Any) -> Any:
    """A table of (channels, prefixes, digits), for the keys that start with a channel's prefixes.

    They are `place` digits long, and sorted. Of several equal ones, the last gets the counts.
    """
    return channels.tabulate(partial(_count_digits, bits, place), np.add, prefixes)


def between_edges(channels: Channels, edges: Any) -> Any:
    """A table of (channels, bins)."""
    return channels.tabulate(_count_between, np.add, edges)


def _count_first_digits(bits: int, values: walk.Values) -> Rows:
    return _count_digits(bits, 0, values, np.zeros((values.channels, 1), np.uint64))


def _count_digits(bits: int, place: int, values: walk.Values, prefixes: Rows) -> Rows:
    xp = values.xp
    shift = values.bits - (place + 1) * bits
    counts = xp.zeros((*prefixes.shape, 1 << bits), np.int64)
    if values.on_device:
        fields = (xp.asarray(prefixes, order="C"), prefixes.shape[1], shift, bits)
        values.launch("counts.cu", "count_digits", counts, *fields)
        return to_host(counts)
    for channel, own, row in zip(
        values, prefixes, counts.reshape(values.channels, -1), strict=True
    ):
        for slab in walk.slabs(channel):
            keys = keys_of(slab) >> shift
            if place:
                keys = keys[np.isin(keys >> bits, own.astype(keys.dtype))]
                at = np.searchsorted(own, keys >> bits, side="right") - 1
                keys = at << bits | (keys & (1 << bits) - 1).astype(np.intp)
            found = np.bincount(keys.astype(np.intp, copy=False))
            row[: len(found)] += found
    return to_host(counts)


def _count_between(values: walk.Values, edges: Rows) -> Rows:
    xp, bins, edges = values.xp, edges.shape[1] - 1, edges.astype(float, order="C")
    counts = xp.zeros((values.channels, bins), np.int64)
    if values.on_device:
        values.launch("counts.cu", "count_between_edges", counts, xp.asarray(edges), bins)
    else:
        for channel, own, row in zip(values, edges, counts, strict=True):
            row += np.histogram(channel, own)[0]
    return to_host(counts)
