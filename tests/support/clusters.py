"""Real schedulers, workers and clients in other processes, on the loopback interface."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import zarr
from distributed import Client, LocalCluster
from distributed.comm import CommClosedError
from tornado.iostream import IOStream

STAND_IN = Path(__file__).with_name("stand_in")
GPUS = ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)]
"""What workers have: a made-up CuPy and driver, or the real ones."""
GPUARRAYS = [sys.executable, "-m", "gpuarrays"]
DASK_SCHEDULER = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--no-dashboard"]
DASK_SCHEDULER += ["--host=127.0.0.1", "--port=0", "--dashboard-address=127.0.0.1:0"]
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def environment(gpu, folder, **variables):
    """Of a process that has this kind of GPU, or "none", and neither rmm nor numba."""
    (absent := folder / "absent").mkdir(exist_ok=True)
    for name in ("rmm", "numba"):
        (absent / f"{name}.py").write_text("raise ImportError")
    paths = [absent, *[STAND_IN] * (gpu == "stand-in"), *map(os.path.abspath, sys.path)]
    # compute-sanitizer would not pass on a variable that is empty.
    visible = {"none": {"CUDA_VISIBLE_DEVICES": "-1"}, "stand-in": {"CUDA_VISIBLE_DEVICES": "0"}}
    joined = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    return os.environ | joined | visible.get(gpu, {}) | variables


@contextmanager
def started(command, **options):
    process = subprocess.Popen(command, text=True, start_new_session=True, **options)
    with process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def scheduler(**options):
    """Its client is not the default one, so that a fixture's cluster reaches no other test."""
    with (
        LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **LOCAL, **options) as own,
        Client(own, set_as_default=False) as client,
    ):
        yield client


def dask_workers(client, env, *options):
    """As a user starts them, knowing nothing of gpuarrays."""
    command = [sys.executable, "-m", "distributed.cli.dask_worker", client.scheduler.address]
    command += ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard", *options]
    return started(command, env=env)


@contextmanager
def workers_on_one_gpu(gpu, folder, count):
    """Yields a client, once they have joined."""
    env = environment(gpu, folder)
    with scheduler() as client, dask_workers(client, env, f"--nworkers={count}", "--nthreads=2"):
        client.wait_for_workers(count, 120)
        yield client


def limit_gpu(size):
    """For a worker to run. 0 lifts the limit."""
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_memory_pool().set_limit(size=size)


def python(text, *arguments):
    return [sys.executable, "-c", textwrap.dedent(text), *map(str, arguments)]


def attempt_script(text, env, *arguments, **options):
    command = python(text, *arguments)
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def run_script(text, env, *arguments, **options):
    """Returns what it printed. It has to end well, and quietly."""
    result = attempt_script(text, env, *arguments, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def have_ended(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(runs, processes))


@dataclass(frozen=True)
class Store:
    """An image that reaches the GPU with no kernel, so the stand-in can read it."""

    path: Path
    values: np.ndarray

    @classmethod
    def write(cls, path, shape=(600, 800)):
        values = np.random.default_rng(0).integers(0, 2**15, shape, "u2")
        codec = {"id": "adler32"}  # It leaves reading to zarr-python, which needs no kernel.
        zarr.create_array(path, data=values, chunks=(200, 200), zarr_format=2, compressors=codec)
        return cls(path, values)


def lose_context():
    """Returns before the fault is known, as a faulty kernel's launch does."""
    import cupy

    if hasattr(cupy, "lose_context"):
        cupy.lose_context()
    else:
        source = 'extern "C" __global__ void stray(int* p) { p[1L << 40] = 1; }'
        cupy.RawKernel(source, "stray")((1,), (1,), (cupy.empty(1, "i4"),))


async def begin_to_connect(node, periodic, until):
    """Returns once a periodic call of a worker or client is in a TLS handshake, which waits."""
    start_tls, begun = IOStream.start_tls, asyncio.Event()

    async def slowly(*args, **kwargs):
        IOStream.start_tls = start_tls
        begun.set()
        while not until():
            await asyncio.sleep(0.01)
        return await start_tls(*args, **kwargs)

    while node.rpc.active or node.rpc._connecting:
        await asyncio.sleep(0.01)
    IOStream.start_tls = lambda *args, **kwargs: asyncio.create_task(slowly(*args, **kwargs))
    node.rpc.remove(node.scheduler.address)
    periodic.stop()
    periodic.callback_time = 10
    periodic.start()
    await begun.wait()


async def fail_a_heartbeat(dask_worker):
    def fail():
        del dask_worker.get_metrics
        raise CommClosedError("a real failure")

    dask_worker.get_metrics = fail
    await dask_worker.heartbeat()
