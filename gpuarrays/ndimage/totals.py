"""What is gathered about the objects of each block, and how the blocks' rows are merged."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.model import Block, Region
from gpuarrays.ndimage import perimeter
from gpuarrays.ndimage.hulls import Points, corners_of
from gpuarrays.ndimage.intensities import about, intensities_of
from gpuarrays.ndimage.medians import Bounds, Counts, medians_of
from gpuarrays.ndimage.moments import Columns, moments_of, wide_enough
from gpuarrays.ndimage.runs import Runs, is_new, runs_in
from gpuarrays.runtime.arrays import as_computable, module_of

_SLAB = 1 << 17
"""About this many rows are merged at a time, by each core."""
_MERGES = dict.fromkeys(("moments", "steps", "powers", "pieces"), np.add) | dict.fromkeys(
    ("box", "extremes"), np.maximum
)
"""Any other column keeps the value of the object's first piece."""
_RUNS_ROOM, _PIXELS_ROOM = 10, 32
"""The bytes for each value of a block that go to its runs, and to sorting its objects' pixels."""
_RUN_BYTES, _CHANNEL_BYTES, _HULL_BYTES, _PIXEL_BYTES = 160, 80, 160, 88
"""What those take at most, which is when each run is an object. A block that needs more is cut."""
_SMALL_BLOCK = 1 << 18


@dataclass(frozen=True)
class Totals:
    """A row for each label, in rising order. Coordinates are the whole array's."""

    label: NDArray[Any]
    columns: dict[str, Columns]
    points: dict[str, Points]

    def __sizeof__(self) -> int:
        points = (each for pair in self.points.values() for each in pair)
        return sum(each.nbytes for each in (self.label, *self.columns.values(), *points))

    def split(self, cuts: Sequence[int]) -> Iterator[Self]:
        """Before each of these labels."""

        def slices(label: NDArray[Any]) -> list[slice]:
            edges = label.searchsorted(np.array(cuts, label.dtype)).tolist()
            return list(starmap(slice, pairwise([0, *edges, None])))

        places = {name: slices(label) for name, (label, _) in self.points.items()}
        for n, rows in enumerate(slices(self.label)):
            columns = {name: values[..., rows] for name, values in self.columns.items()}
            points = {
                name: (label[places[name][n]], values[:, places[name][n]])
                for name, (label, values) in self.points.items()
            }
            yield type(self)(self.label[rows], columns, points)


@dataclass(frozen=True)
class Survey:
    """What a table needs from each block."""

    shape: tuple[int, ...]
    needs: tuple[str, ...]
    """Any of "box", "steps", "corners", "powers", "extremes" and "medians"."""
    halo: int = 0
    """Of the labels. Without it, the steps of the perimeters near other blocks are left out."""

    def bytes_per_value(self, labels: Any, intensity: Any = None) -> int:
        """The labels may be copied, as may a channel to be sorted, or an image of halves."""
        size: int = _RUNS_ROOM + labels.itemsize
        if "medians" in self.needs:
            size += _PIXELS_ROOM + intensity.itemsize
        if intensity is not None and intensity.dtype == np.float16:
            size += 4 * intensity.shape[-1]
        return size

    def totals(self, region: Region, labels: Block, intensity: Block = None) -> list[Totals]:
        window = region.widened(self.halo).clip(self.shape)
        back, found = [-start for start in window.start], []
        for box, runs, values in self._parts(region.shift(back), labels, intensity):
            columns = moments_of(runs, place := box.shift(window.start), "box" in self.needs)
            points = corners_of(runs, place) if "corners" in self.needs else {}
            if "steps" in self.needs:
                counted = perimeter.inside(window, self.shape).shift(back)
                columns["steps"] = perimeter.count_steps(runs, labels, box, counted)
            if "powers" in self.needs or "extremes" in self.needs:
                columns |= intensities_of(runs, values, "extremes" in self.needs)
            if "medians" in self.needs:
                columns["medians"], points["samples"] = medians_of(runs, values)
                columns["pieces"] = np.ones(len(runs.label), int)
            found.append(Totals(runs.label, columns, points))
            del runs
        return merge([found]) if len(found) > 1 else found

    def counts(self, region: Region, labels: Block, intensity: Block, bounds: Bounds) -> Counts:
        """The second pass, for the medians."""
        found = [Counts.none(bounds.low.dtype)]
        if len(bounds.label):
            for _, runs, values in self._parts(Region.whole(labels.shape), labels, intensity):
                found += Counts.of(runs, values, bounds)
                del runs
        return Counts.merge(found)

    def _parts(
        self, own: Region, labels: Block, intensity: Block
    ) -> Iterator[tuple[Region, Runs, Block]]:
        """Boxes in the labels that each fit the memory, their runs, and their intensities."""
        size, channels = (
            max(own.size, _SMALL_BLOCK),
            0 if intensity is None else intensity.shape[-1],
        )
        each = _RUN_BYTES + _CHANNEL_BYTES * channels + _HULL_BYTES * ("corners" in self.needs)
        pixels = size * _PIXELS_ROOM // _PIXEL_BYTES if "medians" in self.needs else math.inf
        for box, runs in runs_in(labels, own, max(1, size * _RUNS_ROOM // each), pixels):
            values = None
            if channels:
                values = as_computable(intensity[box.within(own)])
                values = module_of(values).reshape(values, (*runs.shape, channels))
            yield box, runs, values
            del runs, values


def merge(groups: Sequence[list[Totals]]) -> list[Totals]:
    """Slabs of rows, in which the labels rise from one slab to the next."""
    parts = [part for group in groups for part in group]
    if len(parts) < 2:
        return parts
    every = 64
    samples = np.sort(np.concatenate([part.label[every - 1 :: every] for part in parts]))
    # With cuts where the large parts end, most rows of a band are in no other part's slabs.
    large = (part.label for part in parts if 8 * len(part.label) > _SLAB)
    ends = [end for label in large for end in (int(label[0]), int(label[-1]) + 1)]
    cuts = sorted({*ends, *samples[_SLAB // every :: _SLAB // every].tolist()})
    slabs: defaultdict[int, list[Totals]] = defaultdict(list)
    for part in parts:
        first, last = (bisect(cuts, int(part.label[n])) for n in (0, -1))
        for n, piece in enumerate(part.split(cuts[first:last]), first):
            slabs[n] += [piece] * bool(len(piece.label))
    return map_on_all_cores(_merged, [slabs[n] for n in sorted(slabs) if slabs[n]])


@np.errstate(invalid="ignore", over="ignore")
def _merged(parts: list[Totals]) -> Totals:
    """Arithmetic is done only for the pieces that are not their object's first."""
    if len(parts) == 1:
        return parts[0]
    label = np.concatenate([part.label for part in parts])
    order = np.argsort(label, kind="stable")
    is_first = is_new(label[order])
    first, later = order[is_first], order[~is_first]
    rows = np.flatnonzero(~is_first) - np.arange(1, len(later) + 1)
    columns, others = {}, {}
    for name in parts[0].columns:
        values = np.concatenate([part.columns[name] for part in parts], axis=-1)
        columns[name], others[name] = values.take(first, axis=-1), values.take(later, axis=-1)
    if "pivots" in columns:
        pivots, count = columns["pivots"][:, rows], others["moments"][0].astype(float)
        others["powers"] = about(pivots, count, others["powers"], others["pivots"])
    for name in _MERGES.keys() & columns.keys() if len(later) else ():
        if columns[name].dtype.kind == "i":
            largest = max(abs(others[name]).max(), abs(columns[name][..., rows]).max())
            columns[name] = wide_enough(columns[name], int(largest) * len(parts))
        added = others[name].astype(columns[name].dtype, copy=False).reshape(-1, len(later))
        for own, values in zip(columns[name].reshape(-1, len(first)), added, strict=True):
            _MERGES[name].at(own, rows, values)
    points = {}
    for name in parts[0].points:
        labels, at = (np.concatenate([part.points[name][n] for part in parts], -1) for n in (0, 1))
        order = np.argsort(labels, kind="stable")
        points[name] = labels[order], at.take(order, axis=-1)
    return Totals(label[first], columns, points)
