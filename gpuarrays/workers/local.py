"""The dask workers and clients of this process. Looking for them never imports distributed."""

import os
import warnings
from typing import Any
from weakref import WeakSet

import dask.config
from dask.base import get_scheduler

from gpuarrays._util.optional import internal, loaded
from gpuarrays.errors import ClusterWarning

_inherited_clients: WeakSet[Any] = WeakSet()


def instances(kind: str) -> list[Any]:
    """Every "Client", "Scheduler" or "Worker" of this process."""
    if not (distributed := loaded("distributed")):
        return []
    return list(internal("distributed", getattr(distributed, kind), "_instances"))


def local_workers() -> list[Any]:
    """The workers that are running in this process."""
    ended = ("closing", "closed", "failed")
    return [w for w in instances("Worker") if w.listeners and w.status.name not in ended]


def current_worker() -> Any:
    """The worker whose task this thread runs, or None."""
    try:
        return distributed.get_worker() if (distributed := loaded("distributed")) else None
    except ValueError:
        return None


def name_of(worker: Any) -> str:
    address = f" ({worker.address})" * (worker.name != worker.address)
    return f"worker {worker.name}{address} on {os.uname().nodename}"


def current_client(*, warn: bool = False) -> Any:
    """The client that `compute` would use, or None. A task works with what its worker has."""
    if not (distributed := loaded("distributed")) or current_worker():
        return None
    try:
        client = getattr(get_scheduler(), "__self__", None)
    except RuntimeError as error:
        if warn and "asynchronous" in str(error):
            message = "the workers of an asynchronous client cannot be asked; pass device="
            warnings.warn(message, ClusterWarning, stacklevel=4)
        return None
    usable = isinstance(client, distributed.Client) and client not in _inherited_clients
    return client if usable else None


def offer_cluster_keys() -> None:
    """Let a plain `distributed.Client` find the keys of this user's `gpuarrays.cluster`.

    It cannot be one of dask's defaults, which distributed would replace when it is imported.
    """
    if not dask.config.get(name := "distributed.client.security-loader", None):
        dask.config.set({name: "gpuarrays.deploy.keys.load_security"})


def _disown_clients() -> None:
    """A forked child lacks the thread that serves them, and would wait for it for ever."""
    _inherited_clients.update(instances("Client"))


offer_cluster_keys()
os.register_at_fork(after_in_child=_disown_clients)
