"""Times analysis jobs beside cuCIM and dask, within a budget, and the README's first job."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np

import gpuarrays as ga
from benchmarks.harness import slides
from benchmarks.harness.jobs import JOBS
from benchmarks.harness.ours import main_job
from benchmarks.harness.processes import attempt, isolated
from benchmarks.harness.records import Figure
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import Result, UnavailableError, gpu_peak, median_seconds
from benchmarks.peers import cucim_dask

GAUSSIAN_BUDGET = 4_000_000_000
LARGEST_ERROR = 1e-5


@dataclass(frozen=True)
class Outcome:
    rate: float
    """GPix/s, building the graph included."""
    error: float
    """The largest one, over the largest expected value."""
    peak: int | None = None
    """The most GPU memory that CuPy held, its cache of freed memory included."""


def relative_error(found: Any, expected: Any) -> float:
    return float(np.max(abs(ga.to_numpy(found) - expected)) / np.max(abs(expected)))


def ours(key: str, mosaic: Mosaic) -> Outcome:
    job = JOBS[key]
    part = job.part(mosaic)
    level = ga.open(mosaic.path)[0][: part.size, : part.size]
    repeats = 5 if ga.open(mosaic.path).device == "cuda" else 1
    seconds = median_seconds(lambda: ga.to_numpy(job.run(level).compute()), repeats)
    found = (job.checked or job.run)(level).compute()
    return Outcome(part.size**2 / seconds / 1e9, relative_error(found, job.expected(part)))


def within_budget(key: str, mosaic: Mosaic, budget: int) -> Outcome:
    if ga.open(mosaic.path).device != "cuda":
        raise UnavailableError("no GPU")
    with gpu_peak() as peak, dask.config.set({"gpuarrays.device-budget": budget}):
        outcome = ours(key, mosaic)
    return Outcome(outcome.rate, outcome.error, peak())


def _error(table: str, key: str, error: float) -> Figure:
    wrong = not error < LARGEST_ERROR
    return Figure(table, JOBS[key].title, "Relative error", "", error, failed=wrong)


def _peer(key: str, mosaic: Mosaic) -> Result:
    return Result(isolated(cucim_dask.rate, key, mosaic))


def _budgeted(key: str, mosaic: Mosaic, budget: int) -> Iterator[Figure]:
    figure = partial(Figure, table := "Job within a budget", JOBS[key].title)
    yield figure("Budget", "GB", budget / 1e9)
    try:
        outcome = isolated(within_budget, key, mosaic, budget)
    except UnavailableError as reason:
        yield figure("Peak", "GB", note="not run", reason=str(reason))
    else:
        yield figure("Peak", "GB", outcome.peak / 1e9, failed=outcome.peak > budget)
        yield figure("Rate", "GPix/s", outcome.rate)
        yield _error(table, key, outcome.error)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 61_440)
    add = parser.add_argument
    add("--operations", nargs="*", choices=JOBS, default=list(JOBS))
    add("--no-peers", action="store_true", help="time the operations without cuCIM and dask")
    add(
        "--job",
        nargs="*",
        choices=["scanner", "ycbcr"],
        default=[],
        help="slides on which to run the README's job, which writes 16 bytes a pixel",
    )


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    mosaics = slides.from_arguments(options, scratch, options.job)
    mosaic = mosaics["scanner"]
    for key in options.operations:
        outcome = isolated(ours, key, mosaic)
        yield Figure("Job", JOBS[key].title, "gpuarrays", "GPix/s", outcome.rate)
        if not options.no_peers:
            peer = Figure("Job", JOBS[key].title, "cuCIM and dask", "GPix/s", role="peer")
            yield attempt(peer, partial(_peer, key, mosaic))
        yield _error("Job", key, outcome.error)

    half_the_spectrum = JOBS["fft"].part(mosaic).size ** 2 * 2
    budgets = {"gaussian": GAUSSIAN_BUDGET, "fft": half_the_spectrum}
    for key in filter(budgets.get, options.operations):
        yield from _budgeted(key, mosaic, budgets[key])

    for name in options.job:
        for (column, unit), value in isolated(main_job, mosaics[name], scratch).items():
            yield Figure("Slide", name, column, unit, value)
