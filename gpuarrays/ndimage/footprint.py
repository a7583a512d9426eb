"""A neighbourhood of any shape, and the ways to combine it on one block.

CuPy's filters compile a kernel for each shape and mode, and ours one for each dtype.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.boundary import as_mode, surround
from gpuarrays.model import Block, Region
from gpuarrays.ndimage.arguments import Integers, as_origins, in_rising_order
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.kernel import THREADS, Kernel

_SOURCE = Path(__file__).with_name("footprint.cu")


@dataclass(frozen=True, eq=False)
class Footprint:
    offsets: NDArray[np.int64]
    """(neighbours, axes): where each lies, seen from the pixel."""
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
        return cls(offsets, None if values is None else values[members], as_mode(mode), cval)

    @property
    def depth(self) -> tuple[int, ...]:
        return tuple(abs(self.offsets).max(axis=0).tolist())

    @property
    def wraps(self) -> tuple[int, ...]:
        return tuple(axis for axis, n in enumerate(self.depth) if n and self.mode == "wrap")

    def mirrored(self) -> Self:
        return replace(self, offsets=-self.offsets)

    def weighted_sum(self, block: Block, place: Region) -> Block:
        padded, inner = self._padded(block, place)
        if Kernel.takes(block):
            return self._launch("weighted_sum", padded[inner.key])
        from scipy.ndimage import correlate

        # SciPy drops weights below 2e-16, however small the others are.
        weights = self._dense(self.values)
        scale = 2.0 ** -min(0, math.frexp(abs(weights).max())[1])
        result = correlate(padded, weights * scale, mode="constant")[inner.key]
        return result / scale

    def extreme(self, largest: bool, block: Block, place: Region) -> Block:
        """The minimum or the maximum, after adding the heights if there are any."""
        padded, inner = self._padded(block, place)
        if Kernel.takes(block):
            return self._launch("extreme", padded[inner.key], largest)
        # In SciPy a NaN's effect depends on its place. This is also several times as fast on bytes.
        best = None
        for n, offset in enumerate(self.offsets.tolist()):
            other = padded[inner.shift(offset).key]
            other = other if self.values is None else other + float(self.values[n])
            choose = np.maximum if largest else np.minimum
            best = other.copy() if best is None else choose(best, other, out=best)
        return best

    def ranked(self, rank: int, block: Block, place: Region) -> Block:
        """NaN ranks above every number."""
        padded, inner = self._padded(block, place)
        if Kernel.takes(block):
            return self._launch("ranked", padded[inner.key], rank)
        from scipy.ndimage import rank_filter

        def select(values: Block) -> Block:
            # With a single axis, SciPy would ignore the footprint's gaps.
            members = self._dense(True)[None]
            return rank_filter(values[None], rank, footprint=members, mode="constant")[0][inner.key]

        if padded.dtype.kind != "f" or not (missing := np.isnan(padded)).any():
            return select(padded)
        numbers = select(np.where(missing, np.inf, padded))
        return np.where(select(missing.view("u1")), np.nan, numbers)

    def _padded(self, block: Block, place: Region) -> tuple[Block, Region]:
        """SciPy's own boundaries go wrong where a window is several times as long as the array."""
        padded = surround(block, place, self.depth, [self.mode] * block.ndim, self.cval)
        return padded, Region.whole(place.shape).shift(self.depth)

    def _dense(self, values: Any) -> NDArray[Any]:
        dense = np.zeros([2 * reach + 1 for reach in self.depth], np.asarray(values).dtype)
        dense[tuple((self.offsets + self.depth).T)] = values
        return dense

    def _launch(self, name: str, centres: Block, parameter: int = 0) -> Block:
        xp = module_of(centres)
        real = centres.dtype if centres.dtype.kind == "f" else np.dtype("f4")
        strides = np.array(centres.strides) // centres.itemsize
        out = xp.empty(centres.shape, centres.dtype)
        Kernel(_SOURCE, name, (centres.dtype, real))(
            (math.ceil(out.size / THREADS),),
            *(centres, out, out.size, out.ndim),
            xp.asarray(np.concatenate([out.shape, strides, self.offsets @ strides])),
            len(self.offsets),
            0 if self.values is None else xp.asarray(self.values, real, order="C"),
            int(parameter),
        )
        return out
