"""Running a batch on a cluster."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, TypeVar

import dask.config

from gpuarrays.cli.output import print_line
from gpuarrays.deploy.join import find_scheduler
from gpuarrays.errors import ClusterError

T = TypeVar("T")
R = TypeVar("R")

_CONNECT_SECONDS = 60
_MOST_AT_ONCE = 16
_POLL_SECONDS = 0.05


@contextmanager
def connected(scheduler: str) -> Iterator[Any]:
    """Yields a client, on which dask computes."""
    from distributed import Client, Security

    address, security = find_scheduler(scheduler, Security(), "client", _CONNECT_SECONDS)
    # Were it the default client, a thread that outlived it would go on by itself, here.
    client = Client(address, security=security, set_as_default=False)
    with client, dask.config.set(scheduler=client):
        yield client


def map_alongside(client: Any, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Keeps one more call running than there are workers, so that they never wait for the next.

    An error or an interrupt abandons the others.
    """
    waiting, workers = deque(items), None
    running: list[AsyncResult[R]] = []
    with ThreadPool(_MOST_AT_ONCE) as pool:
        while waiting or running:
            before, workers = workers, _count_workers(client, workers)
            if workers == 0 != before:
                print_line("Waiting for a worker to join the cluster", sys.stderr)
            while workers and waiting and len(running) <= min(workers, _MOST_AT_ONCE - 1):
                running.append(pool.apply_async(function, [waiting.popleft()]))
            time.sleep(_POLL_SECONDS)
            for result in [result for result in running if result.ready()]:
                running.remove(result)
                yield result.get()


def _count_workers(client: Any, last: int | None) -> int | None:
    if client.status != "running":
        raise ClusterError("the scheduler has gone; the same command resumes")
    try:
        return len(client.nthreads(callback_timeout=1))
    except OSError:  # It is busy, or the client has yet to notice its loss.
        return last
