"""Shrinks a source by area averaging, without ever holding it whole."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from gpuarrays._util.progress import Advance, progress
from gpuarrays.graph import BlockOp, LevelSource, choose_chunks, map_regions
from gpuarrays.graph.windows import Window, window_of
from gpuarrays.model import Block, Region
from gpuarrays.ndimage.resample import Taps, nearest
from gpuarrays.runtime.arrays import cast, current_gpu, finish, module_of


def shrink(source: LevelSource, height: int, width: int) -> Block:
    # A new thread starts on the first GPU, and a training process may have chosen another.
    initializer = current_gpu().use if source.device == "cuda" else None
    level = source.level
    blocks = choose_chunks(level, source.device, "auto")
    shape, chunks = list(source.shape), list(level.native_chunks)
    for axis, length in ((level.y_axis, height), (level.x_axis, width)):
        # Each block of the result is made from about one block of the source.
        shape[axis], chunks[axis] = length, math.ceil(blocks[axis][0] * length / source.shape[axis])
    plane = level.y_axis, level.x_axis
    op = _Shrink(tuple(shape), source.dtype, source.shape, plane, source.is_discrete)
    array = map_regions(op, source.to_dask(blocks), chunks=tuple(chunks))
    with (
        progress("making a thumbnail") as advance,
        ThreadPoolExecutor(CPU_COUNT, initializer=initializer) as pool,
    ):
        callbacks = [_counting(advance)] if advance else None
        return finish(array.compute(scheduler="threads", pool=pool, callbacks=callbacks))


def _counting(advance: Advance) -> tuple[Any, ...]:
    """dask's five callbacks, of which the fourth follows each task."""

    def count(key: Any, result: Any, graph: Any, state: dict[str, Any], worker: Any) -> None:
        done = len(state["finished"])
        left = sum(len(state[kind]) for kind in ("waiting", "ready", "running"))
        advance(done / (done + left))

    advance(0)
    return None, None, None, count, None


@dataclass(frozen=True, eq=False)
class _Shrink(BlockOp):
    fine: tuple[int, ...]
    """The input's shape."""
    plane: tuple[int, int]
    """The axes y and x."""
    discrete: bool

    def needs(self, region: Region) -> Sequence[Window]:
        return [window_of(self._under(region))]

    def apply(self, region: Region, *windows: Block) -> Block:
        (block,), under = windows, self._under(region)
        for axis in self.plane:
            span, start = region.spans[axis], under.spans[axis].start
            if self.discrete:
                picks = nearest(self.fine[axis], self.shape[axis], span) - start
                block = block.take(module_of(block).asarray(picks), axis)
                continue
            edges = np.arange(span.start, span.stop + 1) * self.fine[axis] / self.shape[axis]
            block = Taps.between(edges[:-1] - start, edges[1:] - start).apply(block, axis)
        return cast(block, self.dtype)

    def working_bytes(self, region: Region) -> int:
        return 8 * self._under(region).size

    def _under(self, region: Region) -> Region:
        """The part of the input that a region covers."""
        for axis in self.plane:
            span, fine, coarse = region.spans[axis], self.fine[axis], self.shape[axis]
            covered = range(span.start * fine // coarse, -(-span.stop * fine // coarse))
            region = region.replace(axis, covered)
        return region
