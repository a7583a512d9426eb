"""A cluster on this machine.

Workers are ``dask worker`` processes, not multiprocessing children. Each therefore has its GPU in
its environment before anything is imported, and a script needs no ``__main__`` guard.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import dask.config
from dask.system import CPU_COUNT

from gpuarrays.errors import ClusterError
from gpuarrays.runtime.gpus import visible_gpus, why_no_gpu
from gpuarrays.runtime.serialise import pickle_cupy_blocks

if TYPE_CHECKING:
    from distributed import Client

_LOOPBACK = "127.0.0.1"
_THREADS_PER_GPU = 8
_START_SECONDS = 120
_STOP_SECONDS = 10
_INHERITED_SETTINGS = ("gpuarrays", "distributed", "array", "temporary-directory")


@dataclass(frozen=True)
class WorkerPlan:
    threads: int
    gpu: str | None = None


@contextmanager
def cluster() -> Iterator["Client"]:
    """Run a dask cluster on this machine: one worker for each visible GPU, or else CPU workers.

    It listens on the loopback interface only. Inside the ``with`` block, dask computes on it by
    default. Workers start with the current dask settings, and stop when the block ends.

    Yields
    ------
    distributed.Client

    Examples
    --------
    >>> with ga.cluster() as client:
    ...     total = ga.open("scan.svs")[0].sum().compute()
    """
    with running(plan_workers()) as client:
        yield client


def plan_workers() -> list[WorkerPlan]:
    from distributed.deploy.utils import nprocesses_nthreads

    if why_no_gpu():
        processes, threads = nprocesses_nthreads()
        return [WorkerPlan(threads)] * processes
    gpus = visible_gpus()
    threads = max(2, min(_THREADS_PER_GPU, CPU_COUNT // len(gpus)))
    return [WorkerPlan(threads, gpu.id) for gpu in gpus]


@contextmanager
def running(workers: list[WorkerPlan]) -> Iterator["Client"]:
    from distributed import Client, LocalCluster

    pickle_cupy_blocks()
    with ExitStack() as stack:
        scheduler = stack.enter_context(
            LocalCluster(n_workers=0, host=_LOOPBACK, dashboard_address=f"{_LOOPBACK}:0")
        )
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_stop, processes)
        for worker in workers:
            processes.append(_start(worker, scheduler.scheduler_address, len(workers)))
        client = stack.enter_context(Client(scheduler))
        _wait_for(client, processes)
        yield client


def _start(worker: WorkerPlan, address: str, count: int) -> subprocess.Popen[bytes]:
    from distributed.system import MEMORY_LIMIT

    settings = {key: dask.config.get(key, None) for key in _INHERITED_SETTINGS}
    settings["logging"] = dask.config.get("logging", {"distributed": "warning"})
    environment = os.environ | {
        "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(settings),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    if worker.gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = worker.gpu
    options = {
        "host": _LOOPBACK,
        "dashboard-address": f"{_LOOPBACK}:0",
        "nthreads": worker.threads,
        "memory-limit": MEMORY_LIMIT // count,
        "death-timeout": _START_SECONDS // 4,
        "preload": "gpuarrays.deploy.preload",
    }
    command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", address, "--no-dashboard"]
    command += [f"--{name}={value}" for name, value in options.items()]
    # In a session of its own, a worker outlives the interrupt that stops one notebook cell.
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
    )


def _wait_for(client: "Client", processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while len(client.nthreads()) < len(processes):
        if any(process.poll() is not None for process in processes):
            raise ClusterError("a worker exited as it started; its output is on standard error")
        if time.monotonic() > deadline:
            raise ClusterError(f"the workers did not start within {_START_SECONDS} seconds")
        time.sleep(0.05)


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
