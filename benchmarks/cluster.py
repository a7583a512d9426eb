"""Times jobs under ga.cluster(), and models them on more GPUs from what each part costs."""

import argparse
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import dask
import distributed
import numpy as np

import gpuarrays as ga
from benchmarks import scaling, slides
from benchmarks.scaling import JOBS, measure, median_of, smoothed, summed
from benchmarks.slides import Mosaic
from benchmarks.timing import isolated, median_seconds, peak_memory, row
from benchmarks.workers import limit_gpu, memory_held, until_idle

_BATCH = 20
_SMALL_GPU = 4e9


def _check(totals: Sequence[Any], mosaic: Mosaic, tolerance: float = 0) -> None:
    """A Gaussian that reflects at the edges keeps the sum."""
    expected = mosaic.total()
    for total in totals:
        if abs(total.item() - expected) > tolerance * expected:
            raise AssertionError(f"the sum is {total}, not {expected}")


def _rate(mosaic: Mosaic, seconds: float) -> str:
    return f"{mosaic.size**2 / seconds / 1e9:.1f} GPix/s"


def one_slide(mosaic: Mosaic, copies: Sequence[Path]) -> None:
    start = time.perf_counter()
    with ga.cluster() as client:
        started = time.perf_counter()
        summed(mosaic.path).compute()
        first = time.perf_counter() - started
        row(["Start; then the first sum", f"{started - start:.1f} s; {first:.1f} s"])
        totals = []
        seconds = median_seconds(
            lambda: totals.append(summed(mosaic.path).compute()), 9, partial(until_idle, client)
        )
    _check(totals, mosaic)
    row(["One slide, summed", _rate(mosaic, seconds)])


def on_threads(mosaic: Mosaic, copies: Sequence[Path]) -> None:
    """It tells how fast this machine is."""
    seconds = median_seconds(lambda: summed(mosaic.path).compute(), 9)
    row(["One slide, summed on dask's threads", _rate(mosaic, seconds)])


def batches(mosaic: Mosaic, copies: Sequence[Path]) -> dict[str, scaling.Costs]:
    costs = {}
    with ga.cluster() as client:
        for name, job, tolerance in (("summed", summed, 0), ("smoothed", smoothed, 1e-5)):
            job(mosaic.path).compute()
            for count in (_BATCH // 4, _BATCH) if job is summed else (_BATCH,):
                runs = [measure(client, job, copies[:count]) for _ in range(3)]
                for _, totals in runs:
                    _check(totals, mosaic, tolerance)
                costs[name] = median_of(runs)
                rate = _rate(mosaic, costs[name].seconds)
                device, host = map(sum, zip(*client.run(memory_held).values(), strict=True))
                memory = f"GPU {device / 1e9:.1f} GB, worker {host / 1e9:.2f} GB"
                memory += f", client and scheduler {peak_memory() / 1e9:.2f} GB"
                row([f"{count} slides, {name}", f"{rate}; {memory}"])
    return costs


def two_workers(mosaic: Mosaic, copies: Sequence[Path]) -> None:
    with ga.cluster(n_workers=2) as client:
        runs = [measure(client, summed, copies) for _ in range(4)][1:]
        _check(runs[-1][1], mosaic)
        seconds = median_of(runs).seconds
        row([f"Two workers: {_BATCH} slides, summed", _rate(mosaic, seconds)])
        first, second = client.nthreads()
        blocks = client.persist(ga.open(mosaic.path)[0], workers=first)
        distributed.wait(blocks)
        start = time.perf_counter()
        total = client.compute(blocks.sum(), workers=second).result()
        rate = blocks.nbytes / (time.perf_counter() - start)
        _check([total], mosaic)
        row(["Two workers: a level moved from one to the other", f"{rate / 1e9:.2f} GB/s"])


def spilling(mosaic: Mosaic, copies: Sequence[Path]) -> None:
    """CuPy is held to the budget, so that going over it would be an error."""
    budget = dask.config.set({"gpuarrays.device-budget": _SMALL_GPU})
    with budget, ga.cluster() as client:
        client.run(limit_gpu, int(_SMALL_GPU))
        _persist(client, mosaic)
        _transform(client, mosaic)


def _persist(client: Any, mosaic: Mosaic) -> None:
    level, totals = ga.open(mosaic.path)[0], []
    level[:9].sum().compute()
    start = time.perf_counter()
    distributed.wait(kept := level.persist())
    first = time.perf_counter() - start
    idle = partial(until_idle, client, kept.npartitions)
    again = median_seconds(lambda: totals.append(kept.sum().compute()), 3, idle)
    _check(totals, mosaic)
    name = f"A level of {level.nbytes / 1e9:.1f} GB in {_SMALL_GPU / 1e9:.0f} GB"
    row([f"{name}: persisted; then summed", f"{first:.1f} s; {again:.1f} s"])


def _transform(client: Any, mosaic: Mosaic) -> None:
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
    name = f"An FFT of {spectrum.nbytes / 1e9:.1f} GB in {_SMALL_GPU / 1e9:.0f} GB"
    row([name, f"{seconds:.1f} s"])


def graphs(mosaic: Mosaic, copies: Sequence[Path]) -> None:
    path = slides.index_only(mosaic.path.with_name("huge.tif"))
    with ga.cluster():
        for name, job in JOBS.items():
            (optimised,) = dask.optimize(job(path))
            size = sum(len(pickle.dumps(task)) for task in dict(optimised.dask).values())
            row([f"The tasks of 200,000 x 100,000, {name}, each pickled", f"{size / 1e6:.2f} MB"])


PARTS = {
    "one": one_slide,
    "threads": on_threads,
    "batches": batches,
    "graphs": graphs,
    "two": two_workers,
    "spilling": spilling,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.cluster", description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="a small slide of JPEG tiles")
    add("--size", type=int, default=61_440, help="the slide's edge in pixels")
    add("--parts", nargs="*", choices=[*PARTS, "model"], default=[*PARTS, "model"])
    add("--gpus", type=int, nargs="+", default=[8, 64], help="the counts to model")
    add("--memory", type=Path, default=Path("/dev/shm"), help="a folder that is kept in memory")
    options = parser.parse_args()
    if "model" in options.parts and "batches" not in options.parts:
        parser.error("the model needs the batches")

    with tempfile.TemporaryDirectory(dir=options.memory) as scratch:
        mosaic = slides.scanner(options.source, Path(scratch, "scanner.svs"), options.size)
        copies = [Path(scratch, f"{n}.svs") for n in range(_BATCH)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(shutil.copy, mosaic.path), copies))
        row(["Under ga.cluster()", "Measured"], header=True)
        found = {
            part: isolated(PARTS[part], mosaic, copies) for part in PARTS if part in options.parts
        }
        if "model" in options.parts:
            scaling.print_model(found["batches"], mosaic, options.source, options.gpus)
    return 0


if __name__ == "__main__":
    sys.exit(main())
