"""A model of a long batch of slides on many GPUs.

The client opens the slides and submits them. Then the scheduler and the workers run side by side,
and the slower sets the pace. Workers share a slide's work evenly, except that each reads the tile
index for itself. Storage and the network are taken to keep up.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gpuarrays as ga
from benchmarks.harness import jobs, slides
from benchmarks.harness.clusters import task_count, until_idle
from benchmarks.harness.processes import isolated
from benchmarks.harness.records import Figure
from benchmarks.harness.slides import Mosaic

_TOY_SLIDES, _TOY_EDGE = 60, 240
_COSTS = {
    "index": "*i*: reading the tile index",
    "client": "*c*: that, building the graph, and submitting it",
    "computing": "*w*: computing, on one GPU",
    "scheduler": "*s*: processor time of the scheduler and the client meanwhile",
}


Job = Callable[..., Any]
"""From a slide's path, and options for opening it, to a lazy number."""


def summed(path: Path, **options: Any) -> Any:
    return ga.open(path, **options)[0].sum()


def smoothed(path: Path, **options: Any) -> Any:
    return jobs.smoothed(ga.open(path, **options)[0]).sum(dtype="f8")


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


def model(
    costs: Mapping[str, Costs], mosaic: Mosaic, source: Path, counts: Sequence[int]
) -> Iterator[Figure]:
    blocks = next(iter(costs.values())).blocks
    toy = slides.scanner(source, mosaic.path.with_name("toy.svs"), _TOY_EDGE).path
    toys = [Path(shutil.copy(toy, f"{toy}.{n}")) for n in range(_TOY_SLIDES)]
    paces = {"1, measured": {name: cost.seconds for name, cost in costs.items()}}

    for name, cost in costs.items():
        yield Figure("For each slide", "Blocks", name.title(), "", blocks)
        for field, row in _COSTS.items():
            yield Figure("For each slide", row, name.title(), "ms", getattr(cost, field) * 1e3)
    for count in counts:
        scheduler = isolated(_scheduler_seconds, count, toys, blocks)
        for name in costs:
            row = f"*s* with {count} real CPU workers and tiny blocks"
            yield Figure("For each slide", row, name.title(), "ms", scheduler[name] * 1e3)
        paces[f"{count}, modelled"] = {
            name: cost.modelled(count, max(cost.scheduler, scheduler[name]))
            for name, cost in costs.items()
        }

    size = mosaic.path.stat().st_size
    for row, pace in paces.items():
        for name, seconds in pace.items():
            yield Figure("GPUs", row, name.title(), "GPix/s", mosaic.size**2 / seconds / 1e9)
            yield Figure("GPUs", row, f"Read when {name}", "GB/s", size / seconds / 1e9)
