"""Finds each pixel's nearest site, in one pass for each axis.

A site is a 0 in a mask, or any other value among labels. A pass gives each pixel the least of
``square + weight * gap**2`` over its line. It takes the lines along the first axis, and returns
them along the last.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuarrays.model import Block, Region
from gpuarrays.ndimage.envelope import lower_envelope
from gpuarrays.ndimage.metric import Metric
from gpuarrays.runtime.arrays import as_computable, computable, module_of
from gpuarrays.runtime.kernel import WARP, Kernel, word_of

_SOURCE = Path(__file__).with_name("nearest.cu")
_TILE = 8
"""As in ``nearest.cu``."""
_NEAR = 32
"""The first launch of a pass looks this many of its strides away, at most."""


@dataclass(frozen=True)
class Nearest:
    """The function of a stencil. Of its `dtype`, floats are distances and integers are labels."""

    metric: Metric
    dtype: np.dtype[Any] | None = None
    """None gives the squares."""

    @property
    def _labels(self) -> bool:
        return self.dtype is not None and self.dtype.kind != "f"

    @property
    def bytes_per_value(self) -> int:
        """Two passes' arrays, the input in their order, and on the host doubles on the way out."""
        size = self.dtype.itemsize if self.dtype else 0
        return 2 * self.metric.dtype.itemsize + (3 * size + 2 if self._labels else size + 10)

    def __call__(self, window: Block, place: Region) -> Block:
        pixels = as_computable(window if self._labels else window.astype(bool, copy=False))
        found = self.search(pixels, None, place, list(self.metric.weights))
        return found.view(self.dtype) if self._labels else found

    def search(self, pixels: Block, squares: Block, place: Region, axes: Sequence[int]) -> Block:
        """Make the passes along `axes`, from pixels or else from the squares of earlier passes."""
        xp = module_of(squares if pixels is None else pixels)
        others = [axis for axis in range(len(place.shape)) if axis not in axes]
        pixels, squares = (
            None if one is None else xp.ascontiguousarray(one.transpose(*axes, *others))
            for one in (pixels, squares)
        )
        for axis in axes:
            one_pass = self._launch if Kernel.takes(xp.empty(0)) else self._on_host
            pixels, squares = one_pass(pixels, squares, axis, place.spans[axis], axis == axes[-1])
        found = pixels if squares is None else squares
        return xp.ascontiguousarray(found.transpose(np.argsort([*others, *axes]).tolist()))

    def _on_host(
        self, pixels: Block, squares: Block, axis: int, span: range, is_last: bool
    ) -> tuple[Block, Block]:
        metric = self.metric
        if squares is None:
            squares = ((pixels == 0) == self._labels) * metric.dtype.type(metric.limit)
        labels = pixels if self._labels else None
        labels, squares = lower_envelope(labels, squares, metric.weights[axis], metric.limit, span)
        if not is_last or self.dtype is None:
            return labels, squares
        return labels if self._labels else metric.distances(squares, self.dtype), None

    def _launch(
        self, pixels: Block, squares: Block, axis: int, span: range, is_last: bool
    ) -> tuple[Block, Block]:
        given, metric = squares if pixels is None else pixels, self.metric
        xp, length, lines = module_of(given), len(given), math.prod(given.shape[1:])
        dtype = np.dtype("f4") if self.dtype is None else computable(self.dtype)
        types = (dtype if self._labels else np.dtype("u1"), metric.dtype, dtype)
        kernel = Kernel(_SOURCE, "nearest", types, "#define FIRST true\n" * (squares is None))
        shape, is_done = (*given.shape[1:], len(span)), is_last and self.dtype is not None
        out = xp.empty(shape, dtype) if is_done or self._labels else None
        out_squares = None if is_done else xp.empty(shape, metric.dtype)
        counts = [len(span)]
        while min(metric.reach(axis), length) > _NEAR * _TILE ** (len(counts) - 1):
            counts.append(-(-counts[-1] // _TILE) + 1)
        bounds = None
        for level, count in reversed(list(enumerate(counts))):
            winners = xp.empty((count, lines), "i4") if level else None
            fields = [pixels, squares, length, lines, metric.weights[axis], metric.limit]
            fields += [span.start, _TILE**level, count, bounds, winners, out_squares, out]
            kernel(
                (-(-lines // WARP) * -(-count // WARP),),
                *(0 if field is None else field for field in fields),
                *map(word_of, (metric.unit, metric.cap)),
            )
            bounds = winners
        return out, out_squares
