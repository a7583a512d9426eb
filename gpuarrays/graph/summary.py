"""Small results of large arrays. They are `Delayed` if an input is lazy, else plain values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
from dask.base import tokenize
from dask.delayed import Delayed
from dask.utils import funcname
from numpy.typing import DTypeLike

from gpuarrays.graph.build import as_lazy, graph_of, new_array
from gpuarrays.graph.chunks import without_empty
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.passes import Pass, passes_in
from gpuarrays.graph.recompute import after
from gpuarrays.graph.windows import window_of
from gpuarrays.model import Device, Region
from gpuarrays.runtime.arrays import device_of, to_device

_FAN_IN = 16


def summarise(
    function: Callable[..., Any],
    merge: Callable[[Sequence[Any]], Any],
    arrays: Sequence[Any],
    bytes_per_value: int,
    *earlier: Any,
    takes_formulas: bool = False,
    halo: int = 0,
    regions: Sequence[Region] = (),
) -> Any:
    """Merge ``function(region, *blocks, *earlier)`` over the regions of the first array's blocks.

    `merge` takes a list of such results and returns another. The other arrays' further axes, and
    those of length 1, arrive whole. `bytes_per_value` is the function's memory over the size of a
    region. The first array's block has a `halo` wherever the array goes on, and with
    `takes_formulas` it may be a `Formula`. `regions` of a lazy array take the place of its blocks.
    """
    if not any(isinstance(array, da.Array) for array in arrays):
        blocks = [to_device(array, device_of(arrays[0])) for array in arrays]
        return merge([function(Region.whole(blocks[0].shape), *blocks, *earlier)])

    token = tokenize(function, merge, arrays, earlier, halo, regions)
    name = f"{funcname(function).strip('_')}-{token}"
    given = [as_lazy(array) for array in arrays]
    lazy, chunks = [after(array, [*given, *earlier]) for array in given], given[0].chunks
    inputs, tasks = Inputs(name, lazy, chunks), dict[Any, Any]()
    if not (regions or passes_in(earlier)):
        inputs.share_reads(without_empty(chunks))
    regions = regions or [region for region in Region.grid(chunks).values() if region.size]
    for n, region in enumerate(regions or [Region.whole(lazy[0].shape)]):
        wide = region.widened(halo).clip(lazy[0].shape)
        whole = [wide, *(_beside(region, other.shape) for other in lazy[1:])]
        size, keys = bytes_per_value * wide.size, [each.key for each in earlier]
        call, windows = partial(function, region), list(map(window_of, whole))
        tasks[name, 0, n] = inputs.task(call, windows, size, *keys, takes_formulas=takes_formulas)
    keys = list(tasks)
    while len(keys) > _FAN_IN:
        groups = [keys[n : n + _FAN_IN] for n in range(0, len(keys), _FAN_IN)]
        keys = [(name, keys[0][1] + 1, n) for n in range(len(groups))]
        tasks |= {key: (merge, group) for key, group in zip(keys, groups, strict=True)}
    tasks[name] = (merge, keys)
    return Delayed(name, inputs.graph(tasks, *earlier, layer=Pass))


def _beside(region: Region, shape: Sequence[int]) -> Region:
    spans = (
        span if length > 1 else range(length) for span, length in zip(region, shape, strict=False)
    )
    return Region((*spans, *map(range, shape[len(region.spans) :])))


def then(function: Callable[..., Any], *summaries: Any) -> Any:
    """Call a function on summaries, all lazy or all eager, once they are known."""
    if not isinstance(summaries[0], Delayed):
        return function(*summaries)
    name = f"{funcname(function).strip('_')}-{tokenize(function, summaries)}"
    task = (function, *(summary.key for summary in summaries))
    return Delayed(name, graph_of(name, {name: task}, *summaries))


def as_one_block(summary: Any, shape: Sequence[int], dtype: DTypeLike, device: Device) -> Any:
    """A summary that is an array, as a dask array if it is lazy."""
    if not isinstance(summary, Delayed):
        return summary
    name, chunks = f"array-{tokenize(summary)}", tuple((length,) for length in shape)
    tasks = {(name, *[0] * len(shape)): summary.key}
    return new_array(name, graph_of(name, tasks, summary), chunks, dtype, device)
