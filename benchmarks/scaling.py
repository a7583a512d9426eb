"""A model of a long batch of slides on many GPUs.

The client opens the slides and submits them. Then the scheduler and the workers run side by side,
and the slower sets the pace. Workers share a slide's work evenly, except that each reads the tile
index for itself. Storage and the network are taken to keep up.
"""

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gpuarrays as ga
from benchmarks import slides
from benchmarks.slides import Mosaic
from benchmarks.timing import isolated, row
from benchmarks.workers import task_count, until_idle

_TOY_SLIDES, _TOY_EDGE = 60, 240


Job = Callable[..., Any]
"""From a slide's path, and options for opening it, to a lazy number."""


def summed(path: Path, **options: Any) -> Any:
    return ga.open(path, **options)[0].sum()


def smoothed(path: Path, **options: Any) -> Any:
    level = ga.open(path, **options)[0]
    return ga.ndimage.gaussian_filter(level, 4, axes=(0, 1), output="float32").sum(dtype="f8")


JOBS = {"summed": summed, "smoothed": smoothed}


@dataclass(frozen=True)
class Costs:
    """Seconds for each slide."""

    index: float
    """To read its tile index."""
    client: float
    """To do that, build its graph, and have the scheduler take that in."""
    computing: float
    scheduler: float
    """The processor time, meanwhile, of the process that holds the scheduler and the client."""
    blocks: int

    @property
    def seconds(self) -> float:
        return self.client + self.computing

    def modelled(self, gpus: int, scheduler: float) -> float:
        workers = (self.computing + self.index * (min(gpus, self.blocks) - 1)) / gpus
        return self.client + max(scheduler, workers)


def measure(client: Any, job: Job, paths: Sequence[Path]) -> tuple[Costs, Sequence[Any]]:
    """One submission, from the paths to the results."""
    _touch(paths)
    start = time.perf_counter()
    opened = [ga.open(path) for path in paths]
    indexing = time.perf_counter() - start

    _touch(paths)
    until_idle(client)
    start = time.perf_counter()
    futures = client.compute([job(path) for path in paths])
    while not task_count(client):
        time.sleep(0.005)
    taken, used = time.perf_counter(), time.process_time()
    results = client.gather(futures)
    spans = indexing, taken - start, time.perf_counter() - taken, time.process_time() - used
    return Costs(*(span / len(paths) for span in spans), opened[0][0].npartitions), results


def _touch(paths: Sequence[Path]) -> None:
    """Then no process knows their indexes."""
    for path in paths:
        os.utime(path, ns=(time.time_ns(),) * 2)


def median_of(runs: Sequence[tuple[Costs, Any]]) -> Costs:
    return sorted((costs for costs, _ in runs), key=lambda costs: costs.seconds)[len(runs) // 2]


def _scheduler_seconds(workers: int, paths: Sequence[Path], blocks: int) -> dict[str, float]:
    """For each slide, with so many real workers, and as many blocks that are tiny."""
    chunks = ((*[1] * (blocks - 1), _TOY_EDGE - blocks + 1), (_TOY_EDGE,), 3)
    options = {"threads_per_worker": 16, "memory_limit": None}
    with ga.cluster(device="cpu", n_workers=workers, **options) as client:
        return {
            name: median_of(
                [measure(client, partial(job, chunks=chunks), paths) for _ in range(3)]
            ).scheduler
            for name, job in JOBS.items()
        }


def print_model(
    costs: Mapping[str, Costs], mosaic: Mosaic, source: Path, counts: Sequence[int]
) -> None:
    blocks = next(iter(costs.values())).blocks
    toy = slides.scanner(source, mosaic.path.with_name("toy.svs"), _TOY_EDGE).path
    toys = [Path(shutil.copy(toy, f"{toy}.{n}")) for n in range(_TOY_SLIDES)]
    scheduler = {}

    row([f"Measured, ms for each slide of {blocks} blocks", *costs], header=True)
    for field in ("index", "client", "computing", "scheduler"):
        row([field, *(f"{getattr(cost, field) * 1e3:.1f}" for cost in costs.values())])
    for workers in counts:
        seconds = scheduler[workers] = isolated(_scheduler_seconds, workers, toys, blocks)
        row([f"scheduler, with {workers} workers", *(f"{seconds[n] * 1e3:.1f}" for n in costs)])

    row(["A model: GPUs", *(f"{name}, GPix/s (GB/s read)" for name in costs)], header=True)
    size = mosaic.path.stat().st_size
    for gpus in counts:
        each = [c.modelled(gpus, max(c.scheduler, scheduler[gpus][n])) for n, c in costs.items()]
        row([gpus, *(f"{mosaic.size**2 / s / 1e9:.0f} ({size / s / 1e9:.0f})" for s in each)])
