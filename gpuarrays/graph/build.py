"""The one place where dask arrays are built."""

from collections.abc import Mapping
from typing import Any

import dask.array as da
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import DTypeLike

from gpuarrays.errors import ArgumentError
from gpuarrays.model import Chunks, Device
from gpuarrays.runtime.arrays import meta_for


def require_task_graphs() -> None:
    if da.array_expr_enabled():
        raise ArgumentError(
            "gpuarrays does not work with dask's array.query-planning. Set it to False before "
            "dask.array is imported, for instance with DASK_ARRAY__QUERY_PLANNING=False"
        )


def new_array(name: str, graph: Any, chunks: Chunks, dtype: DTypeLike, device: Device) -> da.Array:
    """The array whose blocks are the graph's tasks ``(name, *index)``."""
    require_task_graphs()
    return da.Array(graph, name, chunks, meta=meta_for(device, len(chunks), dtype))


def graph_of(name: str, tasks: Mapping[Any, Any], *inputs: Any) -> HighLevelGraph:
    """A layer of tasks on top of the collections that they use."""
    return HighLevelGraph.from_collections(name, tasks, inputs)


def read_in_blocks(name: str, source: Any, chunks: Chunks) -> da.Array:
    """An array with one task for each block, into which dask folds any slicing that follows."""
    require_task_graphs()
    meta = meta_for(source.device, len(chunks), source.dtype)
    array: da.Array = da.from_array(
        source, chunks, name, inline_array=True, asarray=False, meta=meta
    )
    return array


def as_lazy(array: Any) -> da.Array:
    lazy: da.Array = array if isinstance(array, da.Array) else da.from_array(array, name=False)
    return lazy
