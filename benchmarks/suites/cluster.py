"""Times jobs under ga.cluster(), and models them on more GPUs from what each part costs."""

import argparse
import pickle
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import dask
import distributed
import numpy as np

import gpuarrays as ga
from benchmarks.harness import scaling, slides
from benchmarks.harness.clusters import limit_gpu, memory_held, until_idle
from benchmarks.harness.processes import isolated
from benchmarks.harness.records import Figure
from benchmarks.harness.scaling import JOBS, measure, median_of, smoothed, summed
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import check_sum, median_seconds, peak_memory

_BATCH = 20
_SMALL_GPU = 4e9
_RATES = "Under `ga.cluster()`"


def _check(totals: Sequence[Any], mosaic: Mosaic, tolerance: float = 0) -> None:
    """A Gaussian that reflects at the edges keeps the sum."""
    expected = mosaic.total()
    for total in totals:
        check_sum(total.item(), expected, tolerance)


def _rate(row: str, mosaic: Mosaic, seconds: float) -> Figure:
    return Figure(_RATES, row, "Rate", "GPix/s", mosaic.size**2 / seconds / 1e9)


def _step(row: str, unit: str, value: float) -> Figure:
    return Figure("Step", row, "Measured", unit, value)


def one_slide(mosaic: Mosaic, copies: Sequence[Path]) -> list[Figure]:
    start = time.perf_counter()
    with ga.cluster() as client:
        started = time.perf_counter()
        summed(mosaic.path).compute()
        first = time.perf_counter() - started
        totals = []
        seconds = median_seconds(
            lambda: totals.append(summed(mosaic.path).compute()), 9, partial(until_idle, client)
        )
    _check(totals, mosaic)
    return [
        _step("Starting the cluster", "s", started - start),
        _step("Its first sum", "s", first),
        _rate("One slide, summed", mosaic, seconds),
    ]


def on_threads(mosaic: Mosaic, copies: Sequence[Path]) -> list[Figure]:
    """It tells how fast this machine is."""
    seconds = median_seconds(lambda: summed(mosaic.path).compute(), 9)
    return [_rate("The same on dask's threads, for comparison", mosaic, seconds)]


def batches(
    mosaic: Mosaic, copies: Sequence[Path]
) -> tuple[list[Figure], dict[str, scaling.Costs]]:
    figures, costs = [], {}
    with ga.cluster() as client:
        for name, job, tolerance in (("summed", summed, 0), ("smoothed", smoothed, 1e-5)):
            job(mosaic.path).compute()
            for count in (_BATCH // 4, _BATCH) if job is summed else (_BATCH,):
                runs = [measure(client, job, copies[:count]) for _ in range(3)]
                for _, totals in runs:
                    _check(totals, mosaic, tolerance)
                costs[name] = median_of(runs)
                figures.append(_rate(row := f"{count} slides, {name}", mosaic, costs[name].seconds))
                device, host = map(sum, zip(*client.run(memory_held).values(), strict=True))
                held = {"GPU": device, "Worker": host, "Client and scheduler": peak_memory()}
                figures += [Figure(_RATES, row, part, "GB", n / 1e9) for part, n in held.items()]
    return figures, costs


def two_workers(mosaic: Mosaic, copies: Sequence[Path]) -> list[Figure]:
    with ga.cluster(n_workers=2) as client:
        runs = [measure(client, summed, copies) for _ in range(4)][1:]
        _check(runs[-1][1], mosaic)
        seconds = median_of(runs).seconds
        first, second = client.nthreads()
        blocks = client.persist(ga.open(mosaic.path)[0], workers=first)
        distributed.wait(blocks)
        start = time.perf_counter()
        total = client.compute(blocks.sum(), workers=second).result()
        rate = blocks.nbytes / (time.perf_counter() - start)
        _check([total], mosaic)
    return [
        _rate(f"{_BATCH} slides, summed by two workers on that GPU", mosaic, seconds),
        _step("Moving a level from one worker to another", "GB/s", rate / 1e9),
    ]


def spilling(mosaic: Mosaic, copies: Sequence[Path]) -> list[Figure]:
    """CuPy is held to the budget, so that going over it would be an error."""
    budget = dask.config.set({"gpuarrays.device-budget": _SMALL_GPU})
    with budget, ga.cluster() as client:
        client.run(limit_gpu, int(_SMALL_GPU))
        return [*_persist(client, mosaic), _transform(client, mosaic)]


def _persist(client: Any, mosaic: Mosaic) -> list[Figure]:
    level, totals = ga.open(mosaic.path)[0], []
    level[:9].sum().compute()
    start = time.perf_counter()
    distributed.wait(kept := level.persist())
    first = time.perf_counter() - start
    idle = partial(until_idle, client, kept.npartitions)
    again = median_seconds(lambda: totals.append(kept.sum().compute()), 3, idle)
    _check(totals, mosaic)
    name = f"a level of {level.nbytes / 1e9:.1f} GB within {_SMALL_GPU / 1e9:.0f} GB"
    return [_step(f"Persisting {name}", "s", first), _step("Summing it then", "s", again)]


def _transform(client: Any, mosaic: Mosaic) -> Figure:
    edge = min(mosaic.size, 36_000)
    spectrum = ga.fft.rfft2(ga.open(mosaic.path)[0][:edge, :edge, 1].astype("f4"))
    totals = []
    seconds = median_seconds(
        lambda: totals.append(spectrum.sum(dtype="c16").compute()), 1, partial(until_idle, client)
    )
    # Summing down the columns leaves the transform of the first row.
    expected = edge * np.fft.rfft(mosaic.expected(range(1), range(edge))[0, :, 1]).sum()
    if abs(totals[-1].item() / expected - 1) > 1e-4:
        raise AssertionError(f"the sum is {totals[-1]}, not {expected}")
    name = f"An `rfft2` of {spectrum.nbytes / 1e9:.1f} GB within {_SMALL_GPU / 1e9:.0f} GB"
    return _step(name, "s", seconds)


def graphs(mosaic: Mosaic, copies: Sequence[Path]) -> list[Figure]:
    path, figures = slides.index_only(mosaic.path.with_name("huge.tif")), []
    with ga.cluster():
        for name, job in JOBS.items():
            (optimised,) = dask.optimize(job(path))
            size = sum(len(pickle.dumps(task)) for task in dict(optimised.dask).values())
            row = f"The pickled tasks of a 200,000 x 100,000 slide, {name}"
            figures.append(_step(row, "MB", size / 1e6))
    return figures


PARTS = {
    "one": one_slide,
    "threads": on_threads,
    "batches": batches,
    "graphs": graphs,
    "two": two_workers,
    "spilling": spilling,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 61_440, keep=False)
    parser.set_defaults(scratch=Path("/dev/shm"))
    add = parser.add_argument
    add("--parts", nargs="*", choices=[*PARTS, "model"], default=[*PARTS, "model"])
    add("--gpus", type=int, nargs="+", default=[8, 64], help="the counts to model")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    if "model" in options.parts and "batches" not in options.parts:
        raise SystemExit("the model needs the batches")
    source = slides.source_of(options, scratch)
    mosaic = slides.scanner(source, scratch / "scanner.svs", options.size)
    copies = [scratch / f"{n}.svs" for n in range(_BATCH)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(shutil.copy, mosaic.path), copies))
    for name, part in PARTS.items():
        if name in options.parts:
            figures = isolated(part, mosaic, copies)
            if part is batches:
                figures, costs = figures
            yield from figures
    if "model" in options.parts:
        yield from scaling.model(costs, mosaic, source, options.gpus)
