"""State that belongs to one process and does not survive a fork."""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

import dask.threaded
from dask.system import CPU_COUNT

from gpuarrays._util.optional import loaded

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


def per_process(maxsize: int | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Cache a function's results until a fork. Threads that ask together compute them once."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        cached: Callable[..., R] = functools.lru_cache(maxsize)(function)
        lock = threading.RLock()

        def forget() -> None:
            nonlocal cached, lock
            # A child must not run the destructors of its parent's CUDA and cuFile handles.
            _inherited.append(cached)
            cached, lock = functools.lru_cache(maxsize)(function), threading.RLock()

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            with lock:
                return cached(*args, **kwargs)

        os.register_at_fork(after_in_child=forget)
        return call

    return decorate


_inherited: list[object] = []
inherited_clients: WeakSet[Any] = WeakSet()


@per_process()
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CPU_COUNT, thread_name_prefix="gpuarrays")


def map_on_all_cores(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map on the threads that all callers share. No call is still running when this ends.

    `function` must not call this in turn, since it would wait for the threads that it occupies.
    """
    futures = [_pool().submit(function, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]


def local_workers() -> list[Any]:
    """The dask workers that run in this process."""
    workers = getattr(getattr(loaded("distributed"), "Worker", None), "_instances", ())
    ended = ("closing", "closed", "failed")
    return [each for each in list(workers) if each.listeners and each.status.name not in ended]


def current_worker() -> Any:
    """The worker whose task this thread runs, or None."""
    try:
        return distributed.get_worker() if (distributed := loaded("distributed")) else None
    except ValueError:
        return None


def name_of(worker: Any) -> str:
    address = f" ({worker.address})" * (worker.name != worker.address)
    return f"worker {worker.name}{address} on {os.uname().nodename}"


def _forget_dask_threads() -> None:
    """For a forked child, which would wait for ever on the threads of its parent's scheduler."""
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    dask.threaded.pools_lock = threading.Lock()


def _disown_clients() -> None:
    """A forked child lacks the thread that serves them, and would wait for it for ever."""
    if distributed := loaded("distributed"):
        inherited_clients.update(distributed.Client._instances)


os.register_at_fork(after_in_child=_forget_dask_threads)
os.register_at_fork(after_in_child=_disown_clients)
