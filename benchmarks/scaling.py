"""A model of a long batch of slides on many GPUs.

The client opens the slides and submits them. Then the scheduler and the workers run side by side,
and the slower sets the pace. Workers share a slide's work evenly, except that each reads the tile
index for itself. Storage and the network are taken to keep up.
"""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask

import gpuarrays as ga
from benchmarks import slides
from benchmarks.slides import Mosaic
from benchmarks.timing import isolated, row
from benchmarks.workers import until_idle

_GPUS = (1, 8, 64)
_TOY_SLIDES, _TOY_EDGE = 100, 240


@dataclass(frozen=True)
class Costs:
    """Seconds for each slide."""

    index: float
    """To read its tile index."""
    client: float
    """To do that, and to build its graph."""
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


def measure(
    client: Any, job: Callable[[Path], Any], paths: Sequence[Path]
) -> tuple[Costs, Sequence[Any]]:
    """One submission. The files are touched first, so that no process knows their indexes."""
    for path in paths:
        os.utime(path)
    until_idle(client)
    start = time.perf_counter()
    opened_slides = [ga.open(path) for path in paths]
    opened = time.perf_counter()
    jobs = [job(path) for path in paths]
    built, used = time.perf_counter(), time.process_time()
    results = dask.compute(*jobs)
    spans = opened - start, built - start, time.perf_counter() - built, time.process_time() - used
    blocks = opened_slides[0][0].npartitions
    return Costs(*(span / len(paths) for span in spans), blocks), results


def _scheduler_seconds(workers: int, paths: Sequence[Path], blocks: int) -> float:
    """For each slide, with so many real workers, and graphs of the same shape over tiny blocks."""

    rows = (*[1] * (blocks - 1), _TOY_EDGE - blocks + 1)

    def job(path: Path) -> Any:
        return ga.open(path, chunks=(rows, (_TOY_EDGE,), 3))[0].sum()

    options = {"threads_per_worker": 16, "memory_limit": None}
    with ga.cluster(device="cpu", n_workers=workers, **options) as client:
        return sorted(measure(client, job, paths)[0].scheduler for _ in range(3))[1]


def print_model(costs: dict[str, Costs], mosaic: Mosaic, source: Path) -> None:
    blocks = next(iter(costs.values())).blocks
    toy = slides.scanner(source, mosaic.path.with_name("toy.svs"), _TOY_EDGE).path
    toys = [Path(shutil.copy(toy, f"{toy}.{n}")) for n in range(_TOY_SLIDES)]
    scheduler = {n: isolated(_scheduler_seconds, n, toys, blocks) for n in _GPUS[1:]}

    row([f"Measured, ms for each slide of {blocks} blocks", *costs], header=True)
    for field in ("index", "client", "computing", "scheduler"):
        row([field, *(f"{getattr(cost, field) * 1e3:.1f}" for cost in costs.values())])
    for workers, seconds in scheduler.items():
        row([f"scheduler, with {workers} workers", *[f"{seconds * 1e3:.1f}"] * len(costs)])

    row(["A model: GPUs", *(f"{name}, GPix/s (GB/s read)" for name in costs)], header=True)
    for gpus in _GPUS:
        each = [c.modelled(gpus, max(c.scheduler, scheduler.get(gpus, 0))) for c in costs.values()]
        size = mosaic.path.stat().st_size
        row([gpus, *(f"{mosaic.size**2 / s / 1e9:.0f} ({size / s / 1e9:.0f})" for s in each)])
