"""Running a batch on a cluster."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, TypeVar

import dask.config

from gpuarrays.cli.output import print_line
from gpuarrays.deploy.join import find_scheduler

T = TypeVar("T")
R = TypeVar("R")

_CONNECT_SECONDS = 60
_MOST_AT_ONCE = 16
_POLL_SECONDS = 0.1


@contextmanager
def connected(scheduler: str) -> Iterator[Any]:
    """Yields a client, on which dask computes, once there is a worker."""
    from distributed import Client, Security

    address = find_scheduler(scheduler, Security(), "client", _CONNECT_SECONDS)
    # Were it the default client, a thread that outlived it would go on by itself, here.
    with Client(address, set_as_default=False) as client, dask.config.set(scheduler=client):
        if not client.nthreads():
            print_line(f"Waiting for a worker to join {scheduler}", sys.stderr)
            client.wait_for_workers(1)
        yield client


def map_alongside(client: Any, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Keeps one more call running than there are workers, so that they never wait for the next.

    An error or an interrupt abandons the others.
    """
    waiting = deque(items)
    running: list[AsyncResult[R]] = []
    with ThreadPool(_MOST_AT_ONCE) as pool:
        while waiting or running:
            while waiting and len(running) <= min(len(client.nthreads()), _MOST_AT_ONCE - 1):
                running.append(pool.apply_async(function, [waiting.popleft()]))
            running[0].wait(_POLL_SECONDS)
            for result in [result for result in running if result.ready()]:
                running.remove(result)
                yield result.get()
