"""Computing a lazy array in a way that can be given up."""

from concurrent.futures import CancelledError, Executor
from threading import Event
from typing import Any

import dask.array as da
import numpy as np
from dask.base import get_scheduler
from numpy.typing import NDArray

_POLL = 0.01
_PRIORITY = 100
"""Somebody is waiting for a tile, so it goes before a batch job's tasks."""


def compute(array: Any, pool: Executor, dropped: Event) -> NDArray[Any]:
    """On the current cluster, or else in `pool`. Once `dropped` is set, no further task starts."""
    if not isinstance(array, da.Array):
        return np.asarray(array)
    client = getattr(get_scheduler(collections=[array]), "__self__", None)
    if hasattr(client, "futures"):
        return _on_cluster(client, array, dropped)

    def before_task(*_: Any) -> None:
        if dropped.is_set():
            raise CancelledError

    # Without callbacks of its own, dask would borrow a progress bar from the user's cell.
    callbacks = [(None, None, before_task, None, None)]
    return np.asarray(array.compute(scheduler="threads", pool=pool, callbacks=callbacks))


def _on_cluster(client: Any, array: da.Array, dropped: Event) -> NDArray[Any]:
    future = client.compute(array, priority=_PRIORITY)
    try:
        while not future.done():
            if dropped.wait(_POLL):
                raise CancelledError
        return np.asarray(future.result())
    finally:
        future.release()  # Cancelling would also hit whoever else wants the same result.
