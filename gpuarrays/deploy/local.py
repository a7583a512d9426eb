"""A cluster on this machine."""

import logging
import os
import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

import dask.config

from gpuarrays._util.private import scratch_folder
from gpuarrays._util.progress import progress
from gpuarrays.deploy.keys import leave_key
from gpuarrays.deploy.plan import plan_workers
from gpuarrays.deploy.processes import LOOPBACK, running_workers
from gpuarrays.errors import ArgumentError, ClusterError, ClusterWarning
from gpuarrays.runtime.gpus import visible_gpus
from gpuarrays.workers.install import install
from gpuarrays.workers.local import offer_cluster_keys

if TYPE_CHECKING:
    from distributed import Client, Security


def cluster(
    *,
    device: Literal["auto", "cuda", "cpu"] = "auto",
    n_workers: int | None = None,
    threads_per_worker: int | None = None,
    memory_limit: str | float | None = "auto",
    local_directory: str | os.PathLike[str] | None = None,
    host: str = LOOPBACK,
    scheduler_port: int = 0,
    dashboard_address: str | None = f"{LOOPBACK}:0",
    security: "Security | bool | None" = None,
) -> "Client":
    """Start a dask cluster on this machine: one worker for each visible GPU, or else CPU workers.

    dask computes on it until the client is closed, or its ``with`` block ends, which stops the
    workers too. They start with the current dask settings, and start again if they die. Other users
    can reach neither the cluster nor its dashboard.

    Parameters
    ----------
    device
        "cuda" makes the lack of a GPU an error, and "cpu" hides the GPUs from the workers.
    n_workers
        By default, one for each GPU in ``CUDA_VISIBLE_DEVICES``. Any more share the GPUs, and
        their default device budgets.
    threads_per_worker
        By default, the cores divided among the workers.
    memory_limit
        Of each worker on the host, such as "32 GiB". By default, they share the machine's.
    local_directory
        Where workers spill what does not fit that.
    host, scheduler_port
        Where the scheduler listens. Its address begins with ``tls://``.
    dashboard_address
        By default a free port on the loopback. It answers only under the secret path of
        ``client.dashboard_link``. None turns it off.
    security
        Every connection uses TLS, with a temporary key that your other programs find by
        themselves. A `distributed.Security` gives keys of your own, as do dask's ``tls`` settings
        if ``distributed.comm.require-encryption`` is set and this is not True. False makes no key
        and no secret path, so that whoever can connect can run code as you.

    Examples
    --------
    >>> with ga.cluster() as client:
    ...     total = ga.open("scan.svs")[0].sum().compute()
    """
    from distributed import Security

    from gpuarrays.deploy.client import OwningClient
    from gpuarrays.deploy.sockets import connect_through

    plans = plan_workers(device, n_workers, threads_per_worker)
    if not (isinstance(scheduler_port, int) and 0 <= scheduler_port < 1 << 16):
        raise ArgumentError(f"scheduler_port must be from 0 to 65535, not {scheduler_port!r}")
    if not isinstance(security, Security | bool | None):
        raise ArgumentError(f"security must be a Security, True or False, not {security!r}")
    keys = security if isinstance(security, Security) else Security()
    temporary = security is True or (security is None and not keys.require_encryption)
    if temporary and host and "://" in host.removeprefix("tls://"):
        raise ArgumentError(
            f"host={host!r} is not TLS; leave out the scheme, or pass security=False"
        )
    if plans[0].gpu and OwningClient.running:
        message = "an earlier ga.cluster() is still running, and keeps its share of the GPUs"
        warnings.warn(f"{message}; close its client first", ClusterWarning, stacklevel=2)
    install()
    with progress("starting workers"), ExitStack() as stack:
        keys = Security.temporary() if temporary else keys
        scheduler = stack.enter_context(
            _scheduler(host, scheduler_port, dashboard_address, keys, security is not False)
        )
        if temporary:
            leave_key(keys, scheduler.scheduler_address, stack)
            offer_cluster_keys()  # `dask.config.refresh` undoes what importing did.
        workers = running_workers(
            plans,
            scheduler.scheduler_address,
            memory_limit,
            security=keys,
            local_directory=os.fspath(local_directory) if local_directory else None,
        )
        if sockets := stack.enter_context(workers)[0].sockets:
            connect_through(sockets, scheduler.scheduler)
        # Given the SpecCluster itself, it would offer to scale that, with workers not pinned.
        client = OwningClient(scheduler.scheduler_address, security=keys)  # type: ignore[no-untyped-call]
        client.own(stack.pop_all(), scheduler.loop, scheduler.scheduler.dashboard_link)
        return client


def _scheduler(host: str, port: int, dashboard: str | None, keys: Any, secret_path: bool) -> Any:
    from distributed import SpecCluster

    from gpuarrays.deploy.scheduler import Scheduler

    options = {
        "host": host or LOOPBACK,
        "port": port,
        "security": keys,
        "dashboard": dashboard is not None,
        # With no dashboard there is still an HTTP server, which needs an address.
        "dashboard_address": dashboard or f"{LOOPBACK}:0",
        "secret_path": secret_path,
    }
    settings = {} if _can_monitor_gpu() else {"distributed.diagnostics.nvml": False}
    try:
        with dask.config.set(settings | {"temporary-directory": scratch_folder()}):
            return SpecCluster(
                scheduler={"cls": Scheduler, "options": options},
                security=keys,
                silence_logs=logging.WARNING,
            )
    except (RuntimeError, OSError) as error:
        raise ClusterError(f"the scheduler did not start: {_first_cause(error)}") from error


def _can_monitor_gpu() -> bool:
    """distributed fails on some entries that CUDA takes, such as -1 or a shortened UUID."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
    return not first or first in [gpu.id for gpu in visible_gpus()]


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error
