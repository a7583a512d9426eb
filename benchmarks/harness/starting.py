"""The seconds that a new process takes until its first result."""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

from benchmarks.harness.ours import open_on
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import (
    CHECKED_EDGE,
    Result,
    UnavailableError,
    check_sum,
    largest_difference,
    require_gpu,
)

_REPEATS = 3
_OURS = """
import gpuarrays as ga
block = ga.open({path!r}, device={device!r})[0].blocks[0, 0].compute()
"""
_CUCIM = """
import os, cupy, numpy
from cucim import CuImage
threads = len(os.sched_getaffinity(0))
region = CuImage({path!r}).read_region((0, 0), {size}, 0, num_workers=threads)
block = cupy.asarray(numpy.asarray(region))
"""
_BARE = """
import cupy
block = cupy.zeros((1, 1, 3), "u1")
"""
_REPORT = f"""
import os, sys, time
if on_gpu := hasattr(block, "get"):
    block.device.synchronize()
now = time.monotonic()
import numpy
corner = block[:{CHECKED_EDGE}, :{CHECKED_EDGE}]
with open(sys.argv[1], "wb") as file:
    numpy.savez(file, now=now, corner=corner.get() if on_gpu else corner)
os._exit(0)
"""
_OUR_LEVEL = """
import gpuarrays as ga
level = ga.open({path!r}, device={device!r})[0][:{size}, :{size}]
run = lambda: level.sum().compute()
"""
_CUCIM_LEVEL = """
import os, cupy, numpy
from cucim import CuImage
image, threads = CuImage({path!r}), len(os.sched_getaffinity(0))
read = lambda: image.read_region((0, 0), ({size}, {size}), 0, num_workers=threads)
run = lambda: cupy.asarray(numpy.asarray(read())).sum()
"""
_REPORT_SUM = """
import os, time
opened = time.monotonic()
total = int(run())
print(total, opened, time.monotonic(), flush=True)
os._exit(0)
"""
_UNCACHED_SECONDS = 6
"""No more processes are started after this long."""


def _start(script: str) -> tuple[float, Any]:
    """The median after a run that fills the caches of bytecode and kernels, and a corner."""
    times = []
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.NamedTemporaryFile() as file:
        for _ in range(1 + _REPEATS):
            command = [sys.executable, "-c", script + _REPORT, file.name]
            start = time.monotonic()  # All processes share this clock.
            subprocess.run(command, check=True, env=environment)
            with np.load(file.name) as report:
                times.append(float(report["now"]) - start)
                corner = report["corner"]
    return statistics.median(times[1:]), corner


def _checked(mosaic: Mosaic, seconds: float, corner: Any) -> Result:
    return Result(seconds, largest_difference(mosaic, [(0, 0, *corner.shape[1::-1])], [corner]))


def ours(mosaic: Mosaic, device: str = "auto") -> Result:
    if device == "auto":
        require_gpu()
    return _checked(mosaic, *_start(_OURS.format(path=str(mosaic.path), device=device)))


def cucim(mosaic: Mosaic) -> Result:
    """It reads the pixels of our first block, on all cores, and uploads them."""
    size = tuple(along[0] for along in open_on("cuda", mosaic)[0].chunks[1::-1])
    _require_cucim()
    return _checked(mosaic, *_start(_CUCIM.format(path=str(mosaic.path), size=size)))


def bare(mosaic: Mosaic) -> Result:
    require_gpu()
    return Result(_start(_BARE)[0])


def _uncached(script: str, mosaic: Mosaic) -> Result:
    """From the open slide to its sum, with nothing in CuPy's cache of kernels or the driver's."""
    runs: list[tuple[float, float]] = []
    while len(runs) < _REPEATS and sum(whole for _, whole in runs) < _UNCACHED_SECONDS:
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"CUPY_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
            command, start = [sys.executable, "-c", script + _REPORT_SUM], time.monotonic()
            total, opened, end = subprocess.check_output(command, env=environment).split()[-3:]
        check_sum(int(total), mosaic.total())
        runs.append((float(end) - float(opened), float(end) - start))
    seconds, whole = statistics.median_low(runs)
    return Result(seconds, 0, f"{whole:.3g} from the start of Python")


def ours_uncached(mosaic: Mosaic, device: str = "cuda") -> Result:
    if device == "cuda":
        require_gpu()
    script = _OUR_LEVEL.format(path=str(mosaic.path), device=device, size=mosaic.size)
    return _uncached(script, mosaic)


def cucim_uncached(mosaic: Mosaic) -> Result:
    _require_cucim()
    return _uncached(_CUCIM_LEVEL.format(path=str(mosaic.path), size=mosaic.size), mosaic)


def _require_cucim() -> None:
    require_gpu()
    if not importlib.util.find_spec("cucim"):
        raise UnavailableError("cuCIM is not installed")
