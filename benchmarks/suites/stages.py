"""Shows where the time of each GPU job goes, with its stages run one after another."""

import argparse
import itertools
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import dask
import numpy as np

import gpuarrays as ga
from benchmarks.harness import limits, slides
from benchmarks.harness.jobs import smoothed
from benchmarks.harness.records import Figure
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import bring_into_cache, median_seconds
from benchmarks.suites import compare, patches
from gpuarrays.reader import route
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.runtime.kernel import Kernel

FETCH, SUM = "Fetch from the page cache", "CuPy's sum"
KERNELS, PYTHON, WHOLE = "All kernels", "Python, and all else", "In turn, on one thread"
USUAL = "As it runs by default"

TABLES = {
    "scanner": "Stage of a sum",
    "tissue": "Stage of a sum",
    "ycbcr": "Stage of a sum",
    "jpeg2000": "Stage of a JPEG 2000 sum",
    "jpeg2000-distinct": "Stage of a JPEG 2000 sum",
    "gaussian": "Stage of the Gaussian",
    "patches": "Stage of one call",
    "region": "Stage of one call",
}
"""Jobs that have the same stages share a table."""

Stopwatch = Callable[[Callable[[], Any]], tuple[Any, float]]
"""Calls a function, waits for the work that it queued, and returns its result and seconds."""


@dataclass(frozen=True)
class Job:
    run: Callable[[], object]
    stored: float
    """Bytes of the file that a run needs."""
    moved: float
    """Bytes of pixels that the kernels have to write and read, besides those."""
    repeats: int = 3


def with_events(run: Callable[[], Any]) -> tuple[Any, float]:
    """The GPU is idle before, so this includes the launch itself: some tens of microseconds."""
    import cupy

    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    result = run()
    stop.record()
    stop.synchronize()
    return result, cupy.cuda.get_elapsed_time(start, stop) / 1e3


@dataclass
class Profile:
    """Each kernel that runs is a stage. One within another does not count towards the outer one."""

    stopwatch: Stopwatch
    seconds: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    waited: float = 0
    """The host's seconds in all stages, which include those of timing them."""

    def time(self, name: str, run: Callable[[], Any]) -> Any:
        before, start = self.waited, time.perf_counter()
        result, seconds = self.stopwatch(run)
        self.seconds[name] += seconds - (self.waited - before)
        self.calls[name] += 1
        self.waited = before + time.perf_counter() - start
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        def timed(function: Any, name_of: Callable[..., str]) -> Any:
            return lambda *a, **k: self.time(name_of(*a), partial(function, *a, **k))

        stages = [
            (Kernel, "launch", lambda kernel, *_: f"`{kernel.name}`"),
            (route, "fetch", lambda *_: FETCH),
        ]
        if cupy := sys.modules.get("cupy"):
            stages.append((cupy, "sum", lambda *_: SUM))  # numpy.sum looks it up at each call.
        with ExitStack() as stack:
            for owner, name, name_of in stages:
                wrapped = timed(getattr(owner, name), name_of)
                stack.enter_context(mock.patch.object(owner, name, wrapped))
            stack.enter_context(dask.config.set(scheduler="synchronous"))
            yield


def stages_of(job: Job, stopwatch: Stopwatch) -> dict[str, tuple[float, int]]:
    """Each stage's median seconds in a run, and its calls. The job has to be warm."""
    runs = []
    for _ in range(job.repeats):
        with (profile := Profile(stopwatch)).watching():
            start = time.perf_counter()
            job.run()
            outside = time.perf_counter() - start - profile.waited
        kernels = {name: s for name, s in profile.seconds.items() if name != FETCH}
        seconds = {FETCH: profile.seconds[FETCH], **kernels, KERNELS: sum(kernels.values())}
        runs.append(seconds | {PYTHON: outside, WHOLE: outside + profile.seconds.total()})
    return {
        name: (statistics.median(run.get(name, 0) for run in runs), profile.calls[name])
        for name in runs[-1]
    }


def jobs_of(mosaics: dict[str, Mosaic]) -> dict[str, Job]:
    scanner = mosaics["scanner"]
    slide = ga.open(scanner.path, device="cuda")
    batch, boxes = patches.boxes_of(scanner, compare.BATCH), compare.regions(scanner)
    in_batch, *in_regions = limits.stored_bytes(scanner, [batch, *([box] for box in boxes)])
    places, upcoming = np.array(batch)[:, :2], itertools.cycle(boxes)

    def summing(name: str, step: Any, traffic: int) -> Job:
        level, stored = (
            ga.open(mosaics[name].path, device="cuda")[0],
            mosaics[name].path.stat().st_size,
        )
        return Job(
            lambda: float(step(level).sum().compute()), stored, traffic * mosaics[name].size ** 2
        )

    def region() -> None:
        box = next(upcoming)
        slide.read_region(box[:2], box[2:])

    read_patches = partial(slide.read_patches, places, patches.EDGE)
    return {
        **{name: summing(name, lambda level: level, limits.SUM_TRAFFIC) for name in mosaics},
        "gaussian": summing("scanner", smoothed, limits.GAUSSIAN_TRAFFIC),
        "patches": Job(
            read_patches,
            in_batch,
            compare.BATCH * 3 * patches.EDGE**2,
            repeats=7,
        ),
        "region": Job(
            region,
            statistics.median(in_regions),
            3 * boxes[0][2] ** 2,
            repeats=101,
        ),
    }


def figures_of(
    key: str, job: Job, stopwatch: Stopwatch, fetch_rate: float, device_rate: float
) -> Iterator[Figure]:
    """The rates are in bytes a second."""
    usual = median_seconds(job.run, job.repeats)
    floors = {FETCH: job.stored / fetch_rate, KERNELS: (job.stored + job.moved) / device_rate}
    floors[USUAL] = max(floors.values())
    for name, (seconds, calls) in (stages_of(job, stopwatch) | {USUAL: (usual, 0)}).items():
        yield Figure(TABLES[key], name, key, "ms", 1e3 * seconds)
        if name in floors:
            yield Figure(TABLES[key], name, f"Floor of {key}", "ms", 1e3 * floors[name], "limit")
        if calls:
            yield Figure(TABLES[key], name, f"Calls of {key}", "", calls)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 61_440, others=True)
    parser.add_argument("--rows", nargs="+", choices=TABLES, default=list(TABLES))


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    if reason := why_no_gpu():
        raise SystemExit(f"this needs a GPU: {reason}")
    chosen = compare.possible(options)
    mosaics = slides.from_arguments(options, scratch, {compare.ROWS[key].slide for key in chosen})
    for mosaic in mosaics.values():
        bring_into_cache(mosaic.path)
    rates = limits.fetch_rate(mosaics["scanner"].path), limits.device_rate()
    for name, rate in zip(("From the page cache to the GPU", "In GPU memory"), rates, strict=True):
        yield Figure("Copy", name, "Rate", "GB/s", rate / 1e9, "limit")
    jobs = jobs_of(mosaics)
    for key in chosen:
        yield from figures_of(key, jobs[key], with_events, *rates)
