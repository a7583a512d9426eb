"""Regular grids of patches, and how much tissue each patch has."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gpuarrays.model.tiles import Column
from gpuarrays.ndimage.resample import Taps
from gpuarrays.slide.loader.cutter import Cutter

_MASK_PIXELS_PER_PATCH = 8
_MASK_EDGES = 1024, 4096


class Grid:
    """Starts at the top left, and goes on until the level is covered."""

    def __init__(self, cutter: Cutter, stride: tuple[int, int]) -> None:
        self._cutter, self._lengths = cutter, [cutter.source.shape[n] for n in cutter.plane]
        self._starts = []
        axes = zip(self._lengths, cutter.extent, cutter.size, stride, strict=True)
        for length, extent, size, step in axes:
            pixels = max(1, step * extent / size)
            count = 1 + math.ceil(max(0, length - extent) / pixels)
            starts = np.rint(np.arange(count) * pixels)
            self._starts.append(starts[starts < length])

    def __len__(self) -> int:
        return math.prod(map(len, self._starts))

    def locations(self, kept: NDArray[np.bool_] | None = None) -> Column:
        """Row by row, as (x, y) in level 0."""
        y, x = (np.rint(at * self._cutter.downsample).astype(np.int64) for at in self._starts)
        rows, columns = np.nonzero(np.ones((len(y), len(x)), bool) if kept is None else kept)
        return np.column_stack((x[columns], y[rows]))

    @property
    def mask_edge(self) -> int:
        """How long a mask should be to judge these patches."""
        patches = max(self._lengths) / min(self._cutter.extent)
        return int(np.clip(_MASK_PIXELS_PER_PATCH * patches, *_MASK_EDGES))

    def shares(self, mask: NDArray[np.bool_]) -> NDArray[Any]:
        """How much of each patch a mask of the slide covers. Padding counts against it."""
        down, across = (self._weights(axis, mask.shape[axis]) for axis in (0, 1))
        # Rounding lets a patch that is covered entirely reach 1.
        return np.asarray(across @ (down @ mask).T).T.round(9)

    def _weights(self, axis: int, cells: int) -> Any:
        """A sparse matrix from a mask's cells to patches."""
        starts, length, extent = self._starts[axis], self._lengths[axis], self._cutter.extent[axis]
        stops = np.minimum(starts + extent, length)
        indices, weights = Taps.between(starts * cells / length, stops * cells / length)
        patches = np.broadcast_to(np.arange(len(starts)), indices.shape)
        values = (weights * (stops - starts) / extent).ravel()
        return sparse.csr_array((values, (patches.ravel(), indices.ravel())), (len(starts), cells))
