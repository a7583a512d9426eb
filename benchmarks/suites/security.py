"""Times what the security of ga.cluster() costs: in starting workers, and in moving a level."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import distributed
import numpy as np

import gpuarrays as ga
from benchmarks.harness import slides
from benchmarks.harness.clusters import until_idle
from benchmarks.harness.processes import isolated
from benchmarks.harness.records import Figure
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import check_sum

_MOVES = 2
_WAYS = {"Default": None, "`security=False`": False}
_COLUMNS = (("Starting", "s"), ("Between workers", "GB/s"), ("To the client", "GB/s"))


def measure(mosaic: Mosaic, security: bool | None) -> list[float]:
    """The seconds to start two workers; the GB/s from one to the other, and to the client."""
    start, moves = time.perf_counter(), []
    with ga.cluster(n_workers=2, security=security) as client:
        started = time.perf_counter() - start
        first, second = client.nthreads()
        level = ga.open(mosaic.path)[0]
        client.compute(level.blocks[0, 0].sum(), workers=second).result()  # It compiles the sum.
        for _ in range(_MOVES):
            until_idle(client)  # Or the second worker might still have its copies.
            distributed.wait(blocks := client.persist(level, workers=first))
            start = time.perf_counter()
            total = client.compute(blocks.sum(), workers=second).result()
            moves.append(time.perf_counter() - start)
            check_sum(total.item(), mosaic.total())
            del blocks
        distributed.wait(blocks := client.persist(ga.to_numpy(level), workers=first))
        start = time.perf_counter()
        fetched = client.gather(distributed.futures_of(blocks))
        fetch = time.perf_counter() - start
        check_sum(sum(block.sum() for block in fetched).item(), mosaic.total())
    return [started, level.nbytes / min(moves) / 1e9, level.nbytes / fetch / 1e9]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 16_000)
    parser.add_argument("--rounds", type=int, default=3, help="how many clusters of each kind")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    mosaic, runs = slides.from_arguments(options, scratch)["scanner"], {name: [] for name in _WAYS}
    for _ in range(options.rounds):  # In turn, so that a change of load meets both.
        for name, security in _WAYS.items():
            runs[name].append(isolated(measure, mosaic, security))
    for name, found in runs.items():
        yield Figure("Security", name, "Level", "GB", 3 * options.size**2 / 1e9)
        for (column, unit), value in zip(_COLUMNS, np.median(found, axis=0), strict=True):
            yield Figure("Security", name, column, unit, value)
