"""Shrinks a source by area averaging, without ever holding it whole."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpuarrays.graph import Derived, LevelSource, choose_chunks
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import cast, finish, module_of
from gpuarrays.runtime.gpus import require_gpu


def shrink(source: LevelSource, height: int, width: int) -> Block:
    if source.device == "cuda":
        require_gpu()
    level = source.level
    blocks = choose_chunks(level, source.device, "auto")
    shape, chunks = list(source.shape), list(level.grain)
    for axis, length in ((level.y_axis, height), (level.x_axis, width)):
        # Each block of the result is made from about one block of the source.
        shape[axis], chunks[axis] = length, math.ceil(blocks[axis][0] * length / source.shape[axis])
    plane = level.y_axis, level.x_axis
    shrunk = _Shrunk(tuple(shape), source.dtype, source.device, source, plane)
    return finish(shrunk.to_dask(tuple(chunks)).compute(scheduler="threads"))


@dataclass(frozen=True)
class _Shrunk(Derived):
    plane: tuple[int, int]
    """The axes y and x."""

    def read(self, region: Region) -> Block:
        under = self._under(region)
        block = self.source.read(under)
        for axis in self.plane:
            span, start = region.spans[axis], under.spans[axis].start
            edges = (
                np.arange(span.start, span.stop + 1) * self.source.shape[axis] / self.shape[axis]
            )
            block = _average(block, axis, edges - start)
        return cast(block, self.dtype)

    def working_bytes(self, region: Region) -> int:
        under = self._under(region)
        return self.source.working_bytes(under) + 8 * under.size

    def _under(self, region: Region) -> Region:
        """The part of the source that a region covers."""
        for axis in self.plane:
            span, fine, coarse = region.spans[axis], self.source.shape[axis], self.shape[axis]
            covered = range(span.start * fine // coarse, -(-span.stop * fine // coarse))
            region = region.replace(axis, covered)
        return region


def _average(block: Block, axis: int, edges: NDArray[np.float64]) -> Block:
    """The mean between each two edges along an axis. A pixel counts by its share of the span."""
    xp = module_of(block)
    low, high = edges[:-1], edges[1:]
    pixels = np.floor(low) + np.arange(math.ceil((high - low).max()) + 1)[:, None]
    shares = (np.minimum(pixels + 1, high) - np.maximum(pixels, low)).clip(0) / (high - low)
    # A spare tap repeats the span's first pixel, so that a NaN next door stays next door.
    indices = xp.asarray(np.where(shares > 0, pixels, pixels[0]).astype(np.intp))
    weights = xp.asarray(shares, np.result_type(block.dtype, np.float32))
    weights = weights.reshape(*shares.shape, *(1,) * (block.ndim - axis - 1))
    return sum(
        block.take(index, axis) * weight for index, weight in zip(indices, weights, strict=True)
    )
