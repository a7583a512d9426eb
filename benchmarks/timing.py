"""How everything is timed, checked and printed."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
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


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call in a new process, which inherits no caches, threads or CUDA state."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def row(cells: Iterable[object], *, header: bool = False) -> None:
    cells = list(map(str, cells))
    print(
        "\n" * header + f"| {' | '.join(cells)} |" + header * f"\n{'|---' * len(cells)}|",
        flush=True,
    )


def peak_memory() -> int:
    """This process's, on the host. `getrusage` would give its parent's, if that is higher."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_seconds(
    run: Callable[[], object],
    repeats: int,
    before: Callable[[], object] = lambda: None,
    *,
    warm: bool = False,
) -> float:
    """After one run that is not timed, unless it is `warm` already. Nor is `before` timed."""
    times = []
    for _ in range(repeats + (not warm)):
        before()
        times.append(_seconds(run))
    return statistics.median(times[-repeats:])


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
