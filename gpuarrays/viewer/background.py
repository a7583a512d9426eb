"""Computing in the background: work can be given up, and never keeps Python from exiting."""

import atexit
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from functools import partial
from queue import SimpleQueue
from threading import Event, Semaphore, Thread
from typing import Any, TypeVar
from weakref import WeakSet

import dask.array as da
import numpy as np
from dask.base import get_scheduler
from numpy.typing import NDArray

R = TypeVar("R")

_GRACE = 2
"""Seconds for tasks to end at exit. A native library may abort if its thread is cut off."""
_POLL = 0.01
_PRIORITY = 100
"""Somebody is waiting for a tile, so it goes before a batch job's tasks."""

_threads: WeakSet[Thread] = WeakSet()
_exiting = Event()


class DaemonPool(Executor):
    """Python joins a `ThreadPoolExecutor` at exit, however long a tile that nobody sees takes."""

    def __init__(self, size: int, name: str) -> None:
        self._max_workers = size  # dask reads this name.
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._name, self._unstarted = name, Semaphore(size)

    def submit(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        future: Future[R] = Future()
        self._calls.put((future, partial(function, *args, **kwargs)))
        if self._unstarted.acquire(blocking=False):
            _threads.add(thread := Thread(target=self._work, name=self._name, daemon=True))
            thread.start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """The threads end after the calls that were submitted. This does not wait for them."""
        for _ in range(self._max_workers):
            self._calls.put(None)

    def _work(self) -> None:
        while (call := self._calls.get()) and not _exiting.is_set():
            future, function = call
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            del call, future, function  # Or an idle thread would hold a block.


@atexit.register
def _wind_down() -> None:
    _exiting.set()
    deadline = time.monotonic() + _GRACE
    for thread in [*_threads]:
        if thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))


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
