"""Times each way to read the two JPEG slides whole, and opening a very large slide."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from dask.system import CPU_COUNT

from benchmarks.harness import ours, slides
from benchmarks.harness.processes import attempt, isolated
from benchmarks.harness.records import Figure
from benchmarks.peers import host, nvtiff

READERS = {
    "gpu": ("gpuarrays, GPU, with sum", "ours", partial(ours.read, device="cuda", summed=True)),
    "nvtiff": ("nvTIFF", "peer", nvtiff.nvtiff),
    "cpu-sum": ("gpuarrays, CPU, with sum", "ours", partial(ours.read, device="cpu", summed=True)),
    "cpu": ("gpuarrays, CPU", "ours", partial(ours.read, device="cpu", summed=False)),
    "cpu-cluster": ("gpuarrays, CPU, on `ga.cluster()`", "ours", ours.read_on_cpu_workers),
    "cucim": (f"cuCIM, {CPU_COUNT} processes", "peer", host.cucim),
    "openslide": (f"OpenSlide, {CPU_COUNT} processes", "peer", host.openslide),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 61_440)
    parser.add_argument("--readers", nargs="*", choices=READERS, default=list(READERS))


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    mosaics = slides.from_arguments(options, scratch, ["scanner", "ycbcr"])
    subprocess.run([sys.executable, "-m", "gpuarrays", "doctor", mosaics["scanner"].path])
    yield from slides.sizes(mosaics)
    opening = "Open a 200,000 x 100,000 slide and build a filter's graph"
    yield Figure("In a new process", opening, "Time", "s", isolated(ours.graph_seconds, scratch))
    for label, role, measure in map(READERS.get, options.readers):
        for name, mosaic in mosaics.items():
            figure = Figure("Reader", label, name, "GPix/s", role=role)
            yield attempt(figure, partial(isolated, measure, mosaic))
