"""`map_regions`: an operation over whole arrays, whatever their kind."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import dask.array as da
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.highlevelgraph import MaterializedLayer

from gpuarrays.graph.build import as_lazy, new_array
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.pieces import InPieces, Piecewise
from gpuarrays.graph.source import BlockOp, Computed, Source
from gpuarrays.graph.windows import cut_window
from gpuarrays.model import Block, Device, Region
from gpuarrays.pointwise import evaluated
from gpuarrays.runtime.arrays import compact, device_of, to_device


def map_regions(op: BlockOp, *arrays: Any, chunks: Any = None, device: Device = "cpu") -> Any:
    """Apply an operation to dask, CuPy or NumPy arrays. The result is lazy if any of them is.

    Eager arrays are computed at once. On arrays that have sources, the result is another source,
    with one task for each block. Otherwise each task cuts its windows from the arrays' blocks.

    A lazy result has `chunks`, by default the first array's, and is on the first array's device.
    An operation that has no input is lazy, and is on `device`.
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
        source = Computed.of(op, sources, sources[0].device if sources else device)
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
    return new_array(name, graph, chunks, op.dtype, device_of(lazy[0]._meta))


def _apply(op: BlockOp, region: Region, *windows: Block) -> Block:
    return compact(evaluated(op.apply(region, *windows)))


class _Layer(MaterializedLayer):
    """If it has a source, later operations go on from that and leave these tasks unused."""

    def __init__(self, tasks: Mapping[Any, Any], source: Source | None) -> None:
        super().__init__(tasks)
        self.source = source
