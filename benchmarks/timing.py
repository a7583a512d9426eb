"""How every reader is timed and checked."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.slides import Mosaic

CHECKED_EDGE = 1920
"""Peers are compared with libjpeg-turbo on a corner of this size."""


class UnavailableError(Exception):
    """The reader cannot run on this machine."""


@dataclass(frozen=True)
class Result:
    rate: float
    """GPix/s. A pixel is all three channels."""
    difference: int
    """The largest one from libjpeg-turbo."""


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_seconds(run: Callable[[], object], repeats: int) -> float:
    """After one run that is not timed."""
    run()
    return statistics.median(_seconds(run) for _ in range(repeats))


def best_seconds(variants: Sequence[Callable[[], object]], repeats: int) -> float:
    """Try each of a peer's settings once, warm, and then time the fastest."""
    variants[-1]()
    best = min(variants, key=_seconds)
    return statistics.median(_seconds(best) for _ in range(repeats))


def corner_difference(mosaic: Mosaic, corner: Any) -> int:
    edge = min(CHECKED_EDGE, mosaic.size)
    expected = mosaic.expected(range(edge), range(edge)).astype(int)
    return int(abs(np.asarray(corner)[:edge, :edge, :3] - expected).max())


def squares(size: int, edge: int) -> list[tuple[int, int, int, int]]:
    """(x, y, width, height) of regions that cover a square."""
    starts = range(0, size, edge)
    return [(x, y, min(edge, size - x), min(edge, size - y)) for y in starts for x in starts]
