"""Levels of which any part takes much of the work for the whole, as with labels or an FFT."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any

import dask.array as da
from numpy.typing import NDArray

from gpuarrays.graph.arrays import to_numpy
from gpuarrays.graph.find_source import source_of
from gpuarrays.viewer.cost import graph_cost

_SHARE = 1 / 3
"""A level is kept if one pixel takes this much of the work for all of them."""


class Kept:
    """Each such level is computed once, into host memory, rather than at every move."""

    def __init__(self, levels: Sequence[Any]) -> None:
        self._levels, self._lock = levels, Lock()
        self._costs: dict[int, int | None] = {}
        self.arrays: dict[int, NDArray[Any]] = {}

    def due(self, level: int, room: float) -> int | None:
        """The cost of a level that is worth keeping, fits in `room` bytes, and is not kept yet."""
        if level in self.arrays or self._levels[level].nbytes > room:
            return None
        if level not in self._costs:
            self._costs[level] = _shared_cost(self._levels[level])
        return self._costs[level]

    def fill(self, level: int, compute: Callable[[da.Array], NDArray[Any]]) -> None:
        with self._lock:
            if level not in (arrays := self.arrays):
                arrays[level] = compute(to_numpy(self._levels[level]))

    def clear(self) -> None:
        self.arrays = {}  # A new one, so that a level that is being computed is lost too.


def _shared_cost(array: Any) -> int | None:
    # One layer holds its blocks, or reads them.
    if not isinstance(array, da.Array) or len(array.dask.layers) == 1 or source_of(array):
        return None
    whole = graph_cost(array)
    return whole if graph_cost(array[(slice(1),) * array.ndim]) >= _SHARE * whole else None
