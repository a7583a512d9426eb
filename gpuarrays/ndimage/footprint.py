"""A neighbourhood of any shape, and the sums and extremes that have a number for each member.

CuPy's filters compile a kernel for each shape and mode, and ours one for each dtype.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.boundary import as_mode, copy_box
from gpuarrays.model import Block, Region
from gpuarrays.ndimage.arguments import Integers, as_origins, in_rising_order
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.kernel import THREADS, Kernel

_SOURCE = Path(__file__).with_name("footprint.cu")
_MOST_WEIGHTS = 1024
"""SciPy makes a table of 8 bytes for each pair of weights, so it gets only so many at a time."""


class Runs(NamedTuple):
    """A footprint as unbroken lines along one axis."""

    axis: int
    starts: NDArray[np.int64]
    """(runs, axes), seen from the footprint's first corner."""
    lengths: NDArray[np.int64]

    def ends(self, strides: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """In a flat array, each run's first value and the one after its last."""
        first = self.starts @ strides
        return first, first + self.lengths * strides[self.axis]


@dataclass(frozen=True, eq=False)
class Footprint:
    offsets: NDArray[np.int64]
    """(neighbours, axes): where each lies, seen from the pixel."""
    box: Region
    """The box round the offsets."""
    values: NDArray[Any] | None
    """Each neighbour's weight or height."""
    mode: str
    cval: Any

    @classmethod
    def of(
        cls,
        members: NDArray[np.bool_],
        values: NDArray[Any] | None,
        axes: Sequence[int],
        ndim: int,
        origin: Integers,
        mode: Any,
        cval: Any,
    ) -> Self:
        if members.ndim != len(axes):
            raise ArgumentError(f"a window of shape {members.shape} does not suit axes={axes}")
        if not members.any():
            raise ArgumentError(f"a window of shape {members.shape} has no member")
        axes, origin = in_rising_order(axes, ndim, origin)
        centre = np.array(members.shape) // 2 + as_origins(origin, members.shape)
        offsets = np.zeros((np.count_nonzero(members), ndim), np.int64)
        offsets[:, axes] = np.argwhere(members) - centre
        box = Region(tuple(map(range, offsets.min(axis=0), offsets.max(axis=0) + 1)))
        return cls(offsets, box, None if values is None else values[members], as_mode(mode), cval)

    @property
    def depth(self) -> tuple[int, ...]:
        return tuple(max(-span.start, span.stop - 1) for span in self.box)

    @property
    def wraps(self) -> tuple[int, ...]:
        return tuple(axis for axis, n in enumerate(self.depth) if n and self.mode == "wrap")

    @property
    def from_corner(self) -> NDArray[np.int64]:
        return np.asarray(self.offsets - self.box.start)

    def mirrored(self) -> Self:
        box = Region(tuple(range(1 - span.stop, 1 - span.start) for span in self.box))
        return replace(self, offsets=-self.offsets, box=box)

    def under(self, place: Region) -> Region:
        """The values that the results for a place depend on."""
        pairs = zip(place, self.box, strict=True)
        return Region(tuple(range(a.start + b.start, a.stop + b.stop - 1) for a, b in pairs))

    def runs(self) -> Runs:
        """Along the axis that gives the fewest."""
        members, none = self._dense(True), np.False_
        changes = [np.diff(members, 1, axis, none, none) for axis in range(members.ndim)]
        axis = int(np.argmin([np.count_nonzero(one) for one in changes]))
        ends = np.argwhere(np.moveaxis(changes[axis], axis, -1))
        starts = np.insert(ends[::2, :-1], axis, ends[::2, -1], axis=1)
        return Runs(axis, starts, ends[1::2, -1] - ends[::2, -1])

    def weighted_sum(self, block: Block, place: Region) -> Block:
        padded = self._padded(block, place)
        if Kernel.takes(block):
            return self._launch("weighted_sum", padded[Region.whole(place.shape).key])
        # SciPy drops weights below 2e-16, however small the others are.
        weights = self._dense(self.values)
        scale = 2.0 ** -min(0, math.frexp(abs(weights).max())[1])
        return _correlate(padded, weights * scale) / scale

    def extreme_with_heights(self, largest: bool, block: Block, place: Region) -> Block:
        padded, corners = self._padded(block, place), Region.whole(place.shape)
        if Kernel.takes(block):
            return self._launch("extreme", padded[corners.key], largest)
        best, choose = None, np.maximum if largest else np.minimum
        for offset, height in zip(self.from_corner, np.asarray(self.values), strict=True):
            other = padded[corners.shift(offset).key] + float(height)
            best = other if best is None else choose(best, other, out=best)
        return best

    def _padded(self, block: Block, place: Region) -> Block:
        """SciPy's own boundaries go wrong where a window is several times as long as the array."""
        return copy_box(block, self.under(place), self.mode, self.cval)

    def _dense(self, values: Any) -> NDArray[Any]:
        dense = np.zeros(self.box.shape, np.asarray(values).dtype)
        dense[tuple(self.from_corner.T)] = values
        return dense

    def _launch(self, name: str, corners: Block, largest: bool = False) -> Block:
        xp, strides = module_of(corners), np.array(corners.strides) // corners.itemsize
        out = xp.empty(corners.shape, corners.dtype)
        Kernel(_SOURCE, name, (out.dtype, out.dtype))(
            (math.ceil(out.size / THREADS),),
            *(corners, out, out.size, out.ndim),
            xp.asarray(np.concatenate([out.shape, strides, self.from_corner @ strides])),
            len(self.offsets),
            xp.asarray(self.values, out.dtype, order="C"),
            int(largest),
        )
        return out


def _correlate(padded: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    """The sums for the windows that lie wholly in the array."""
    from scipy.ndimage import correlate

    results = Region.whole((np.subtract(padded.shape, weights.shape) + 1).tolist())
    if weights.size <= _MOST_WEIGHTS:
        centres = results.shift([edge // 2 for edge in weights.shape])
        return np.asarray(correlate(padded, weights, mode="constant")[centres.key])
    edges, total = list(weights.shape), np.zeros(results.shape)
    while math.prod(edges) > _MOST_WEIGHTS:
        edges[np.argmax(edges)] -= max(edges) // 2
    for corner in product(*map(range, [0] * len(edges), weights.shape, edges)):
        piece = weights[Region.whole(edges).shift(corner).key]
        under = Region.whole((np.add(results.shape, piece.shape) - 1).tolist()).shift(corner)
        total += _correlate(padded[under.key], piece)
    return total.astype(padded.dtype, copy=False)
