"""State and threads that belong to one process, and do not survive a fork."""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import ParamSpec, TypeVar

import dask.threaded
from dask.system import CPU_COUNT

from gpuarrays._util.optional import internal
from gpuarrays._util.settings import overrides, overriding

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


class TaskThreadPool(ThreadPoolExecutor):
    """Threads that work for tasks. Each call sees the settings of the thread that submitted it."""

    def submit(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return super().submit(overriding(overrides())(function), *args, **kwargs)


@per_process()
def _pool() -> ThreadPoolExecutor:
    return TaskThreadPool(CPU_COUNT, thread_name_prefix="gpuarrays")


def map_on_all_cores(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map on the threads that all callers share. No call is still running when this ends.

    `function` must not call this in turn, since it would wait for the threads that it occupies.
    """
    futures = [_pool().submit(function, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]


def _forget_dask_threads() -> None:
    """For a forked child, which would wait for ever on the threads of its parent's scheduler."""
    for name in ("default_pool", "pools", "pools_lock"):
        internal("dask", dask.threaded, name)
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    dask.threaded.pools_lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_dask_threads)
