"""Tasks that work on any windows of their inputs, whatever the chunks.

A source's window is read by the task itself, and one of labels is painted from their runs.
Any other array's is cut from the blocks it touches. The thin borders of a block that other tasks
need are first copied out. So only borders cross between workers, and a block need not wait for all
its neighbours' tasks to end.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from gpuarrays.graph.arguments import unmasked
from gpuarrays.graph.build import graph_of
from gpuarrays.graph.consumers import Consumers
from gpuarrays.graph.find_source import chain_for
from gpuarrays.graph.plan import Call, Plan
from gpuarrays.graph.runs import Unpainted
from gpuarrays.graph.shared_read import SharedRead
from gpuarrays.graph.source import Source
from gpuarrays.graph.windows import Grid, Window, count_values, join
from gpuarrays.model import Block, Chunks, Device, Region
from gpuarrays.pointwise import Formula, deferred, evaluated, stored
from gpuarrays.runtime.arrays import device_of, finish, to_device
from gpuarrays.runtime.memory import require_room, reserve
from gpuarrays.workers.handover import wait_for_room
from gpuarrays.workers.tasks import Portable, task

_THIN = 4
"""A part is copied out as a border if its block is this many times as large."""
_MOST_SHARED_LEVELS = 2


class Painted(MaterializedLayer):
    """An array's layer that also has an `Unpainted` for each block, under the name `unpainted`."""

    def __init__(self, tasks: Mapping[Any, Any], unpainted: str, working_bytes: int) -> None:
        """`working_bytes` is the most that it takes to paint a block."""
        super().__init__(tasks)
        self.unpainted, self.working_bytes = unpainted, working_bytes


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
        self._name, self._arrays = name, arrays
        self.sources = [
            None if from_blocks else chain_for(array, chunks + array.chunks[len(chunks) :])
            for array in arrays
        ]
        self._keys = [source.keys if source else [] for source in self.sources]
        self._grids = [Grid(array.chunks) for array in arrays]
        self._borders: defaultdict[tuple[Any, Any], set[Region]] = defaultdict(set)
        self._shares: dict[str, str] = {}
        """By a level's token, the name of the tasks that give a `SharedRead` for each block."""
        self._count = 0

    def share_reads(self, chunks: Chunks) -> None:
        """Share with other layers that have a task for each of these blocks, in C order.

        A layer that waits for other work does not, since the pixels would be held until it ran.
        """
        levels = {level.token: level for each in self.sources if each for level in each.origins}
        if all(self.sources) and not any(self._keys) and len(levels) <= _MOST_SHARED_LEVELS:
            grid = [sizes for sizes in chunks if len(sizes) > 1]
            for token, level in levels.items():
                self._shares[token] = f"shared-read-{tokenize(token, level.file.revision, grid)}"

    def task(
        self,
        function: Callable[..., Any],
        windows: Sequence[Window],
        working_bytes: int,
        *keys: Any,
        takes_formulas: bool = False,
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
        shares = {token: (name, self._count) for token, name in self._shares.items()}
        self._count += 1
        # With a single input, dask would fuse it into the task, and other layers would not find it.
        needed += [*shares.values(), *self._shares.values(), *keys]
        needed = list(dict.fromkeys(needed))
        job = _Job(function, parts, working_bytes, takes_formulas, keys, shares, needed)
        return (job, *job.keys)

    def graph(
        self,
        tasks: Mapping[Any, Any],
        *others: Any,
        layer: Callable[[dict[Any, Any]], MaterializedLayer] = MaterializedLayer,
    ) -> HighLevelGraph:
        """The graph of these tasks, which may also use the collections `others`.

        A source's own layers stay in the graph, unused, to tell how much work it is.
        """
        own: dict[Any, Any] = {
            border: (partial(_copy_borders, sorted(parts, key=repr)), block)
            for (border, block), parts in self._borders.items()
        }
        for name in self._shares.values():
            own |= {name: (bool,)} | {(name, n): (SharedRead,) for n in range(self._count)}
        graph = graph_of(self._name, layer({**own, **tasks}), *self._arrays, *others)
        # Or dask would fuse these layers into the unused ones, and their keys would be gone.
        graph.dependencies[self._name].update(key[0] for each in self._keys for key in each)
        return graph

    def _cut(self, number: int, window: Window) -> "_Cut":
        array, (sizes, found) = self._arrays[number], self._grids[number].cut(window)
        nbytes, pieces = count_values(window) * array.itemsize, []
        if isinstance(layer := array.dask.layers.get(array.name), Painted):
            pieces = [((layer.unpainted, *index), part) for index, part in found]
            return _Cut(sizes, pieces, nbytes, layer.working_bytes)
        for index, part in found:
            key = block = (array.name, *index)
            if _THIN * part.size <= math.prod(map(tuple.__getitem__, array.chunks, index)):
                key = (f"border{number}-{self._name}", *index)
                self._borders[key, block].add(part)
            pieces.append((key, part))
        return _Cut(sizes, pieces, nbytes)


class _Read(NamedTuple):
    source: Source
    window: Window

    @property
    def nbytes(self) -> int:
        return count_values(self.window) * self.source.dtype.itemsize


class _Cut(NamedTuple):
    sizes: Chunks
    pieces: Sequence[tuple[Any, Region]]
    """The key of a block or of its borders, and a place in the block."""
    nbytes: int
    working_bytes: int = 0

    def device(self, results: Mapping[Any, Any]) -> Device:
        if isinstance(held := results[self.pieces[0][0]], Unpainted):
            return held.device
        return device_of(next(iter(self._arrays(results))))

    def joined(self, results: Mapping[Any, Any]) -> Block:
        device = self.device(results)
        return join(self.sizes, (to_device(part, device) for part in self._arrays(results)))

    def _arrays(self, results: Mapping[Any, Any]) -> Iterable[Block]:
        for key, part in self.pieces:
            if isinstance(held := results[key], Unpainted):
                yield held.paint(part)
            else:
                yield unmasked(held[part if isinstance(held, dict) else part.key])


@dataclass(frozen=True, eq=False)
class _Job(Portable):
    """The function of one task. It is called with the results of `keys`."""

    function: Callable[..., Any]
    windows: Sequence[_Read | _Cut]
    working_bytes: int
    takes_formulas: bool
    passed_on: Sequence[Any]
    """The keys whose results follow the windows among the function's arguments."""
    shares: Mapping[str, Any]
    """By a level's token, the key of its `SharedRead`."""
    keys: Sequence[Any]

    def __call__(self, *values: Any) -> Any:
        result = self._compute(consumers := Consumers(), *values)
        if consumers.only_reduce and isinstance(result := deferred(result), Formula):
            consumers.keep_reservations()
        return result

    @task
    def _compute(self, consumers: Consumers, *values: Any) -> Any:
        results = dict(zip(self.keys, values, strict=True))
        results |= {token: results[key] for token, key in self.shares.items()}
        reads = [part for part in self.windows if isinstance(part, _Read)]
        cuts = [part for part in self.windows if isinstance(part, _Cut)]
        devices = [part.source.device for part in reads] + [part.device(results) for part in cuts]
        device: Device = "cuda" if "cuda" in devices else "cpu"
        require_room(device, sum(part.nbytes for part in self.windows))
        size = max([self.working_bytes, *(part.working_bytes for part in cuts)])
        size += sum(part.nbytes for part in cuts)
        plan = Plan(Call(partial(self._run, results), reads, size, self.takes_formulas), results)
        with reserve(device, plan.peak_bytes):
            result = plan.run()
            if consumers.are_unplanned and device_of(result) == "cuda":
                wait_for_room(result)
            return result

    def _run(self, results: Mapping[Any, Any], *read: Block) -> Any:
        blocks = iter(read)
        first, *others = (
            part.joined(results) if isinstance(part, _Cut) else next(blocks)
            for part in self.windows
        )
        others = [to_device(evaluated(other), device_of(stored(first))) for other in others]
        result = self.function(first, *others, *(results[key] for key in self.passed_on))
        finish(stored(first))
        return result


@task
def _copy_borders(parts: Sequence[Region], block: Block) -> dict[Region, Block]:
    borders = {part: block[part.key].copy() for part in parts}
    finish(block)
    return borders
