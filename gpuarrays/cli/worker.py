"""``gpuarrays worker``."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import dask.config
import typer

from gpuarrays._util.settings import byte_size
from gpuarrays.cli.arguments import option
from gpuarrays.cli.output import print_line
from gpuarrays.errors import ClusterError


def worker(
    address: Annotated[
        str, typer.Argument(help="The scheduler's, or the NAME.json of its --scheduler-file.")
    ],
    device: Annotated[str, option("auto; cuda, to fail with no GPU; or cpu.")] = "auto",
    nworkers: Annotated[int | None, option("By default, one for each visible GPU.")] = None,
    nthreads: Annotated[int | None, option("For each worker.")] = None,
    memory_limit: Annotated[str, option("Each worker's, on the host, such as 32GiB.")] = "auto",
    device_budget: Annotated[str | None, option("Each worker's, on its GPU.")] = None,
    local_directory: Annotated[str | None, option("Where to spill to disk.")] = None,
    host: Annotated[
        str | None, option("Listen here. By default, on the route to the scheduler.")
    ] = None,
    interface: Annotated[str | None, option("Or listen on this interface, such as ib0.")] = None,
    tls_ca_file: Annotated[Path | None, option("The authority's certificate.")] = None,
    tls_cert: Annotated[Path | None, option("The workers' certificate.")] = None,
    tls_key: Annotated[Path | None, option("The workers' key.")] = None,
    timeout: Annotated[float, option("How many seconds to wait for the scheduler.")] = 60,
) -> None:
    """Join this machine's GPUs to a running dask scheduler, one worker each, until it closes."""
    from distributed import Security

    from gpuarrays.deploy.join import find_scheduler
    from gpuarrays.deploy.plan import plan_workers
    from gpuarrays.deploy.processes import running_workers
    from gpuarrays.runtime.gpus import why_no_gpu

    plans = plan_workers(device, nworkers, nthreads)
    if device_budget:
        dask.config.set({"gpuarrays.device-budget": byte_size("--device-budget", device_budget)})
    files = {"tls_ca_file": tls_ca_file, "tls_worker_cert": tls_cert, "tls_worker_key": tls_key}
    security = Security(**{name: str(path) for name, path in files.items() if path})
    address, security = find_scheduler(address, security, "worker", timeout)
    if address.startswith("tcp://"):
        print_line(f"{address} has no TLS, so whoever can connect can run code as you", sys.stderr)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    options = {"host": host, "interface": interface, "local_directory": local_directory}
    with running_workers(plans, address, memory_limit, security=security, **options) as workers:
        if device == "auto" and (reason := why_no_gpu()):
            print_line(f"Using the CPU, because {reason}")
        for each, plan in zip(workers, plans, strict=True):
            where = f"GPU {plan.gpu}" if plan.gpu else "the CPU"
            print_line(f"{each.name} has joined {address} with {where}")
        if failed := [each.name for each in workers if each.wait()]:
            raise ClusterError(f"{', '.join(failed)} ended abnormally")
