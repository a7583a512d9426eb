"""The minimum or the maximum over a flat footprint, at a cost that follows its runs.

A few passes each take the extreme of several shifted arrays. The first looks at one value for each
long piece of a run. Each later pass widens what the one before it found, and adds shorter pieces.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block, Region
from gpuarrays.ndimage.footprint import Footprint, Runs
from gpuarrays.ndimage.padded import MOST_LOOKUPS, Padded
from gpuarrays.runtime.arrays import address_of
from gpuarrays.runtime.kernel import Kernel

_SOURCE = Path(__file__).with_name("extreme.cu")
_VECTOR, _ACROSS, _DOWN = 16, 16, 32
"""The bytes of a thread, and the tile of a block, as in ``extreme.cu``."""
_PASS_COST = 10
"""A pass over memory takes as long as this many lookups that hit the cache."""

_Pass = tuple[NDArray[np.int64], NDArray[np.int64]]
"""Offsets from the window's corner: into the values, and into the results of the pass before."""


@dataclass(frozen=True, eq=False)
class Extreme:
    footprint: Footprint
    largest: bool
    passes: Sequence[_Pass]

    @classmethod
    def of(cls, footprint: Footprint, largest: bool) -> Self:
        if footprint.values is not None:
            return cls(footprint, largest, ())
        runs = footprint.runs()
        longest = int(runs.lengths.max())
        ladders = (
            [ratio**n for n in range(longest.bit_length()) if ratio**n <= longest]
            for ratio in range(2, 2 * _PASS_COST)
        )
        widths = min(ladders, key=lambda widths: _cost(runs.lengths, widths))
        return cls(footprint, largest, _passes(runs, widths))

    def __call__(self, block: Block, place: Region) -> Block:
        if self.footprint.values is not None:
            return self.footprint.extreme_with_heights(self.largest, block, place)
        padded = Padded(self.footprint, block, place)
        before, size = None, padded.size
        for offsets, widening in self.passes:
            own, earlier = (offsets @ padded.strides).tolist(), (widening @ padded.strides).tolist()
            size = min(padded.size - max(own, default=0), size - max(earlier, default=0))
            before = self._pass(padded, [(padded.flat, own), (before, earlier)], size)
        return padded.crop(before)

    def _pass(self, padded: Padded, sources: list[tuple[Block, list[int]]], size: int) -> Block:
        out = padded.empty()
        if not Kernel.takes(out):
            # In SciPy a NaN's effect depends on its place.
            parts = [flat[at : at + size] for flat, starts in sources for at in starts]
            best, choose = out[:size], np.maximum if self.largest else np.minimum
            for n, part in enumerate(parts[1:] or parts):
                choose(best if n else parts[0], part, out=best)
            return out
        itemsize, lookups = out.itemsize, []
        for flat, starts in sources:
            address = address_of(flat) if starts else 0
            lookups += [address + at * itemsize for at in starts]
        strides = zip(padded.strides.tolist(), self.footprint.box.shape, strict=True)
        pitches = [stride * itemsize for stride, edge in strides if edge > 1]
        least = _ACROSS * _VECTOR
        pitch = min((one for one in pitches if one >= least), default=least)
        vectors, tiles = math.ceil(size * itemsize / _VECTOR), math.ceil(pitch / least)
        blocks = tiles * math.ceil(vectors * _VECTOR / (pitch * _DOWN))
        while True:
            batch = sorted(lookups[:MOST_LOOKUPS], key=lambda address: address & 12)
            words = [address & 12 for address in batch]
            Kernel(_SOURCE, "extreme", (out.dtype,))(
                (blocks,),
                *(out, vectors, pitch, tiles, int(self.largest)),
                *(bisect(words, word) for word in (0, 4, 8, 12)),
                *batch,
                *[0] * (MOST_LOOKUPS - len(batch)),
            )
            if len(lookups) <= MOST_LOOKUPS:
                return out
            lookups = [address_of(out), *lookups[MOST_LOOKUPS:]]


def _cost(lengths: NDArray[np.int64], widths: Sequence[int]) -> int:
    """Each run, and each width, is made of pieces of the greatest width that fits in it."""
    pieces = np.array(widths)[np.searchsorted(widths, lengths, "right") - 1]
    widening = sum(wide // narrow for narrow, wide in pairwise(widths))
    return int(np.ceil(lengths / pieces).sum()) + widening + _PASS_COST * len(widths)


def _passes(runs: Runs, widths: Sequence[int]) -> list[_Pass]:
    along = np.eye(runs.starts.shape[1], dtype=np.int64)[runs.axis]
    passes = []
    for width, wider in pairwise([*widths, 0]):
        chosen = (runs.lengths >= width) & (runs.lengths < (wider or math.inf))
        starts, spare = runs.starts[chosen], runs.lengths[chosen] - width
        run, piece = np.nonzero(
            np.arange(0, spare.max(initial=0) + width, width) < spare[:, None] + width
        )
        offsets = starts[run] + np.outer(np.minimum(piece * width, spare[run]), along)
        passes.append((offsets, np.outer(np.arange(0, wider, width), along)))
    return passes[::-1]
