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
from typing import Any
from unittest import mock

import dask
import numpy as np

import gpuarrays as ga
from benchmarks import limits, patches, rows, slides
from benchmarks.jobs import smoothed
from benchmarks.slides import Mosaic
from benchmarks.timing import bring_into_cache, median_seconds, row
from gpuarrays.reader import route
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.runtime.kernel import Kernel

FETCH, SUM = "Fetch from the page cache", "CuPy's sum"
KERNELS, PYTHON, WHOLE = "All our kernels", "Python, and all else", "In turn, on one thread"

Stopwatch = Callable[[Callable[[], Any]], tuple[Any, float]]
"""Calls a function, waits for the work that it queued, and returns its result and seconds."""


@dataclass(frozen=True)
class Job:
    title: str
    run: Callable[[], object]
    stored: float
    """Bytes of the file that a run needs."""
    moved: float
    """Bytes of pixels that our kernels have to write and read, besides those."""
    summed: float = 0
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
    """A stage within another does not count towards the outer one."""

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
        kernels = {name: s for name, s in profile.seconds.items() if name not in (FETCH, SUM)}
        seconds = {FETCH: profile.seconds[FETCH], **kernels, KERNELS: sum(kernels.values())}
        seconds |= {SUM: profile.seconds[SUM]} if profile.calls[SUM] else {}
        runs.append(seconds | {PYTHON: outside, WHOLE: outside + profile.seconds.total()})
    return {
        name: (statistics.median(run.get(name, 0) for run in runs), profile.calls[name])
        for name in runs[-1]
    }


def jobs_of(mosaics: dict[str, Mosaic]) -> dict[str, Job]:
    scanner = mosaics["scanner"]
    slide, pixels = ga.open(scanner.path, device="cuda"), 3 * scanner.size**2
    batch, boxes = patches.boxes_of(scanner, rows.BATCH), rows.regions(scanner)
    in_batch, *in_regions = limits.stored_bytes(scanner, [batch, *([box] for box in boxes)])
    places, upcoming = np.array(batch)[:, :2], itertools.cycle(boxes)

    def summing(key: str, name: str, step: Any, moved: int, summed: int) -> Job:
        level, stored = (
            ga.open(mosaics[name].path, device="cuda")[0],
            mosaics[name].path.stat().st_size,
        )
        return Job(
            rows.ROWS[key].title, lambda: float(step(level).sum().compute()), stored, moved, summed
        )

    def region() -> None:
        box = next(upcoming)
        slide.read_region(box[:2], box[2:])

    read_patches = partial(slide.read_patches, places, patches.EDGE)
    return {
        **{
            name: summing(name, name, lambda level: level, 3 * each.size**2, 3 * each.size**2)
            for name, each in mosaics.items()
        },
        "gaussian": summing("gaussian", "scanner", smoothed, (1 + 1 + 4) * pixels, 4 * pixels),
        "patches": Job(
            "One batch of `read_patches`",
            read_patches,
            in_batch,
            rows.BATCH * 3 * patches.EDGE**2,
            repeats=7,
        ),
        "region": Job(
            rows.ROWS["region"].title,
            region,
            statistics.median(in_regions),
            3 * boxes[0][2] ** 2,
            repeats=101,
        ),
    }


def show(job: Job, stopwatch: Stopwatch, fetch_rate: float, device_rate: float) -> None:
    """The rates are in bytes a second."""
    usual = median_seconds(job.run, job.repeats)
    floors = {
        FETCH: job.stored / fetch_rate,
        KERNELS: (job.stored + job.moved) / device_rate,
        SUM: job.summed / device_rate,
    }
    row([job.title, "Calls", "ms", "Floor, ms"], header=True)
    for name, (seconds, calls) in stages_of(job, stopwatch).items():
        floor = f"{1e3 * floors[name]:.3f}" if name in floors else ""
        row([name, calls or "", f"{1e3 * seconds:.3f}", floor])
    overlapped = max(floors[FETCH], floors[KERNELS] + floors[SUM])
    row(["As it runs by default", "", f"{1e3 * usual:.3f}", f"{1e3 * overlapped:.3f}"])


def main() -> None:
    keys = ("scanner", "ycbcr", "jpeg2000", "jpeg2000-distinct", "gaussian", "patches", "region")
    parser = argparse.ArgumentParser("python -m benchmarks.stages", description=__doc__)
    slides.add_arguments(parser, 61_440, jpeg2000=True)
    parser.add_argument("--rows", nargs="+", choices=keys, default=keys)
    options = parser.parse_args()
    if reason := why_no_gpu():
        parser.error(f"it needs a GPU: {reason}")

    chosen = rows.possible(options)
    with slides.from_arguments(options, {rows.ROWS[key].slide for key in chosen}) as mosaics:
        for mosaic in mosaics.values():
            bring_into_cache(mosaic.path)
        rates = limits.fetch_rate(mosaics["scanner"].path), limits.device_rate()
        print(
            "Floors: {:.1f} GB/s from the page cache, {:,.0f} GB/s on the GPU".format(
                *(r / 1e9 for r in rates)
            )
        )
        jobs = jobs_of(mosaics)
        for key in chosen:
            show(jobs[key], with_events, *rates)


if __name__ == "__main__":
    main()
