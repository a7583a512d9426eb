"""Tasks that work on any window of their input, whatever its chunks.

A source's window is read by the task itself. Any other array's is cut from the blocks it touches.
The thin parts of a block that other tasks need are first copied out, as its rim. So only rims
cross between workers, and a block need not wait for all its neighbours' tasks to end.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import dask.array as da
from dask.highlevelgraph import HighLevelGraph

from gpuarrays.graph.arguments import unmasked
from gpuarrays.graph.find_source import source_for
from gpuarrays.graph.source import Source
from gpuarrays.graph.windows import Grid, Window, box_of, join, read_window
from gpuarrays.model import Block, Chunks, Device, Region
from gpuarrays.runtime.arrays import device_of, finish, to_device
from gpuarrays.runtime.memory import require_room, reserve
from gpuarrays.workers.tasks import task

T = TypeVar("T")

_THIN = 4
"""A part goes by the rim if its block is this many times as large."""


class Inputs:
    """Makes the tasks of a layer that reads the same windows of some arrays."""

    def __init__(
        self,
        name: str,
        arrays: Sequence[da.Array],
        chunks: Chunks | None = None,
        *,
        from_blocks: bool = False,
    ) -> None:
        """The windows are about as large as `chunks`, which by default are the first array's.

        With `from_blocks`, no source is read anew.
        """
        self.chunks: Chunks = chunks or arrays[0].chunks
        self._name, self._arrays = name, arrays
        self._sources = [
            None if from_blocks else source_for(a, self.chunks + a.chunks[len(self.chunks) :])
            for a in arrays
        ]
        self._grids = [Grid(array.chunks) for array in arrays]
        self._rims: defaultdict[tuple[Any, Any], set[Region]] = defaultdict(set)

    def task(
        self, function: Callable[..., Any], window: Window, bytes_per_value: int, *keys: Any
    ) -> tuple[Any, ...]:
        """Calls `function` with each array's window, and then with the values of `keys`.

        The windows are on the first array's device. Axes that `window` leaves out are whole.
        `bytes_per_value` is the function's peak memory over the size of the window.
        """
        fetches: list[_Read | _Cut] = []
        held = 0
        for n, (array, source) in enumerate(zip(self._arrays, self._sources, strict=True)):
            whole = [*window, *([range(length)] for length in array.shape[len(window) :])]
            held += array.itemsize * box_of(whole).size
            fetches.append(_Read(source, whole) if source else self._cut(n, whole))
        needed = [key for fetch in fetches for key in fetch.keys]
        size = held + bytes_per_value * box_of(window).size
        return (partial(_run, function, fetches, held, size), *needed, *keys)

    def graph(self, tasks: Mapping[Any, Any], *others: Any) -> HighLevelGraph:
        """A source's own layers stay in the graph, unused, to tell which files it reads."""
        rims = {
            rim: (partial(_copy_rim, sorted(parts, key=repr)), block)
            for (rim, block), parts in self._rims.items()
        }
        collections: list[Any] = [*self._arrays, *others]
        return HighLevelGraph.from_collections(self._name, {**rims, **tasks}, collections)

    def _cut(self, number: int, window: Window) -> "_Cut":
        array, (sizes, pieces) = self._arrays[number], self._grids[number].cut(window)
        parts = []
        for index, part in pieces:
            key = block = (array.name, *index)
            if _THIN * part.size <= math.prod(map(tuple.__getitem__, array.chunks, index)):
                key = (f"rim{number}-{self._name}", *index)
                self._rims[key, block].add(part)
            parts.append((key, part))
        return _Cut(sizes, parts)


@dataclass(frozen=True)
class _Read:
    source: Source
    window: Window
    keys = ()

    def device(self, values: Mapping[Any, Any]) -> Device:
        return self.source.device

    def working_bytes(self) -> int:
        return self.source.working_bytes(box_of(self.window))

    def __call__(self, values: Mapping[Any, Any]) -> Block:
        return read_window(self.source, self.window)


@dataclass(frozen=True)
class _Cut:
    sizes: Chunks
    parts: Sequence[tuple[Any, Region]]
    """The key of a block or of its rim, and a place in the block."""

    @property
    def keys(self) -> list[Any]:
        return list(dict(self.parts))

    def device(self, values: Mapping[Any, Any]) -> Device:
        return device_of(next(iter(self._arrays(values))))

    def working_bytes(self) -> int:
        return 0

    def __call__(self, values: Mapping[Any, Any]) -> Block:
        device = self.device(values)
        return join(self.sizes, (to_device(part, device) for part in self._arrays(values)))

    def _arrays(self, values: Mapping[Any, Any]) -> Iterable[Block]:
        for key, part in self.parts:
            yield unmasked(values[key][part if isinstance(values[key], dict) else part.key])


@task
def _copy_rim(parts: Sequence[Region], block: Block) -> dict[Region, Block]:
    rim = {part: block[part.key].copy() for part in parts}
    finish(block)
    return rim


@task
def _run(
    function: Callable[..., T], fetches: Sequence[_Read | _Cut], held: int, size: int, *values: Any
) -> T:
    keys = [key for fetch in fetches for key in fetch.keys]
    by_key = dict(zip(keys, values, strict=False))
    device = fetches[0].device(by_key)
    require_room(device, held)
    with reserve(device, max(size, *(fetch.working_bytes() for fetch in fetches))):
        first = fetches[0](by_key)
        others = (to_device(fetch(by_key), device_of(first)) for fetch in fetches[1:])
        result = function(first, *others, *values[len(keys) :])
        finish(first)
        return result
