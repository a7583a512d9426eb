"""Computes an array again for a later pass, since dask would hold all its blocks until then."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import dask.array as da
from dask._task_spec import convert_legacy_graph
from dask.base import clone_key, tokenize
from dask.core import flatten
from dask.delayed import Delayed
from dask.task_spec import DataNode, Task, TaskRef

from gpuarrays.graph.build import graph_of, new_array
from gpuarrays.graph.find_source import chain_of
from gpuarrays.graph.passes import passes_in
from gpuarrays.graph.windows import Grid
from gpuarrays.model import Region
from gpuarrays.runtime.arrays import device_of
from gpuarrays.workers.target import block_size


def after(array: da.Array, others: Sequence[Any]) -> da.Array:
    """The same array, for a pass that also needs other summaries, or arrays of the same extent.

    If those wait for an earlier pass, the array's tasks are copied, and the copies wait for them.
    That is left out for a source, which is read anew anyway, and for an array that is small.
    """
    own, device = passes_in([array]), device_of(array._meta)
    late = [other for other in others if passes_in([other]).keys() - own.keys()]
    if not late or array.nbytes <= block_size(device) or chain_of(array):
        return array
    keys = set(flatten(array.__dask_keys__()))
    graph = convert_legacy_graph(dict(array.dask.cull(keys)))
    annotated = any(layer.annotations for layer in array.dask.layers.values())
    # A shuffle's tasks share state on the scheduler, and annotations may be vital to a task.
    if annotated or not all(type(node).__module__.startswith("dask.") for node in graph.values()):
        return array

    token, kept = tokenize(array, late), {key for each in own.values() for key in each}
    summaries = [each.key for each in late if isinstance(each, Delayed)]
    gates = [_gate(each, own) for each in late if isinstance(each, da.Array)]
    tasks: dict[Any, Any] = {}
    renamed: dict[Any, Any] = {}
    for index, region in Region.grid(array.chunks).items():
        found = _tasks_under((array.name, *index), graph, kept, renamed)
        renamed |= {key: clone_key(key, token) for key in found}
        blocks = [key for gate in gates for key in gate(region)]
        for key in found:
            node = graph[key].substitute(renamed, key=renamed[key])
            if renamed.keys().isdisjoint(graph[key].dependencies):
                node = Task(renamed[key], _last, *map(TaskRef, summaries + blocks), node)
            tasks[renamed[key]] = node
    if not keys <= renamed.keys():
        return array  # It is in memory already.
    name = clone_key(array.name, token)
    return new_array(name, graph_of(name, tasks, array, *late), array.chunks, array.dtype, device)


def _gate(other: da.Array, own: Mapping[str, Any]) -> Callable[[Region], list[Any]]:
    """What a region of a copy waits for: the other array's block there.

    If that array lacks one of the `own` passes, it is copied in turn, and its blocks would be held
    for nothing. Both copies then wait for whatever either block takes from its passes.
    """
    grid, passes = Grid(other.chunks), passes_in([other])
    if own.keys() <= passes.keys():
        return lambda region: [(other.name, *grid.block_at(region.start))]
    graph = convert_legacy_graph(dict(other.dask))
    kept, seen = {key for each in passes.values() for key in each}, set[Any]()

    def taken(region: Region) -> list[Any]:
        under = _tasks_under((other.name, *grid.block_at(region.start)), graph, kept, seen)
        seen.update(under)
        return list({key for each in under for key in graph[each].dependencies & kept})

    return taken


def _tasks_under(key: Any, graph: Mapping[Any, Any], *skipped: Container[Any]) -> set[Any]:
    """A key and all that it depends on, as far as those are work and not data."""
    found: set[Any] = set()
    waiting = [key]
    while waiting:
        key = waiting.pop()
        is_work = key in graph and not isinstance(graph[key], DataNode)
        if is_work and not any(key in each for each in (found, *skipped)):
            found.add(key)
            waiting += graph[key].dependencies
    return found


def _last(*values: Any) -> Any:
    return values[-1]
