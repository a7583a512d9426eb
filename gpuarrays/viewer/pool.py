"""Threads that never keep the interpreter from exiting."""

import atexit
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from threading import Event, Semaphore, Thread
from typing import Any, TypeVar
from weakref import WeakSet

R = TypeVar("R")

_GRACE = 2
"""Seconds for tasks to end at exit. A native library may abort if its thread is cut off."""

_threads: WeakSet[Thread] = WeakSet()
_exiting = Event()


class Pool(Executor):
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
