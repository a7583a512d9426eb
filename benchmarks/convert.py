"""Times conversions to OME-Zarr and reading them back, beside the disk and the installed peers."""

import argparse
import math
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import gpuarrays as ga
from benchmarks import convert_peers, slides
from benchmarks.slides import Mosaic
from benchmarks.timing import isolated, median_seconds, peak_memory, row

_WINDOW = 768

WAYS: dict[str, dict[str, Any]] = {
    "zstd": {},
    "cluster": {"cluster": True},
    "gzip": {"codec": "gzip"},
    "none": {"codec": "none"},
    "copy": {"codec": "copy"},
    "0.4": {"format": "0.4"},
    "256": {"chunks": 256},
    "1024": {"chunks": 1024},
    "cpu": {"device": "cpu"},
}
PEERS = {
    "cucim": ("cuCIM and TensorStore, level 0 alone", convert_peers.cucim_and_tensorstore),
    "ngff-zarr": ("ngff-zarr", convert_peers.ngff_zarr),
    "ome-zarr-py": ("ome-zarr-py", convert_peers.ome_zarr_py),
}


@dataclass(frozen=True)
class Figures:
    first: float
    """Seconds of the process's first conversion."""
    seconds: float
    size: int
    peak: int
    """The process's resident bytes, by the end of its conversions."""
    read_seconds: float


def ours(
    mosaic: Mosaic, out: Path, device: Any = "auto", cluster: bool = False, **options: Any
) -> Figures:
    def run() -> None:
        ga.to_zarr(ga.open(mosaic.path, device=device), out, properties=True, **options)

    def read() -> None:
        if (total := int(ga.open(out, device=device)[0].sum().compute())) != mosaic.total():
            raise AssertionError(f"the sum is {total}, not {mosaic.total()}")

    with ga.cluster() if cluster else nullcontext():
        start = time.perf_counter()
        run()
        first = time.perf_counter() - start
        seconds = median_seconds(run, 3, partial(shutil.rmtree, out), warm=True)
        peak = peak_memory()
        # Zarr v2 is read by zarr-python, which would take minutes.
        read_seconds = math.nan if "format" in options else median_seconds(read, 2)
    _check(mosaic, out, exact_levels=options.get("codec") != "copy")
    size = _size(out)
    shutil.rmtree(out)
    return Figures(first, seconds, size, peak, read_seconds)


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


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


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


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.convert", description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="a small slide of JPEG tiles")
    add("--size", type=int, default=61_440, help="the slide's edge in pixels")
    add("--ways", nargs="*", choices=WAYS, default=list(WAYS))
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--memory", type=Path, default=Path("/dev/shm"), help="a folder that is kept in memory")
    add("--disk", type=Path, help="a folder on a disk, to compare with that disk's rate")
    add("--growth", action="store_true", help="compare peak memory with a tenth of the pixels")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.memory) as scratch:
        out = Path(scratch, "out.zarr")
        mosaic = slides.scanner(options.source, Path(scratch, "scanner.svs"), options.size)
        giga, source_size = mosaic.size**2 / 1e9, mosaic.path.stat().st_size
        header = ["Way", "GPix/s", "Seconds", "First run, s", "Times the source's size"]
        row([*header, "Read back, GPix/s"], header=True)
        for name in options.ways:
            at = isolated(partial(ours, **WAYS[name]), mosaic, out)
            cells = giga / at.seconds, at.seconds, at.first, at.size / source_size
            row([name, *(f"{cell:.3g}" for cell in (*cells, giga / at.read_seconds))])
        for label, measure in map(PEERS.__getitem__, options.peers):
            try:
                rate = isolated(measure, mosaic, out)
            except ImportError as reason:
                row([label, f"not run: {reason}"])
            else:
                row(
                    [
                        label,
                        f"{rate:.3g}",
                        f"{giga / rate:.3g}",
                        "",
                        f"{_size(out) / source_size:.3g}",
                    ]
                )
                shutil.rmtree(out)
        if options.disk:
            with tempfile.TemporaryDirectory(dir=options.disk) as disk:
                at = isolated(ours, mosaic, Path(disk, "out.zarr"))
                rate, limit = at.size / at.seconds, synced_rate(Path(disk, "plain"), at.size)
            print(f"\nTo disk: {at.seconds:.2f} s, {rate / 1e9:.2f} GB/s,", end=" ")
            print(f"which is {rate / limit:.0%} of its synced {limit / 1e9:.2f} GB/s", flush=True)
        for size in (round(options.size / math.sqrt(10)), options.size) * options.growth:
            part = slides.scanner(options.source, Path(scratch, "part.svs"), size)
            print(f"Peak host memory at {size:,} px: {isolated(ours, part, out).peak / 1e9:.2f} GB")
    return 0


if __name__ == "__main__":
    sys.exit(main())
