"""Mixes reads, filters and patches on many threads, and fails if a result or the memory drifts."""

import argparse
import ctypes
import gc
import statistics
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.ndimage

import gpuarrays as ga
from benchmarks.harness import slides
from benchmarks.harness.jobs import smoothed, smoothing_error
from benchmarks.harness.records import Figure
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import Box, host_memory, largest_difference, random_boxes

MB = 1_000_000
_SAMPLES = 24
_FEWEST_PASSES = 8


@dataclass(frozen=True)
class Task:
    name: str
    run: Callable[[], Any]
    is_right: Callable[[Any], bool]
    """Compares the result, as NumPy, with the reference."""


@dataclass(frozen=True)
class Gauge:
    name: str
    read: Callable[[], int]
    slack: int
    """The bytes by which it may grow."""
    share: float = 0
    """It may grow by this much of itself too: a cache grows whenever more threads coincide."""


def tasks_of(name: str, mosaic: Mosaic, device: str, pool: Executor) -> Iterator[Task]:
    """dask's tasks run on `pool`."""
    slide = ga.open(mosaic.path, device=device, chunks=mosaic.size // 2)
    edge, middle = min(1024, mosaic.size // 4), mosaic.size // 2
    seam = middle - edge // 4, middle - edge // 4, edge // 2, edge // 2
    window = slice(seam[1], seam[1] + seam[3]), slice(seam[0], seam[0] + seam[2])

    def exact(boxes: Sequence[Box], found: Any) -> bool:
        return len(found) == len(boxes) and not largest_difference(mosaic, boxes, found)

    def median(found: Any) -> bool:
        pixels = mosaic.expected(*(range(span.start, span.stop) for span in window))
        return np.array_equal(found, scipy.ndimage.median_filter(pixels, (3, 3, 1)))

    def computing(build: Callable[[Any], Any]) -> Callable[[], Any]:
        return lambda: build(slide[0]).compute(scheduler=pool)

    def region(box: Box) -> Any:
        return slide.read_region(box[:2], box[2:])[None]

    def loaded(places: list[tuple[int, int]]) -> Any:
        batches = list(slide.patches(edge // 4, 8, locations=places))
        order = np.argsort(np.concatenate([batch.indices for batch in batches]))
        return np.concatenate([ga.to_numpy(batch.pixels) for batch in batches])[order]

    yield Task(f"{name}: sum", computing(np.sum), lambda found: found == mosaic.total())
    yield Task(
        f"{name}: Gaussian",
        computing(lambda level: smoothed(level)[window]),
        lambda found: smoothing_error(mosaic, seam, found) < 1e-3,
    )
    yield Task(
        f"{name}: median",
        computing(lambda level: ga.ndimage.median_filter(level[window], (3, 3, 1))),
        median,
    )
    for box in random_boxes(mosaic, edge, 2):
        yield Task(f"{name}: read_region at {box[:2]}", partial(region, box), partial(exact, [box]))
    boxes = random_boxes(mosaic, edge // 4, 16)
    places, right = [box[:2] for box in boxes], partial(exact, boxes)
    yield Task(f"{name}: read_patches", partial(slide.read_patches, places, edge // 4), right)
    yield Task(f"{name}: patches", partial(loaded, places), right)


def _resident() -> int:
    """Without what the allocator keeps of freed memory, which follows the threads' timing."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return host_memory()


def gauges_of(device: str) -> list[Gauge]:
    host = Gauge("Host, resident", _resident, 24 * MB)
    if device == "cpu":
        return [host]
    import cupy

    pool = cupy.get_default_memory_pool()

    def outside() -> int:
        free, total = cupy.cuda.runtime.memGetInfo()
        return total - free - pool.total_bytes()

    return [
        host,
        Gauge("GPU, in CuPy's arrays", pool.used_bytes, 1 * MB),
        Gauge("GPU, in CuPy's pool", pool.total_bytes, 64 * MB, share=0.1),
        Gauge("GPU, by the driver, outside that pool", outside, 24 * MB),
    ]


def _checksum(task: Task, checked: bool) -> int | None:
    """None if the result is `checked`, and wrong."""
    found = ga.to_numpy(task.run())
    return None if checked and not task.is_right(found) else zlib.crc32(np.ascontiguousarray(found))


def soak(tasks: Sequence[Task], gauges: Sequence[Gauge], passes: int, threads: int) -> list[Figure]:
    """The growth of memory, or else the tasks of the first pass that has a wrong result."""
    first: dict[Task, int | None] = {}
    readings, order = [], np.random.default_rng(0)
    warm_up = passes // 4
    sampled = set(np.linspace(warm_up, passes - 1, _SAMPLES, dtype=int).tolist())
    with ThreadPoolExecutor(threads) as pool:
        for number in range(passes):
            shuffled = [tasks[n] for n in order.permutation(len(tasks))]
            sums = pool.map(partial(_checksum, checked=not number), shuffled)
            found = dict(zip(shuffled, sums, strict=True))
            first = first or found
            if wrong := [t for t in tasks if found[t] is None or found[t] != first[t]]:
                reference = "pass 1" if number else "the reference"
                note = f"in pass {number + 1}, it differs from {reference}"
                return [Figure("Task", t.name, "Result", note=note, failed=True) for t in wrong]
            if number in sampled:
                gc.collect()
                readings.append([gauge.read() for gauge in gauges])
    return list(_growth(gauges, readings))


def _growth(gauges: Sequence[Gauge], readings: list[list[int]]) -> Iterator[Figure]:
    """Compares the medians of the first and the last quarter of the readings."""
    for gauge, values in zip(gauges, zip(*readings, strict=True), strict=True):
        count = max(1, len(values) // 4)
        before, after = statistics.median(values[:count]), statistics.median(values[-count:])
        growth, allowed = after - before, gauge.slack + gauge.share * before
        figure = partial(Figure, "Memory", gauge.name)
        yield figure("After the warm-up", "MB", before / MB)
        yield figure("At the end", "MB", after / MB)
        yield figure("Growth", "MB", growth / MB, failed=growth > allowed)
        yield figure("Allowed", "MB", allowed / MB)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 7680)
    parser.add_argument("--passes", type=int, default=200)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    if options.passes < _FEWEST_PASSES:
        raise SystemExit(f"--passes must be at least {_FEWEST_PASSES}, to tell a trend in memory")
    mosaics = slides.from_arguments(options, scratch, ["scanner", "ycbcr"])
    with ThreadPoolExecutor(options.threads) as pool:
        device = ga.open(mosaics["scanner"].path, device=options.device).device
        tasks = [task for pair in mosaics.items() for task in tasks_of(*pair, device, pool)]
        print(
            f"{options.passes} passes of {len(tasks)} tasks on {options.threads} threads, {device}"
        )
        yield from soak(tasks, gauges_of(device), options.passes, options.threads)
