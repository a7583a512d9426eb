"""Runs a graph on dask's current scheduler, and tells as each of its results arrives."""

import uuid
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
        _on_cluster(client, optimised, keys, lambda future: done(future.key) if done else None)
    elif done:
        with Callback(posttask=lambda key, *_: done(key) if key in keys else None):
            get(optimised, list(keys))
    else:
        get(optimised, list(keys))


def stream(collection: Any, keys: Collection[Any], take: Callable[[Any, Any], None]) -> None:
    """Hand each key and its result to `take` in this thread, and let the scheduler forget it."""
    name = f"stream-{uuid.uuid4().hex}"
    # A local scheduler keeps results to the end, so each comes in a list that is then emptied.
    boxed = {(name, n): key for n, key in enumerate(keys)}
    tasks: dict[Any, Any] = {box: (list, [key]) for box, key in boxed.items()}
    graph = HighLevelGraph.from_collections(name, tasks, [collection])
    get, optimised = get_scheduler(cls=da.Array), da.Array.__dask_optimize__(graph, [*boxed])

    def empty(key: Any, box: Any, *_: Any) -> None:
        if key in boxed and box:
            take(boxed[key], box.pop())

    if hasattr(client := getattr(get, "__self__", None), "gather"):
        _on_cluster(client, optimised, boxed, lambda future: empty(future.key, [*future.result()]))
        return
    with Callback(posttask=empty):
        boxes = get(optimised, [*boxed])
    for key, box in zip(boxed, boxes, strict=True):  # Not every scheduler makes those calls.
        empty(key, box)


def _on_cluster(
    client: Any, graph: Any, keys: Collection[Any], done: Callable[[Any], None]
) -> None:
    from distributed import as_completed

    futures = client.get(graph, list(keys), sync=False, fifo_timeout="0 ms")  # Earlier ones first.
    try:
        for future in as_completed(futures, loop=client.loop):
            if future.cancelled():
                raise ClusterError("the cluster has gone, or has cancelled the work.")
            if future.status != "finished":
                future.result()
            done(future)
            future.release()  # Or the loss of its worker would have the shard written again.
    finally:
        if client.status == "running":
            client.cancel(futures)
