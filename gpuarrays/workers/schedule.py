"""Runs a graph on dask's current scheduler, and tells as each of its results arrives."""

from collections.abc import Callable, Collection
from typing import Any

import dask.array as da
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph

from gpuarrays.errors import ClusterError


def run(graph: HighLevelGraph, keys: Collection[Any], done: Callable[[Any], None] | None) -> None:
    get, optimised = get_scheduler(cls=da.Array), da.Array.__dask_optimize__(graph, list(keys))
    if hasattr(client := getattr(get, "__self__", None), "gather"):
        _on_cluster(client, optimised, keys, done or (lambda key: None))
    elif done:
        with Callback(posttask=lambda key, *_: done(key) if key in keys else None):
            get(optimised, list(keys))
    else:
        get(optimised, list(keys))


def _on_cluster(
    client: Any, graph: Any, keys: Collection[Any], done: Callable[[Any], None]
) -> None:
    from distributed import as_completed

    futures = client.get(graph, list(keys), sync=False, fifo_timeout="0 ms")  # Earlier ones first.
    try:
        for future in as_completed(futures, loop=client.loop):
            if future.cancelled():
                raise ClusterError("the cluster has gone, or has cancelled the conversion.")
            if future.status != "finished":
                future.result()
            done(future.key)
            future.release()  # Or the loss of its worker would have the shard written again.
    finally:
        if client.status == "running":
            client.cancel(futures)
