"""What the security of ga.cluster() costs: in starting two workers, and in moving a level."""

import argparse
import sys
import time
from typing import Any

import distributed
import numpy as np

import gpuarrays as ga
from benchmarks import slides
from benchmarks.slides import Mosaic
from benchmarks.timing import isolated, row
from benchmarks.workers import until_idle

_MOVES = 2
_WAYS = {"Default": None, "`security=False`": False}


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
            _check(total, mosaic)
            del blocks
        distributed.wait(blocks := client.persist(ga.to_numpy(level), workers=first))
        start = time.perf_counter()
        fetched = client.gather(distributed.futures_of(blocks))
        fetch = time.perf_counter() - start
        _check(sum(block.sum() for block in fetched), mosaic)
    return [started, level.nbytes / min(moves) / 1e9, level.nbytes / fetch / 1e9]


def _check(total: Any, mosaic: Mosaic) -> None:
    if total.item() != mosaic.total():
        raise AssertionError(f"the sum is {total}, not {mosaic.total()}")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.security", description=__doc__)
    slides.add_arguments(parser, 16_000)
    parser.add_argument("--rounds", type=int, default=3, help="how many clusters of each kind")
    options = parser.parse_args()

    with slides.from_arguments(options) as mosaics:
        runs = {name: [] for name in _WAYS}
        for _ in range(options.rounds):  # In turn, so that a change of load meets both.
            for name, security in _WAYS.items():
                runs[name].append(isolated(measure, mosaics["scanner"], security))
    level = f"A level of {3 * options.size**2 / 1e9:.2f} GB"
    row([level, "Starting, s", "Between workers, GB/s", "To the client, GB/s"], header=True)
    for name, found in runs.items():
        row([name, *(f"{figure:.2f}" for figure in np.median(found, axis=0))])
    return 0


if __name__ == "__main__":
    sys.exit(main())
