"""Seconds from spawning Python until a first array is complete on the device."""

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
    if not importlib.util.find_spec("cucim"):
        raise UnavailableError("cuCIM is not installed")
    return _checked(mosaic, *_start(_CUCIM.format(path=str(mosaic.path), size=size)))


def bare(mosaic: Mosaic) -> Result:
    require_gpu()
    return Result(_start(_BARE)[0])
