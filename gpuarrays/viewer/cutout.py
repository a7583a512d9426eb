"""A rectangle of one plane, shrunk where it is computed and then brought to the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from numpy.typing import NDArray

from gpuarrays.graph import LevelSource, Source
from gpuarrays.graph.arguments import unmasked
from gpuarrays.graph.views import Pick, indexed
from gpuarrays.model import Block, Region, along
from gpuarrays.runtime.arrays import cast, module_of, to_host
from gpuarrays.viewer.cost import graph_cost
from gpuarrays.workers.tasks import task

_PIECE = 2048
"""The edge of what one task reads."""


@dataclass(frozen=True, eq=False)
class Cutout:
    """Each pixel is the mean of `step` by `step`, or the middle one of them if `discrete`."""

    array: Any
    source: Source | None
    picks: tuple[Pick, ...]
    axes: str
    """Those that the picks keep: y, x and perhaps c."""
    step: int
    discrete: bool

    @property
    def cost(self) -> int:
        """About how many bytes are worked through to compute it."""
        if self.source:
            picked = indexed(self.source, self.picks)
            cost = picked.working_bytes(whole := Region.whole(picked.shape))
            pairs = zip(self.source.native_chunks, self.picks, strict=True)
            depth = math.prod(edge for edge, pick in pairs if isinstance(pick, int))
            if isinstance(self.source, LevelSource) and depth > 1:  # Without the scratch space.
                return min(cost, depth * whole.size * self.source.dtype.itemsize)
            return cost
        if isinstance(self.array, da.Array):
            return graph_cost(self._channels(self._rectangle()))
        on_disk = isinstance(self.array.base, np.memmap)
        return int(self._rectangle().nbytes) if on_disk else 0

    @property
    def native_edge(self) -> float:
        """The longer edge of what is computed together. A smaller cutout may cost as much."""
        if self.source:
            pairs = zip(self.source.native_chunks, self.picks, strict=True)
            return max(edge for edge, pick in pairs if isinstance(pick, range))
        return math.inf if isinstance(self.array, da.Array) else 1

    @property
    def spans_the_plane(self) -> bool:
        pairs = zip(self.picks, self.array.shape, strict=True)
        return all(len(pick) == length for pick, length in pairs if isinstance(pick, range))

    def pixels(self) -> Any:
        """As (y, x, c) on the host. They are lazy if the array is."""
        plane = self.axes.index("y"), self.axes.index("x")
        shrink = partial(_shrink, plane, self.step, self.discrete)
        if isinstance(self.array, da.Array):
            pieces = self._pieces()
            chunks = [
                tuple(-(-n // self.step) for n in sizes) if axis in plane else sizes
                for axis, sizes in enumerate(pieces.chunks)
            ]
            meta = np.empty((0,) * pieces.ndim, pieces.dtype)
            pixels = pieces.map_blocks(shrink, chunks=tuple(chunks), meta=meta)
        else:
            pixels = self._channels(shrink(self._rectangle()))
        pixels = pixels.transpose([self.axes.index(axis) for axis in "yxc" if axis in self.axes])
        return pixels if "c" in self.axes else pixels[..., None]

    def _pieces(self) -> da.Array:
        """The rectangle, in blocks whose edges are multiples of the step."""
        if self.source:
            picked = indexed(self.source, self.picks)
            # A small block may stand for much work, as one of a value for each window does.
            pairs = zip(self.array.chunksize, self.picks, strict=True)
            blocks = (min(edge, _PIECE) for edge, pick in pairs if not isinstance(pick, int))
            edges = [max(pair) for pair in zip(blocks, picked.native_chunks, strict=True)]
            return picked.to_dask(normalize_chunks(self._aligned(edges), picked.shape))
        cut: da.Array = self._channels(self._rectangle())
        if self.step > 1:
            cut = cut.rechunk(self._aligned(cut.chunksize), method="tasks")
        return cut

    def _aligned(self, edges: Sequence[Any]) -> tuple[int, ...]:
        pairs = zip(self.axes, edges, strict=True)
        return tuple(-1 if axis == "c" else edge + -edge % self.step for axis, edge in pairs)

    def _rectangle(self) -> Any:
        """With all its channels."""
        key = (
            slice(p.start, p.stop)
            if isinstance(p, range)
            else p
            if isinstance(p, int)
            else slice(None)
            for p in self.picks
        )
        return self.array[tuple(key)]

    def _channels(self, pixels: Any) -> Any:
        if "c" not in self.axes:
            return pixels
        axis, (wanted,) = self.axes.index("c"), (p for p in self.picks if isinstance(p, tuple))
        whole = wanted == tuple(range(pixels.shape[axis]))
        return pixels if whole else pixels[along(axis, list(wanted))]


@task
def _shrink(plane: tuple[int, int], step: int, discrete: bool, block: Block) -> NDArray[Any]:
    xp, dtype = module_of(unmasked(block)), block.dtype
    for axis in sorted(plane) if step > 1 else ():
        length = block.shape[axis]
        if discrete:
            middles = np.minimum(np.arange(0, length, step) + step // 2, length - 1)
            block = block.take(xp.asarray(middles), axis)
            continue
        real, whole = np.result_type(dtype, "f4"), length - length % step
        groups = (*block.shape[:axis], whole // step, step, *block.shape[axis + 1 :])
        means = [block[along(axis, slice(whole))].reshape(groups).mean(axis + 1, real)]
        if whole < length:
            means.append(block[along(axis, slice(whole, None))].mean(axis, real, keepdims=True))
        block = xp.concatenate(means, axis)
    return to_host(cast(block, dtype))
