"""Worker processes on this machine, for any scheduler.

They are new programs, not multiprocessing children. Each therefore has its GPU in its environment
before anything is imported, and a script needs no ``__main__`` guard.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import dask.config
import numpy as np

from gpuarrays._util.private import scratch_folder
from gpuarrays.deploy.plan import WorkerPlan
from gpuarrays.errors import ArgumentError, ClusterError

LOOPBACK = "127.0.0.1"

_START_SECONDS = 120
_STOP_SECONDS = 10
_LEAST_MEMORY = 100e6
_CLIENT_SETTINGS = ("scheduler", "scheduler-address", "annotations", "pool")


@dataclass(frozen=True)
class Worker:
    name: str
    process: subprocess.Popen[bytes]
    """Its nanny, which leads a process group."""
    connection: Connection
    sockets: Path | None
    """Under TLS, the folder where it and the others also listen."""

    def wait(self) -> int:
        """Its exit status. It is not reaped, so that no other process can yet take its id."""
        result = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)
        return result.si_status if result else 0


@contextmanager
def running_workers(
    plans: Sequence[WorkerPlan],
    address: str,
    memory_limit: str | float | None,
    local_directory: str | None,
    **options: Any,
) -> Iterator[list[Worker]]:
    """Yields once all have joined the scheduler. `options` are those of `distributed.Nanny`."""
    if not (options.get("host") or options.get("interface")):
        options["host"] = _own_side_of(address)  # Left to itself, a worker listens everywhere.
    options |= {
        "scheduler_ip": address,
        "memory_limit": _bytes_each(memory_limit, len(plans)),
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK}:0",
        "death_timeout": _START_SECONDS,
    }
    workers: list[Worker] = []
    parent, sockets = os.getpid(), None
    if address.startswith("tls://"):
        sockets = Path(tempfile.mkdtemp(prefix="gpuarrays-sockets-"))
    try:
        for number, plan in enumerate(plans):
            name = f"{'gpu' if plan.gpu else 'cpu'}{number}-{os.uname().nodename}-{os.getpid()}"
            try:
                own = {"local_directory": scratch_folder(local_directory), "nthreads": plan.threads}
                workers.append(worker := _start(name, plan, sockets))
            except OSError as error:
                raise ClusterError(f"worker {name} did not start: {error}") from None
            with suppress(OSError):  # It has gone already, which is reported below.
                worker.connection.send(options | own | {"name": name, "sockets": sockets})
        _wait_until_joined(workers)
        yield workers
    finally:
        if os.getpid() == parent:  # And not a forked child of it that is ending.
            _stop(workers, sockets)


def _own_side_of(address: str) -> str:
    from distributed.comm import get_address_host, unparse_host_port
    from distributed.utils import get_ip, get_ipv6

    host = get_address_host(address)
    return unparse_host_port(get_ipv6(host) if ":" in host else get_ip(host))


def _bytes_each(limit: str | float | None, workers: int) -> int:
    from distributed.system import MEMORY_LIMIT
    from distributed.worker_memory import parse_memory_limit, worker_logger

    if limit == "auto":
        return int(MEMORY_LIMIT) // workers
    with suppress(ValueError, TypeError):
        size: int = parse_memory_limit(limit, 1, logger=worker_logger) or 0
        if size == 0 or size >= _LEAST_MEMORY:
            return size
    raise ArgumentError(f"the memory limit must be a size such as '16 GiB', not {limit!r}")


def _start(name: str, plan: WorkerPlan, sockets: Path | None) -> Worker:
    ours, theirs = Pipe()
    with theirs:
        # In a session of its own, a worker outlives the interrupt that stops one notebook cell.
        process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("nanny.py"), str(theirs.fileno())],
            env=_environment(plan, secure=bool(sockets)),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return Worker(name, process, ours, sockets)


def _environment(plan: WorkerPlan, secure: bool) -> dict[str, str]:
    own: dict[str, Any] = {}
    if secure:  # With no dashboard there is still an HTTP server, which TLS does not cover.
        own["distributed.worker.http.routes"] = []
    if plan.sharers > 1:
        own["gpuarrays.workers-per-gpu"] = plan.sharers
    if plan.gpu is None:  # Or the dashboard would show the first GPU as this worker's.
        own["distributed.diagnostics.nvml"] = False
    settings = {"logging": {"distributed": "warning"}, **_plain_settings()}
    dask.config.set(own, config=settings)
    # Indices that we chose are NVML's, whose order CUDA takes only when told to.
    order = {} if "CUDA_VISIBLE_DEVICES" in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {
        **os.environ,
        **order,
        "CUDA_VISIBLE_DEVICES": plan.gpu or "",
        "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(settings),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }


def _plain_settings() -> dict[str, Any]:
    """dask's current settings, as far as JSON can hold them."""

    def plain(value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else os.fspath(value)

    settings = {}
    for key in dask.config.config.keys() - _CLIENT_SETTINGS:
        with suppress(TypeError):
            settings[key] = json.loads(json.dumps(dask.config.config[key], default=plain))
    return settings


def _wait_until_joined(workers: Sequence[Worker]) -> None:
    starting, deadline = list(workers), time.monotonic() + _START_SECONDS
    while starting:
        ready = wait([worker.connection for worker in starting], deadline - time.monotonic())
        if not ready:
            raise ClusterError(f"worker {starting[0].name} did not start in {_START_SECONDS} s")
        for worker in [each for each in starting if each.connection in ready]:
            try:
                problem = worker.connection.recv()
            except (EOFError, OSError):
                problem = "it exited; its output is on standard error"
            if problem:
                raise ClusterError(f"worker {worker.name} did not start: {problem}")
            starting.remove(worker)


def _stop(workers: Sequence[Worker], sockets: Path | None) -> None:
    """Another interrupt cuts the wait short, and still leaves no process behind."""
    with ExitStack() as stack, suppress(subprocess.TimeoutExpired):
        if sockets:
            stack.callback(shutil.rmtree, sockets, ignore_errors=True)
        for worker in workers:
            stack.callback(_kill, worker)
            worker.process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        for worker in workers:
            worker.process.wait(deadline - time.monotonic())


def _kill(worker: Worker) -> None:
    with suppress(ProcessLookupError):  # A stuck worker can outlive its nanny.
        os.killpg(worker.process.pid, signal.SIGKILL)
    worker.process.wait()
    worker.connection.close()
