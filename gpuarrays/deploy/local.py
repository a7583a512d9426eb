"""A cluster on this machine."""

import os
import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

import dask.config

from gpuarrays.deploy.plan import plan_workers
from gpuarrays.deploy.processes import LOOPBACK, running_workers
from gpuarrays.errors import ArgumentError, ClusterError, ClusterWarning
from gpuarrays.runtime.gpus import visible_gpus
from gpuarrays.runtime.progress import progress
from gpuarrays.runtime.workers import equip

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
    workers too. They start with the current dask settings, and start again if they die.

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
        Where the scheduler listens. Whoever can connect to it can run code, so on any address but
        the loopback use `security`, or a network that you trust.
    dashboard_address
        By default a free port on the loopback; see ``client.dashboard_link``. None turns it off.
    security
        TLS for every connection: a `distributed.Security`, or True for temporary keys. By default
        it follows dask's ``distributed.comm.require-encryption`` and ``tls`` settings.

    Examples
    --------
    >>> with ga.cluster() as client:
    ...     total = ga.open("scan.svs")[0].sum().compute()
    """
    from gpuarrays.deploy.client import OwningClient

    plans = plan_workers(device, n_workers, threads_per_worker)
    if not (isinstance(scheduler_port, int) and 0 <= scheduler_port < 1 << 16):
        raise ArgumentError(f"scheduler_port must be from 0 to 65535, not {scheduler_port!r}")
    if plans[0].gpu and OwningClient.running:
        message = "an earlier ga.cluster() is still running, and keeps its share of the GPUs"
        warnings.warn(f"{message}; close its client first", ClusterWarning, stacklevel=2)
    equip()
    with progress("starting workers"), ExitStack() as stack:
        scheduler = stack.enter_context(
            _scheduler(host, scheduler_port, dashboard_address, security or None)
        )
        workers = running_workers(
            plans,
            scheduler.scheduler_address,
            memory_limit,
            security=scheduler.security,
            local_directory=local_directory and os.fspath(local_directory),
        )
        stack.enter_context(workers)
        # Given the LocalCluster itself, it would offer to scale that, with workers not pinned.
        client = OwningClient(scheduler.scheduler_address, security=scheduler.security)  # type: ignore[no-untyped-call]
        client.own(stack.pop_all(), scheduler.loop)
        return client


def _scheduler(host: str, port: int, dashboard: str | None, security: object) -> Any:
    from distributed import LocalCluster

    try:
        with dask.config.set({} if _can_monitor_gpu() else {"distributed.diagnostics.nvml": False}):
            return LocalCluster(
                n_workers=0,
                host=host,
                scheduler_port=port,
                security=security,
                # With no dashboard there is still an HTTP server, which needs an address.
                dashboard_address=dashboard or f"{LOOPBACK}:0",
                scheduler_kwargs={"dashboard": dashboard is not None},
            )
    except RuntimeError as error:
        raise ClusterError(f"the scheduler did not start: {_first_cause(error)}") from error


def _can_monitor_gpu() -> bool:
    """distributed fails on some entries that CUDA takes, such as -1 or a shortened UUID."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
    return not first or first in [gpu.id for gpu in visible_gpus()]


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error
