"""Times conversions to OME-Zarr and reading them back, beside the disk and the installed peers."""

import argparse
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import gpuarrays as ga
from benchmarks.harness import slides
from benchmarks.harness.processes import isolated
from benchmarks.harness.records import Figure
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import check_sum, folder_size, median_seconds, peak_memory
from benchmarks.peers import converters

_WINDOW = 768

WAYS: dict[str, tuple[str, dict[str, Any]]] = {
    "zstd": ("The defaults: zstd", {}),
    "cluster": ("The same on `ga.cluster()`", {"cluster": True}),
    "gzip": ('`codec="gzip"`', {"codec": "gzip"}),
    "none": ('`codec="none"`', {"codec": "none"}),
    "copy": ('`codec="copy"`', {"codec": "copy"}),
    "0.4": ('`format="0.4"`', {"format": "0.4"}),
    "256": ("`chunks=256`", {"chunks": 256}),
    "1024": ("`chunks=1024`", {"chunks": 1024}),
    "cpu": ("gpuarrays", {"device": "cpu"}),
}
PEERS = {
    "cucim": ("cuCIM and TensorStore, level 0 alone", converters.cucim_and_tensorstore),
    "ngff-zarr": ("ngff-zarr", converters.ngff_zarr),
    "ome-zarr-py": ("ome-zarr-py", converters.ome_zarr_py),
}
_ON_THE_CPU = ("cpu", "ngff-zarr", "ome-zarr-py")
"""These have a table of their own."""


@dataclass(frozen=True)
class Outcome:
    first: float
    """Seconds of the process's first conversion."""
    seconds: float
    size: int
    peak: int
    """The process's resident bytes, by the end of its conversions."""
    read_seconds: float


def ours(
    mosaic: Mosaic, out: Path, device: Any = "auto", cluster: bool = False, **options: Any
) -> Outcome:
    def run() -> None:
        ga.to_zarr(ga.open(mosaic.path, device=device), out, properties=True, **options)

    def read() -> None:
        check_sum(int(ga.open(out, device=device)[0].sum().compute()), mosaic.total())

    with ga.cluster() if cluster else nullcontext():
        start = time.perf_counter()
        run()
        first = time.perf_counter() - start
        seconds = median_seconds(run, 3, partial(shutil.rmtree, out), warm=True)
        peak = peak_memory()
        read_seconds = median_seconds(read, 2)
    _check(mosaic, out, exact_levels=options.get("codec") != "copy")
    size = folder_size(out)
    shutil.rmtree(out)
    return Outcome(first, seconds, size, peak, read_seconds)


def _check(mosaic: Mosaic, out: Path, exact_levels: bool) -> None:
    """Windows along the diagonal of three levels, through zarr-python."""
    for start in np.linspace(0, mosaic.size - _WINDOW, 9, dtype=int) // 4 * 4:
        span = range(start, start + _WINDOW)
        expected = mosaic.expected(span, span).transpose(2, 0, 1)
        for level in range(3 if exact_levels else 1):
            window = slice(span.start >> level, span.stop >> level)
            found = zarr.open_array(out / str(level), mode="r")[:, window, window]
            np.testing.assert_array_equal(found, expected)
            expected = expected.reshape(3, -1, 2, expected.shape[2] // 2, 2).mean((2, 4)).round()


def synced_rate(folder: Path, size: int) -> float:
    """The best bytes a second at which 4 or 16 threads write this much in 64 files, and sync it."""
    data = np.random.default_rng(0).bytes(size // 64)

    def write(number: int) -> None:
        with (folder / str(number)).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    rates = []
    for threads in (4, 16):
        folder.mkdir()
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(write, range(64)))
        rates.append(64 * len(data) / (time.perf_counter() - start))
        shutil.rmtree(folder)
    return max(rates)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 61_440, keep=False)
    parser.set_defaults(scratch=Path("/dev/shm"))
    add = parser.add_argument
    add("--ways", nargs="*", choices=WAYS, default=list(WAYS))
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--disk", type=Path, help="a folder on a disk, to compare with that disk's rate")
    add("--growth", action="store_true", help="compare peak memory with a tenth of the pixels")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    source, out = slides.source_of(options, scratch), scratch / "out.zarr"
    mosaic = slides.scanner(source, scratch / "scanner.svs", options.size)
    for key in options.ways:
        yield from _way(key, mosaic, out)
    for key in options.peers:
        yield from _peer(key, mosaic, out)
    if options.disk:
        yield from _to_disk(mosaic, options.disk)
    for size in (round(options.size / math.sqrt(10)), options.size) * options.growth:
        peak = isolated(ours, slides.scanner(source, scratch / "part.svs", size), out).peak
        yield Figure("Edge of the slide", f"{size:,} px", "Peak host memory", "GB", peak / 1e9)


def _table(key: str) -> str:
    return "Converter on the CPU" if key in _ON_THE_CPU else "Way"


def _way(key: str, mosaic: Mosaic, out: Path) -> Iterator[Figure]:
    (label, options), giga = WAYS[key], mosaic.size**2 / 1e9
    at, figure = (
        isolated(partial(ours, **options), mosaic, out),
        partial(Figure, _table(key), label),
    )
    yield figure("Rate", "GPix/s", giga / at.seconds)
    yield figure("Time", "s", at.seconds)
    yield figure("First run", "s", at.first)
    yield figure("Times the source's size", "", at.size / mosaic.path.stat().st_size)
    yield figure("Read back", "GPix/s", giga / at.read_seconds)


def _peer(key: str, mosaic: Mosaic, out: Path) -> Iterator[Figure]:
    label, measure = PEERS[key]
    figure = partial(Figure, _table(key), label, role="peer")
    try:
        rate = isolated(measure, mosaic, out)
    except ImportError as reason:
        yield figure("Rate", "GPix/s", note="not run", reason=str(reason))
    else:
        yield figure("Rate", "GPix/s", rate)
        yield figure("Time", "s", mosaic.size**2 / 1e9 / rate)
        yield figure("Times the source's size", "", folder_size(out) / mosaic.path.stat().st_size)
        shutil.rmtree(out)


def _to_disk(mosaic: Mosaic, folder: Path) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(dir=folder) as disk:
        at = isolated(ours, mosaic, Path(disk, "out.zarr"))
        rate, limit = at.size / at.seconds, synced_rate(Path(disk, "plain"), at.size)
    yield Figure("To a disk", "The conversion", "Rate", "GB/s", rate / 1e9)
    yield Figure("To a disk", "The conversion", "Time", "s", at.seconds)
    yield Figure("To a disk", "Plain writes, synced", "Rate", "GB/s", limit / 1e9, "limit")
