"""Times the way from the tissue slide to a table and outlines of its nuclei, and checks them."""

import argparse
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import dask
import distributed
import numpy as np
import pandas as pd
import tifffile

import gpuarrays as ga
from benchmarks.harness import slides
from benchmarks.harness.jobs import expected_stained, stained
from benchmarks.harness.processes import isolated
from benchmarks.harness.records import Figure
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import brief_seconds, bring_into_cache, gpu_peak, peak_memory
from gpuarrays.runtime.gpus import why_no_gpu

PROPERTIES = ["area", "centroid", "perimeter", "eccentricity", "intensity_mean", "intensity_std"]
_MPP, _BUDGET, _SECONDS = 0.25, 8_000_000_000, 2.0
_CHECKED, _MARGIN = 1536, 512
"""The CPU finds the nuclei of a corner again. Those near its cut edges are not compared."""


@dataclass(frozen=True)
class Outcome:
    seconds: float
    objects: int
    is_right: bool
    host_peak: int | None = None
    device_peak: int | None = None
    digest: int | None = None
    """Of a table."""


def _table(mosaic: Mosaic) -> Any:
    slide = ga.open(mosaic.path, mpp=_MPP)
    return ga.ndimage.measure(ga.segmentation.nuclei(slide), slide[0], properties=PROPERTIES)


def _of_table(mosaic: Mosaic, scratch: Path, seconds: float, table: pd.DataFrame) -> Outcome:
    host_peak, digest = peak_memory(), int(pd.util.hash_pandas_object(table).sum())
    return Outcome(seconds, len(table), _agrees(mosaic, scratch, table), host_peak, digest=digest)


def _agrees(mosaic: Mosaic, scratch: Path, table: pd.DataFrame) -> bool:
    """With the CPU's nuclei in a corner, as scikit-image measures them."""
    from skimage.measure import regionprops_table

    edge = min(_CHECKED, mosaic.size)
    pixels = mosaic.expected(range(edge), range(edge))
    tifffile.imwrite(path := scratch / "corner.tif", pixels)
    labels = ga.segmentation.nuclei(ga.open(path, mpp=_MPP, device="cpu")).compute()
    expected = pd.DataFrame(regionprops_table(labels, pixels, PROPERTIES))
    limit = edge - _MARGIN * (edge < mosaic.size)
    ours, theirs = (
        each.loc[each[["centroid-0", "centroid-1"]].max(axis=1) < limit, expected.columns]
        for each in (table, expected)
    )
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def labelled(mosaic: Mosaic, scratch: Path) -> Outcome:
    def run() -> Any:
        labels, count = ga.ndimage.label(stained(ga.open(mosaic.path)[0]))
        return dask.compute((labels > 0).sum(), count)

    seconds, (area, count) = brief_seconds(run, _SECONDS)
    host_peak = peak_memory()
    return Outcome(seconds, int(count), int(area) == expected_stained(mosaic), host_peak)


def measured(mosaic: Mosaic, scratch: Path) -> Outcome:
    return _of_table(mosaic, scratch, *brief_seconds(lambda: _table(mosaic).compute(), _SECONDS))


def outlined(mosaic: Mosaic, scratch: Path) -> Outcome:
    import pyarrow.parquet
    import shapely

    def run() -> None:
        labels = ga.segmentation.nuclei(ga.open(mosaic.path, mpp=_MPP))
        ga.shapes.write(ga.shapes.outlines(labels), path, overwrite=True)

    path = scratch / "cells.parquet"
    seconds, _ = brief_seconds(run, _SECONDS)
    host_peak, areas = peak_memory(), []
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
        found = shapely.area(shapely.from_wkb(batch["geometry"].to_numpy(zero_copy_only=False)))
        areas.append(pd.Series(found, batch["label"].to_numpy()))
    area = pd.concat(areas).sort_index()
    return Outcome(
        seconds, len(area), np.array_equal(area, _table(mosaic).compute().area), host_peak
    )


def within_budget(mosaic: Mosaic, scratch: Path) -> Outcome:
    with gpu_peak() as peak, dask.config.set({"gpuarrays.device-budget": _BUDGET}):
        outcome = measured(mosaic, scratch)
    return replace(outcome, device_peak=peak(), is_right=outcome.is_right and peak() <= _BUDGET)


def with_a_loss(mosaic: Mosaic, scratch: Path) -> Outcome:
    """The first worker to hold nuclei is killed, so they have to be found again."""
    with ga.cluster(n_workers=2, dashboard_address=None) as client:
        start, processes, killed = time.perf_counter(), client.run(os.getpid), distributed.Event()
        table = _table(mosaic)
        future = client.compute(dask.delayed(_once_set)(killed, table))
        while not (holders := _holders(client, "label-packed", table.key)):
            if future.done():
                raise RuntimeError(
                    "the job ended before a worker was killed"
                ) from future.exception()
            time.sleep(0.01)
        os.kill(processes[holders[0]], signal.SIGKILL)
        killed.set()
        table, seconds = future.result(), time.perf_counter() - start
    return replace(_of_table(mosaic, scratch, seconds, table), host_peak=None)


def _once_set(event: distributed.Event, result: Any) -> Any:
    """Even a small job cannot end before the kill."""
    event.wait()
    return result


def _holders(client: Any, *names: str) -> list[str]:
    held = client.has_what().items()
    return [worker for worker, keys in held if any(name in str(keys) for name in names)]


ROWS: dict[str, tuple[str, Callable[[Mosaic, Path], Outcome]]] = {
    "label": ("rgb2hed, Gaussian, threshold, `label`, count", labelled),
    "outlines": ("`nuclei`, then `outlines` into GeoParquet", outlined),
    "table": ("`nuclei`, then `measure`", measured),
    "budget": ("The same within 8 GB", within_budget),
    "killed": ("The same on two new workers, one of them killed", with_a_loss),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 61_440)
    add = parser.add_argument
    add("--tissue", type=Path, metavar="FILE", help="a small RGB picture, in place of the source")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    mosaic, digests = slides.tissue_from_arguments(options, scratch), set()
    bring_into_cache(mosaic.path)
    for key in (key for key in options.rows if key != "budget" or not why_no_gpu()):
        title, measure = ROWS[key]
        outcome, figure = isolated(measure, mosaic, scratch), partial(Figure, "Cells", title)
        digests |= {outcome.digest} - {None}
        failed = not outcome.is_right or len(digests) > 1
        yield figure("Objects", "", outcome.objects, failed=failed)
        yield figure("Time", "s", outcome.seconds)
        yield figure("Rate", "GPix/s", mosaic.size**2 / outcome.seconds / 1e9)
        for column, peak in (("Host", outcome.host_peak), ("GPU", outcome.device_peak)):
            if peak:
                yield figure(column, "GB", peak / 1e9)
