"""Times the analysis jobs with gpuarrays."""

from dataclasses import dataclass
from typing import Any

import dask
import numpy as np

import gpuarrays as ga
from benchmarks.jobs import JOBS
from benchmarks.slides import Mosaic
from benchmarks.timing import UnavailableError, median_seconds


@dataclass(frozen=True)
class Figures:
    rate: float
    """GPix/s, building the graph included."""
    error: float
    """The largest one, over the largest expected value."""
    peak: int | None = None
    """The most GPU memory that CuPy held, its cache of freed memory included."""


def relative_error(found: Any, expected: Any) -> float:
    return float(np.max(abs(ga.to_numpy(found) - expected)) / np.max(abs(expected)))


def ours(key: str, mosaic: Mosaic) -> Figures:
    job = JOBS[key]
    part = job.part(mosaic)
    level = ga.open(mosaic.path)[0][: part.size, : part.size]
    repeats = 5 if ga.open(mosaic.path).device == "cuda" else 1
    seconds = median_seconds(lambda: ga.to_numpy(job.run(level).compute()), repeats)
    found = (job.checked or job.run)(level).compute()
    return Figures(part.size**2 / seconds / 1e9, relative_error(found, job.expected(part)))


def within_budget(key: str, mosaic: Mosaic, budget: int) -> Figures:
    if ga.open(mosaic.path).device != "cuda":
        raise UnavailableError("no GPU")
    import cupy

    pool, peak = cupy.get_default_memory_pool(), 0

    def allocate(size: int) -> Any:
        nonlocal peak
        memory = pool.malloc(size)
        peak = max(peak, pool.total_bytes())
        return memory

    cupy.cuda.set_allocator(allocate)
    with dask.config.set({"gpuarrays.device-budget": budget}):
        figures = ours(key, mosaic)
    return Figures(figures.rate, figures.error, peak)
