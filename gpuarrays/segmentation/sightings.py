"""What overlapping tiles saw of each object, and which of those sightings to keep.

Tiles may disagree, so no rule that looks at one tile will do: a centroid can fall in the core of
both neighbours, or of neither. Sightings are matched by the pixels that they share instead.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.runs import Runs
from gpuarrays.graph.seams import LABEL_BITS, Integers, linked
from gpuarrays.graph.spans import members, spread, topmost
from gpuarrays.model import Block, Device, Region
from gpuarrays.ndimage.runs import is_new
from gpuarrays.runtime.arrays import module_for

Booleans = NDArray[np.bool_]

_LEAST_SHARE = 1 / 4
"""Of a sighting, for another tile's to be the same object. Less is a dispute about a border."""
_MOST_TAKEN = 0.6
"""Of a clump, for the rest to be an object. If more is taken, the rest may be a mere rim."""


@dataclass(frozen=True)
class Group:
    """The labels of a few tiles, on the host. Each of the runs' pieces is one sighting."""

    number: int
    corners: Integers
    """(tiles, axes): where each starts in the image."""
    runs: Runs
    """Of the stack of tiles."""

    def __sizeof__(self) -> int:
        return self.runs.nbytes

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.runs.piece, zlib.crc32(self.runs.start))

    def within(self, region: Region) -> Integers:
        """(3, runs): each one's start and stop among a region's pixels, and its piece."""
        size, corners = self.runs.shape[1:], self.corners - region.start
        near = np.flatnonzero(((corners < region.shape) & (corners + size > 0)).all(axis=1))
        first, end = self.runs.start.searchsorted(np.add.outer([0, 1], near) * np.prod(size))
        rows = members(first, end - first)
        tile, *places = np.unravel_index(self.runs.start[rows], self.runs.shape)
        *leading, x = (at + corner[tile] for at, corner in zip(places, corners.T, strict=True))
        start, stop = np.clip([x, x + self.runs.further[rows] + 1], 0, region.shape[-1])
        inside, row = start < stop, np.zeros_like(x)
        for at, length in zip(leading, region.shape, strict=False):
            inside &= (at >= 0) & (at < length)
            row = row * length + at
        row *= region.shape[-1]
        return np.stack([row + start, row + stop, self.runs.piece[rows]])[:, inside]


class Sightings(NamedTuple):
    """Each array has a row for each sighting."""

    tile: Integers
    """The position of the tile's first pixel, which names it."""
    area: Integers
    low: Integers
    high: Integers
    start: Integers
    stop: Integers
    """Where its tile cuts the image along each axis. They are far off where it does not."""

    @classmethod
    def of(cls, group: Group, shape: Sequence[int], overlap: Sequence[int]) -> Self:
        runs, size = group.runs, group.runs.shape[1:]
        order = np.argsort(runs.piece, kind="stable")
        firsts = np.flatnonzero(is_new(runs.piece[order]))
        tile, *places = np.unravel_index(runs.start[order], runs.shape)
        lengths, corner = runs.further[order].astype(np.int64) + 1, group.corners[tile[firsts]]
        stops = [*(at + 1 for at in places[:-1]), places[-1] + lengths]
        low = np.minimum.reduceat(np.stack(places, 1), firsts)
        high = np.maximum.reduceat(np.stack(stops, 1), firsts)
        _check_extents(corner + low, corner + high, overlap)
        start = np.where(corner > 0, corner, -max(size))
        stop = corner + size + np.where(corner + size < shape, 0, max(size))
        name, area = np.ravel_multi_index(corner.T, shape), np.add.reduceat(lengths, firsts)
        return cls(name, area, corner + low, corner + high, start, stop)

    def depth(self, rows: Any, hosts: Any) -> Integers:
        """The pixels between some sightings and the nearest cut edge of some sightings' tiles."""
        margins = np.minimum(self.low[rows] - self.start[hosts], self.stop[hosts] - self.high[rows])
        return np.asarray(margins.min(axis=1))


class Verdict(NamedTuple):
    """What becomes of one group's sightings."""

    ranks: Integers
    """For each piece, and the background before them. The best is highest, and 0 is not kept."""
    checksum: int


def shared_pixels(region: Region, groups: Sequence[Group]) -> Integers:
    """(3, pairs): two sightings, each as its group and piece, and the pixels that they share."""
    found = [np.empty((3, 0), np.int64)]
    for group in groups:
        found.append(group.within(region))
        found[-1][2] += group.number << LABEL_BITS
    runs = np.hstack(found)
    start, stop, sighting = runs[:, np.argsort(runs[0], kind="stable")]
    following = np.arange(len(start)) + 1
    a, b = spread(following, start.searchsorted(stop) - following)
    pairs = np.sort([sighting[a], sighting[b]], axis=0)
    return _totals(np.vstack([pairs, np.minimum(stop[a], stop[b]) - start[b]]))


def judge(
    overlap: Sequence[int], seen: Sequence[tuple[Sightings, int]], shared: Sequence[Integers]
) -> list[Verdict]:
    """Keep sightings that are whole, the deepest in its tile first, unless a kept one matches."""
    every = Sightings(*map(np.concatenate, zip(*(each for each, _ in seen), strict=True)))
    offsets = np.cumsum([0, *(len(each.area) for each, _ in seen)])
    pairs = _totals(np.hstack(shared))
    (own, other), pixels = _both_ways(linked(offsets, [pairs[:2].T])), np.tile(pairs[2], 2)
    matches, clumps = _matches(every, own, other, pixels)
    is_whole = (depth := every.depth(..., ...)) > 0

    # An object that leaves one tile at its start and another at its end is whole in neither.
    a, b = matches[:, ~is_whole[matches].any(axis=0)]
    spans = ((every.low[a] == every.start[a]) & (every.high[b] == every.stop[b])).any(axis=1)
    low, high = np.minimum(every.low[a], every.low[b]), np.maximum(every.high[a], every.high[b])
    _check_extents(low[spans], high[spans], overlap)

    # The parts of what another tile sees as one object are only as deep as all of that is.
    (a, b), joint = matches[:, is_whole[matches].all(axis=0)], depth.copy()
    np.minimum.at(joint, a, every.depth(b, a))
    ranks = np.lexsort([-every.tile, every.area, depth, joint]).argsort() + 1
    is_kept = _winners(is_whole, ranks, a, b)

    # A clump may lose to an object that has only one of its parts. It then keeps the others.
    taken, is_left = np.bincount(own, pixels * is_kept[other], len(ranks)), np.zeros_like(is_kept)
    is_left[clumps] = taken[clumps] < _MOST_TAKEN * every.area[clumps]
    is_left &= is_whole & ~is_kept
    ranks = (ranks + len(ranks)) * is_kept + ranks * _winners(is_left, ranks, a, b)
    parts = zip(np.split(ranks, offsets[1:-1]), seen, strict=True)
    return [Verdict(np.insert(own, 0, 0), checksum) for own, (_, checksum) in parts]


def paint(
    region: Region, device: Device, groups: Sequence[Group], verdicts: Sequence[Verdict]
) -> Block:
    """The rank of the best kept sighting at each pixel of a region."""
    found = [np.empty((3, 0), np.int64)]
    for group, verdict in zip(groups, verdicts, strict=True):
        if group.checksum != verdict.checksum:
            raise ArgumentError(
                "a worker was lost, and func then labelled its tiles differently. Compute again"
            )
        runs = group.within(region)
        runs[2] = verdict.ranks[runs[2]]
        found.append(runs[:, runs[2] > 0])
    (start, stop, rank), xp = topmost(*np.hstack(found)), module_for(device)
    index = np.promote_types(np.min_scalar_type(region.size), np.uint32)
    further = (stop - start - 1).astype(np.uint8)
    pieces = np.arange(1, len(start) + 1, dtype=index)
    disjoint = Runs(region.shape, start.astype(index), further, pieces).map(xp.asarray)
    return disjoint.paint(xp.asarray(np.insert(rank, 0, 0), np.uint32))


def _winners(is_open: Booleans, ranks: Integers, a: Integers, b: Integers) -> Booleans:
    """Going down the ranks, each open sighting that matches no winner so far."""
    better, worse = (ends[ranks[a] > ranks[b]] for ends in (a, b))
    is_open, is_kept = is_open.copy(), np.zeros_like(is_open)
    while is_open.any():
        better, worse = (ends[is_open[better] & is_open[worse]] for ends in (better, worse))
        is_best = is_open.copy()
        is_best[worse] = False
        is_kept |= is_best
        is_open &= ~is_best
        is_open[worse[is_best[better]]] = False
    return is_kept


def _both_ways(pairs: Integers) -> Integers:
    return np.hstack([pairs, pairs[::-1]])


def _matches(
    every: Sightings, own: Integers, other: Integers, pixels: Integers
) -> tuple[Integers, Integers]:
    """The matches both ways, as (2, matches), and the sightings that some tile sees as several."""
    order = np.lexsort([-pixels, every.tile[other], own])
    order = order[pixels[order] >= _LEAST_SHARE * every.area[own[order]]]
    firsts = np.flatnonzero(is_new(own[order], every.tile[other[order]]))
    return _both_ways(np.stack([own, other])[:, order[firsts]]), own[np.delete(order, firsts)]


def _check_extents(low: Integers, high: Integers, overlap: Sequence[int]) -> None:
    if len(found := np.argwhere(high - low > overlap)):
        row, axis = found[0]
        box = ", ".join(f"{a}:{b}" for a, b in zip(low[row], high[row], strict=True))
        raise ArgumentError(
            f"func found an object at [{box}] that is at least {(high - low)[row, axis]} pixels "
            f"long, so tiles that overlap by {overlap[axis]} could cut it. Give a larger overlap, "
            "or have func leave out such objects"
        )


def _totals(table: Integers) -> Integers:
    """The columns that agree in their first two rows become one, with the sum of the third."""
    table = table[:, np.lexsort(table[:2])]
    firsts = np.flatnonzero(is_new(*table[:2]))
    return np.vstack([table[:2, firsts], np.add.reduceat(table[2], firsts)])
