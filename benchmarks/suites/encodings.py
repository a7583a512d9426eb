"""Times the sum of a slide in each encoding, on the GPU and by the host routes, beside peers."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from dask.system import CPU_COUNT

from benchmarks.harness import ours, slides
from benchmarks.harness.processes import attempt, isolated
from benchmarks.harness.records import Figure
from benchmarks.peers import host, nvtiff

SLIDES = {
    "none": partial(slides.lossless, codec="none"),
    "lzw": partial(slides.lossless, codec="lzw"),
    "lzw+predictor": partial(slides.lossless, codec="lzw", predictor=True),
    "zstd": partial(slides.lossless, codec="zstd"),
    "deflate": partial(slides.lossless, codec="deflate"),
    "ndpi": slides.ndpi,
}
READERS = {
    "gpu": ("GPU, trusted", partial(ours.read, device="cuda", summed=True, trusted=True)),
    "default": ("GPU, not trusted", partial(ours.read, device="cuda", summed=True)),
    "cpu": ("CPU", partial(ours.read, device="cpu", summed=True)),
    "nvtiff": ("nvTIFF", nvtiff.nvtiff),
    "cucim": (f"cuCIM, {CPU_COUNT} processes", host.cucim),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 30_720, keep=False)
    parser.add_argument("--slides", nargs="*", choices=SLIDES, default=list(SLIDES))
    parser.add_argument("--readers", nargs="*", choices=READERS, default=list(READERS))


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    source = slides.source_of(options, scratch)
    for number, name in enumerate(options.slides):
        mosaic = SLIDES[name](source, scratch / f"{number}.tif", options.size)
        yield Figure("Encoding", name, "File", "MB", round(mosaic.path.stat().st_size / 1e6))
        for key in options.readers:
            label, measure = READERS[key]
            role = "peer" if key in ("nvtiff", "cucim") else "ours"
            figure = Figure("Encoding", name, label, "GPix/s", role=role)
            if (name, key) == ("ndpi", "cucim"):
                yield replace(figure, note="not run", reason="it is too slow to wait for")
            else:
                yield attempt(figure, partial(isolated, measure, mosaic))
        mosaic.path.unlink()
