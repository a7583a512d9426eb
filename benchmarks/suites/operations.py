"""Times everyday expressions, filters, warps and deconvolution on tissue, beside CuPy and cuCIM."""

import argparse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT

import gpuarrays as ga
from benchmarks.harness import slides
from benchmarks.harness.operations import OPERATIONS, Filter, error
from benchmarks.harness.processes import FailedError, Process, attempt, leave_gpu_memory
from benchmarks.harness.records import Figure
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import (
    Result,
    UnavailableError,
    brief_seconds,
    bring_into_cache,
    whole_difference,
)
from benchmarks.harness.transforms import TRANSFORMS, Transform
from benchmarks.peers import resident
from gpuarrays.runtime.arrays import finish
from gpuarrays.runtime.gpus import why_no_gpu

OURS, TO_NUMPY = "gpuarrays", "to-numpy"
TITLES = {key: each.title for key, each in OPERATIONS.items()}
TITLES[TO_NUMPY] = "`ga.to_numpy(x).compute()`"
TITLES |= {key: each.title for key, each in TRANSFORMS.items()}
_HALVED = (TO_NUMPY, "median-25-uint16", "deconvolve")
"""These get the top left quarter: one fills the host's memory, and the others are slow."""
_LARGEST_ERROR = 1e-9
_SECONDS = 1.0


def ours(key: str, expected: list[Any] | None, mosaic: Mosaic) -> Result:
    """From the file to the result, building the graph included."""
    if key in TRANSFORMS:
        return _transformed(TRANSFORMS[key], mosaic)
    level = ga.open(mosaic.path)[0][: mosaic.size, : mosaic.size]

    def run() -> Any:
        if key == TO_NUMPY:
            return ga.to_numpy(level).compute()
        if isinstance(operation := OPERATIONS[key], Filter):
            lazy = [operation.bound(ga.ndimage)(operation.plane(level)).sum()]
        else:
            lazy = operation.apply(level)
        return [*map(ga.to_numpy, dask.compute(*lazy))]

    seconds, found = brief_seconds(run, _SECONDS)
    rate = mosaic.size**2 / seconds / 1e9
    if key == TO_NUMPY:
        if found.shape != level.shape:
            raise AssertionError(f"the shape is {found.shape}, not {level.shape}")
        return Result(rate, whole_difference(mosaic.pattern[None], found[None]))
    return Result(rate, error(found, expected) if expected else None)


def _transformed(operation: Transform, mosaic: Mosaic) -> Result:
    if operation.total:
        seconds, total = brief_seconds(
            lambda: operation.from_file(mosaic).sum().compute(), _SECONDS
        )
        operation.check_total(mosaic, float(total))
        found, note = operation.from_file(mosaic), ""
    else:
        mosaic = mosaic.corner(resident.EDGE)
        given = operation.prepare(ga.open(mosaic.path).read_region((0, 0), (mosaic.size,) * 2))
        seconds, found = brief_seconds(lambda: finish(operation.ours(given)), _SECONDS)
        note = f"{mosaic.size:,} px, with no read"
    return Result(mosaic.size**2 / seconds / 1e9, operation.difference(mosaic, found), note)


def peers_of(key: str) -> dict[str, Callable[[Mosaic], Result]]:
    if key in TRANSFORMS:
        return {TRANSFORMS[key].peer: partial(resident.transformed, TRANSFORMS[key])}
    if key == TO_NUMPY:
        return {"CuPy": resident.download}
    if not isinstance(operation := OPERATIONS[key], Filter):
        return {"CuPy": partial(resident.expression, operation)}
    ways = {"CuPy": resident.cupyx_ways, "cuCIM": resident.cucim_ways}
    return {name: partial(resident.filtered, each, operation) for name, each in ways.items()}


def _measure(key: str, library: str, mosaic: Mosaic, expected: list[Any] | None = None) -> Result:
    measure = partial(ours, key, expected) if library == OURS else peers_of(key)[library]
    result = measure(mosaic)
    leave_gpu_memory()
    return result


def _rehearse(process: Process, key: str, libraries: list[str], mosaic: Mosaic) -> None:
    """Compiling takes longer than all the timing, so every operation's process does it at once."""
    with suppress(FailedError, UnavailableError):
        for library in libraries:
            process(_measure, key, library, mosaic.corner(resident.TRIAL_EDGE))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 61_440)
    add = parser.add_argument
    add("--tissue", type=Path, metavar="FILE", help="a small RGB picture, in place of the source")
    add("--rows", nargs="+", choices=TITLES, default=list(TITLES))
    add("--no-peers", action="store_true", help="leave out the other libraries")
    add("--patience", type=float, default=60, help="seconds that one measurement may take")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    """The peers go last, so that a run that is cut short has the figures of gpuarrays."""
    keys = list(dict.fromkeys(options.rows))
    peers = {key: [] if options.no_peers else list(peers_of(key)) for key in keys}
    with ExitStack() as stack:
        processes = {key: stack.enter_context(closing(Process(options.patience))) for key in keys}
        mosaic = slides.tissue_from_arguments(options, scratch)
        parts = {key: mosaic.corner(mosaic.size // (1 + (key in _HALVED))) for key in keys}
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            for key in [] if why_no_gpu() else keys:
                pool.submit(_rehearse, processes[key], key, [OURS, *peers[key]], mosaic)
            expected = {k: OPERATIONS[k].expected(parts[k]) for k in keys if k in OPERATIONS}
        bring_into_cache(mosaic.path)

        for key in keys:
            note = f"{parts[key].size:,} px" if key in _HALVED else ""
            figure = Figure("Operation", TITLES[key], OURS, "GPix/s", note=note)
            measure = partial(processes[key], _measure, key, OURS, parts[key], expected.get(key))
            tolerance = TRANSFORMS[key].tolerance if key in TRANSFORMS else _LARGEST_ERROR
            yield attempt(figure, measure, tolerance)
        for key in keys:
            for library in peers[key]:
                figure = Figure("Operation", TITLES[key], library, "GPix/s", role="peer")
                yield attempt(figure, partial(processes[key], _measure, key, library, mosaic))
