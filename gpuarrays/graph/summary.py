"""Small results of large arrays. They are `Delayed` if an input is lazy, else plain values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.utils import funcname

from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.windows import window_of
from gpuarrays.model import Region
from gpuarrays.runtime.arrays import device_of, to_device

_FAN_IN = 16


def summarise(
    function: Callable[..., Any],
    merge: Callable[[Sequence[Any]], Any],
    arrays: Sequence[Any],
    bytes_per_value: int,
    *earlier: Any,
) -> Any:
    """Merge ``function(region, *blocks, *earlier)`` over the regions of the first array's blocks.

    `merge` takes a list of such results and returns another. A source is read anew by each
    summary, so no block is kept for what else needs it, such as ``x - mean(x)``.
    """
    if not any(isinstance(array, da.Array) for array in arrays):
        blocks = [to_device(array, device_of(arrays[0])) for array in arrays]
        return merge([function(Region.whole(blocks[0].shape), *blocks, *earlier)])

    name = f"{funcname(function).strip('_')}-{tokenize(function, merge, arrays, earlier)}"
    inputs = Inputs(name, [as_lazy(array) for array in arrays])
    regions = [region for region in Region.grid(inputs.chunks).values() if region.size]
    tasks: dict[Any, Any] = {
        (name, 0, n): inputs.task(
            partial(function, region), window_of(region), bytes_per_value, *(e.key for e in earlier)
        )
        for n, region in enumerate(regions or [Region.whole(arrays[0].shape)])
    }
    keys = list(tasks)
    while len(keys) > _FAN_IN:
        groups = [keys[n : n + _FAN_IN] for n in range(0, len(keys), _FAN_IN)]
        keys = [(name, keys[0][1] + 1, n) for n in range(len(groups))]
        tasks |= {key: (merge, group) for key, group in zip(keys, groups, strict=True)}
    tasks[name] = (merge, keys)
    return Delayed(name, inputs.graph(tasks, *earlier))


def then(function: Callable[..., Any], *summaries: Any) -> Any:
    """Call a function on summaries, all lazy or all eager, once they are known."""
    if not isinstance(summaries[0], Delayed):
        return function(*summaries)
    name = f"{funcname(function).strip('_')}-{tokenize(function, summaries)}"
    task = (function, *(summary.key for summary in summaries))
    return Delayed(name, HighLevelGraph.from_collections(name, {name: task}, summaries))


def as_lazy(array: Any) -> da.Array:
    lazy: da.Array = array if isinstance(array, da.Array) else da.from_array(array, name=False)
    return lazy
