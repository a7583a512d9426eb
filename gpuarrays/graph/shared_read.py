"""Lets the tasks of different passes share what they read from a file.

Each pass over a level makes its task for a block depend on one `SharedRead`, under a key that all
such passes arrive at. dask then runs those tasks one after the other, and drops the object, with
the pixels in it, when the last has ended. So no pass has to know which others are computed.

An ordinary task that read the block would hold it outside the memory budget, and would not know how
wide a halo to read. An optimiser of our own would not see arrays and tables together.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import finish, module_of


class SharedRead:
    def __init__(self) -> None:
        self._blocks: dict[Region, Block] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another worker reads for itself, which is quicker than a transfer."""
        return SharedRead, ()

    def get(self, region: Region, read: Callable[[Region], Block]) -> Block:
        """A region's pixels. Only those that no earlier task has read are passed to `read`."""
        with self._lock:
            held = max(self._blocks, key=lambda each: region.common(each).size, default=None)
            if held is None or 2 * (common := region.common(held)).size <= region.size:
                self._blocks[region] = finish(read(region))
                return self._blocks[region]
            known = self._blocks[held][common.within(held)]
        if common == region:
            return known
        block = module_of(known).empty(region.shape, known.dtype)
        block[common.within(region)] = known
        for part in _margins(region, common):
            block[part.within(region)] = read(part)
        return block


def _margins(outer: Region, inner: Region) -> Iterator[Region]:
    """Boxes that together make up the rest of `outer`."""
    for axis, (wide, narrow) in enumerate(zip(outer, inner, strict=True)):
        for span in filter(None, (range(wide.start, narrow.start), range(narrow.stop, wide.stop))):
            yield outer.replace(axis, span)
        outer = outer.replace(axis, narrow)
