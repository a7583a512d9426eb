"""`map_regions`: an operation over whole arrays, whatever their kind."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import DataNode

from gpuarrays.graph.build import as_lazy, graph_of, new_array
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.pieces import InPieces, Piecewise
from gpuarrays.graph.source import BlockOp, Computed, Source, TaskResult
from gpuarrays.graph.windows import cut_window
from gpuarrays.model import Block, Device, Region
from gpuarrays.pointwise import evaluated
from gpuarrays.runtime.arrays import compact, device_of, to_device


def map_regions(op: BlockOp, *arrays: Any, chunks: Any = None, device: Device | None = None) -> Any:
    """Apply an operation to dask, CuPy or NumPy arrays. The result is lazy if any of them is.

    Eager arrays are computed at once. On arrays that have sources, the result is another source,
    with one task for each block. Otherwise each task cuts its windows from the arrays' blocks.

    A lazy result has `chunks`, by default the first array's, and is on the first array's device.
    An operation that has no input is lazy. If it has none, or moves its input, give its `device`.
    """
    if arrays and not any(isinstance(array, da.Array) for array in arrays):
        whole, device = Region.whole(op.shape), device_of(arrays[0])
        windows = map(cut_window, arrays, op.needs(whole))
        return _apply(op, whole, *(to_device(window, device) for window in windows))

    lazy = [as_lazy(array) for array in arrays]
    chunks = normalize_chunks(lazy[0].chunks if chunks is None else chunks, op.shape)
    name = f"{type(op).__name__.strip('_').lower()}-{tokenize(op, lazy, chunks)}"
    inputs = Inputs(name, lazy)
    sources = [each for each in inputs.sources if each]
    source: Source | None = None
    if len(sources) == len(lazy) and len({each.device for each in sources}) <= 1:
        source = Computed.of(op, sources, device or sources[0].device)
        if isinstance(op, Piecewise):
            source = InPieces(op.shape, op.dtype, source.device, op, source)
        if not source.keys:
            return source.to_dask(chunks)
    tasks = {
        (name, *index): inputs.task(
            partial(_apply, op, region), op.needs(region), op.working_bytes(region)
        )
        for index, region in Region.grid(chunks).items()
    }
    graph = inputs.graph(tasks, layer=partial(_Layer, source=source))
    return new_array(name, graph, chunks, op.dtype, device or device_of(lazy[0]._meta))


def held(value: Any, device: Device) -> da.Array:
    """A NumPy array, or any other object as one with no axes, for operations on `device`.

    It is a source, so those operations fuse. It is in the graph once, and not in each task.
    """
    name = f"held-{tokenize(value, device)}"
    shape, dtype = getattr(value, "shape", ()), getattr(value, "dtype", np.dtype(bool))
    key = (name, *[0] * len(shape))
    layer = _Layer({key: DataNode(key, value)}, TaskResult(shape, dtype, device, key))
    return new_array(name, graph_of(name, layer), tuple((n,) for n in shape), dtype, "cpu")


def _apply(op: BlockOp, region: Region, *windows: Block) -> Block:
    return compact(evaluated(op.apply(region, *windows)))


class _Layer(MaterializedLayer):
    """If it has a source, later operations go on from that and leave these tasks unused."""

    def __init__(self, tasks: Mapping[Any, Any], source: Source | None) -> None:
        super().__init__(tasks)
        self.source = source
