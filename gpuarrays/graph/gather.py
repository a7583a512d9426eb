"""Tasks that work on any windows of their inputs, whatever the chunks.

A source's window is read by the task itself. Any other array's is cut from the blocks it touches.
The thin borders of a block that other tasks need are first copied out. So only borders cross
between workers, and a block need not wait for all its neighbours' tasks to end.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask.array as da

from gpuarrays.graph.arguments import unmasked
from gpuarrays.graph.find_source import chain_for
from gpuarrays.graph.plan import Call, Plan
from gpuarrays.graph.source import Source
from gpuarrays.graph.windows import Grid, Window, join, shape_of
from gpuarrays.model import Block, Chunks, Device, Region
from gpuarrays.runtime.arrays import device_of, finish, to_device
from gpuarrays.runtime.memory import require_room, reserve
from gpuarrays.workers.tasks import Portable, task

_THIN = 4
"""A part is copied out as a border if its block is this many times as large."""


class Inputs:
    """Makes the tasks of a layer that reads windows of some arrays."""

    def __init__(
        self,
        name: str,
        arrays: Sequence[da.Array],
        chunks: Chunks = (),
        *,
        from_blocks: bool = False,
    ) -> None:
        """The windows are about as large as `chunks`, and along further axes as an array's own.

        With `from_blocks`, no source is read anew.
        """
        self._name, self.arrays = name, arrays
        self.sources = [
            None if from_blocks else chain_for(array, chunks + array.chunks[len(chunks) :])
            for array in arrays
        ]
        self._keys = [source.keys if source else [] for source in self.sources]
        self._grids = [Grid(array.chunks) for array in arrays]
        self._borders: defaultdict[tuple[Any, Any], set[Region]] = defaultdict(set)

    def task(
        self,
        function: Callable[..., Any],
        windows: Sequence[Window],
        working_bytes: int,
        *keys: Any,
    ) -> tuple[Any, ...]:
        """Calls `function` with a window of each array, and then with the values of `keys`.

        The windows arrive on the first array's device. `working_bytes` is the function's memory.
        """
        parts = [
            _Read(source, window) if source else self._cut(n, window)
            for n, (source, window) in enumerate(zip(self.sources, windows, strict=True))
        ]
        needed = [key for part in parts if isinstance(part, _Cut) for key, _ in part.pieces]
        needed += [key for each in self._keys for key in each]
        job = Job(function, parts, working_bytes, keys, list(dict.fromkeys([*needed, *keys])))
        return (job, *job.keys)

    def with_borders(self, tasks: Mapping[Any, Any]) -> dict[Any, Any]:
        """The whole layer: these tasks, and those that copy out the borders for them."""
        borders = {
            border: (partial(_copy_borders, sorted(parts, key=repr)), block)
            for (border, block), parts in self._borders.items()
        }
        return {**borders, **tasks}

    def _cut(self, number: int, window: Window) -> "_Cut":
        array, (sizes, found) = self.arrays[number], self._grids[number].cut(window)
        pieces = []
        for index, part in found:
            key = block = (array.name, *index)
            if _THIN * part.size <= math.prod(map(tuple.__getitem__, array.chunks, index)):
                key = (f"border{number}-{self._name}", *index)
                self._borders[key, block].add(part)
            pieces.append((key, part))
        return _Cut(sizes, pieces, math.prod(shape_of(window)) * array.itemsize)


class _Read(NamedTuple):
    source: Source
    window: Window

    @property
    def nbytes(self) -> int:
        return math.prod(shape_of(self.window)) * self.source.dtype.itemsize


class _Cut(NamedTuple):
    sizes: Chunks
    pieces: Sequence[tuple[Any, Region]]
    """The key of a block or of its borders, and a place in the block."""
    nbytes: int

    def device(self, results: Mapping[Any, Any]) -> Device:
        return device_of(next(iter(self._arrays(results))))

    def joined(self, results: Mapping[Any, Any]) -> Block:
        device = self.device(results)
        return join(self.sizes, (to_device(part, device) for part in self._arrays(results)))

    def _arrays(self, results: Mapping[Any, Any]) -> Iterable[Block]:
        for key, part in self.pieces:
            yield unmasked(results[key][part if isinstance(results[key], dict) else part.key])


@dataclass(frozen=True, eq=False)
class Job(Portable):
    """The function of one task. It is called with the results of `keys`."""

    function: Callable[..., Any]
    windows: Sequence[_Read | _Cut]
    working_bytes: int
    passed_on: Sequence[Any]
    """The keys whose results follow the windows among the function's arguments."""
    keys: Sequence[Any]

    def __call__(self, *results: Any) -> Any:
        return self.together((), *results)[0]

    @task
    def together(self, others: Sequence["Job"], *values: Any) -> list[Any]:
        """Run this job and others, so that they share their reads. It takes the keys of each."""
        jobs = self, *others
        results = dict(zip((key for job in jobs for key in job.keys), values, strict=True))
        devices = {
            part.device(results) if isinstance(part, _Cut) else part.source.device
            for job in jobs
            for part in job.windows
        }
        device: Device = "cuda" if "cuda" in devices else "cpu"
        require_room(device, max(sum(part.nbytes for part in job.windows) for job in jobs))
        plan = Plan([job._call(results) for job in jobs], results)
        with reserve(device, plan.peak_bytes):
            return plan.run()

    def _call(self, results: Mapping[Any, Any]) -> Call:
        def run(*read: Block) -> Any:
            blocks = iter(read)
            first, *others = (
                part.joined(results) if isinstance(part, _Cut) else next(blocks)
                for part in self.windows
            )
            others = [to_device(other, device_of(first)) for other in others]
            result = self.function(first, *others, *(results[key] for key in self.passed_on))
            finish(first)
            return result

        cut = sum(part.nbytes for part in self.windows if isinstance(part, _Cut))
        reads = [part for part in self.windows if isinstance(part, _Read)]
        return Call(run, reads, self.working_bytes + cut)


@task
def _copy_borders(parts: Sequence[Region], block: Block) -> dict[Region, Block]:
    borders = {part: block[part.key].copy() for part in parts}
    finish(block)
    return borders
