"""Passes: layers that go through a whole array for small results, such as its statistics.

A pass over a source reads it anew, so that no block is held for what comes after. Passes that are
computed together, and that wait for the same earlier ones, share their reads. That is arranged
through dask's hook for optimising a collection, and values do not depend on it.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import dask.array as da
from dask.base import tokenize
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from gpuarrays.graph.gather import Inputs, Job
from gpuarrays.model import Chunks


class Pass(MaterializedLayer):
    def __init__(self, inputs: Inputs, tasks: Mapping[Any, Any], chunks: Chunks, end: Any) -> None:
        """`tasks` hold a `Job` for each block of `chunks`, in order. The key `end` needs all."""
        super().__init__(inputs.with_borders(tasks))
        self.end = end
        self.grid = tuple(sizes for sizes in chunks if len(sizes) > 1)
        self.levels = {level.token for each in inputs.sources if each for level in each.origins}
        self.reads_only_files = all(inputs.sources)

    @property
    def jobs(self) -> dict[Any, Job]:
        return {key: job for key, (job, *_) in self.items() if isinstance(job, Job)}


def _optimize(graph: Any, keys: Any, **options: Any) -> Any:
    wanted = list(flatten([keys]))
    if isinstance(graph, HighLevelGraph):
        graph = _with_shared_reads(graph, wanted)
    # Fusing for a table would hide the blocks that it shares with arrays computed beside it.
    has_table = any(isinstance(key, str) for key in wanted)
    return (Delayed if has_table else da.Array).__dask_optimize__(graph, keys, **options)


class Summary(Delayed):
    """The result of passes. dask optimises it together with every `SummaryArray`."""

    __slots__ = ()
    __dask_optimize__ = staticmethod(_optimize)

    def __init__(self, key: str, tasks: Mapping[Any, Any], inputs: Sequence[Any]) -> None:
        graph = HighLevelGraph.from_collections(key, tasks, inputs)
        super().__init__(key, graph)  # type: ignore[no-untyped-call]


class SummaryArray(da.Array):
    """An array from passes over files."""

    __slots__ = ()
    __dask_optimize__ = staticmethod(_optimize)


def array_kind(result: Any) -> type[da.Array]:
    """What was computed from blocks stays with dask's optimiser, which shares those blocks."""
    return SummaryArray if all(each.reads_only_files for each in passes_in([result])) else da.Array


def passes_in(collections: Iterable[Any]) -> list[Pass]:
    layers = (layer for each in collections for layer in each.dask.layers.values())
    return [layer for layer in layers if isinstance(layer, Pass)]


@dataclass(eq=False)
class _Group:
    waits_for: frozenset["_Group"]
    passes: dict[str, Pass]

    def takes(self, other: Pass, waits_for: frozenset["_Group"]) -> bool:
        return waits_for == self.waits_for and any(
            (own.grid, own.annotations) == (other.grid, other.annotations)
            and own.levels & other.levels
            for own in self.passes.values()
        )


def _groups(graph: HighLevelGraph, keys: Sequence[Any]) -> list[_Group]:
    """No pass of a group depends on another, since all of them wait for the same groups."""
    needed = graph.cull(set(keys)).get_all_external_keys()
    groups: list[_Group] = []
    before: dict[str, frozenset[_Group]] = {}
    for name in TopologicalSorter(graph.dependencies).static_order():
        before[name] = waits = frozenset().union(*map(before.__getitem__, graph.dependencies[name]))
        if isinstance(layer := graph.layers[name], Pass) and layer.end in needed:
            if not (group := next((each for each in groups if each.takes(layer, waits)), None)):
                groups.append(group := _Group(waits, {}))
            group.passes[name] = layer
            before[name] |= {group}
    return groups


def _with_shared_reads(graph: HighLevelGraph, keys: Sequence[Any]) -> HighLevelGraph:
    if sum(isinstance(layer, Pass) for layer in graph.layers.values()) < 2:
        return graph
    layers, dependencies = dict(graph.layers), dict(graph.dependencies)
    for group in (each for each in _groups(graph, keys) if len(each.passes) > 1):
        names = sorted(group.passes)
        shared, tasks = f"passes-{tokenize(names)}", dict[Any, Any]()
        blocks = zip(*(group.passes[name].jobs.items() for name in names), strict=True)
        for name in names:
            tasks |= layers[name]
        for number, block in enumerate(blocks):
            first, *others = jobs = [job for _, job in block]
            needs = (key for job in jobs for key in job.keys)
            tasks[shared, number] = (partial(first.together, others), *needs)
            for n, (key, _) in enumerate(block):
                tasks[key] = (operator.getitem, (shared, number), n)
        layers[shared] = MaterializedLayer(tasks, layers[names[0]].annotations)
        dependencies[shared] = set().union(*map(dependencies.__getitem__, names))
        for name in names:
            layers[name], dependencies[name] = MaterializedLayer({}), {shared}
    return HighLevelGraph(layers, dependencies)
