"""Arithmetic on many spans of integers at once, on the host."""

from typing import Any

import numpy as np

from gpuarrays.model.tiles import Column


def members(firsts: Any, counts: Column) -> Column:
    """The integers in spans of these lengths, end to end."""
    found: Column = np.repeat(firsts - np.cumsum(counts) + counts, counts)
    found += np.arange(found.size)
    return found


def spread(firsts: Any, counts: Column) -> tuple[Column, Column]:
    """The span that each of the `members` is in, and its value."""
    return np.repeat(np.arange(len(counts)), counts), members(firsts, counts)


def topmost(starts: Column, stops: Column, owners: Column) -> tuple[Column, Column, Column]:
    """Runs that overlap, cut at each other's ends. Each piece goes to the highest owner over it.

    A run covers two stretches of pieces whose length is a power of two. These are halved in turn.
    """
    cuts, at = np.unique(np.r_[starts, stops], return_inverse=True)
    (low, high), best = at.reshape(2, -1), np.zeros(len(cuts), np.int64)
    powers = np.frexp(high - low)[1] - 1
    for power in range(powers.max(initial=-1), -1, -1):
        step, own = 1 << power, np.flatnonzero(powers == power)
        best[step:] = np.maximum(best[step:], best[:-step])
        for first in (low[own], high[own] - step):
            np.maximum.at(best, first, owners[own])
    kept = np.flatnonzero(best)
    return cuts[kept], cuts[kept + 1], best[kept]
