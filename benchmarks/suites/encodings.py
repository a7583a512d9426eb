"""Times the sum of RGB and multiplex images in each encoding, and the decoders, beside peers."""

import argparse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT

from benchmarks.harness import batches, multiplex, ours, slides
from benchmarks.harness.processes import Process, attempt
from benchmarks.harness.records import Figure
from benchmarks.harness.timing import Result, folder_size, require_gpu
from benchmarks.peers import arrays, host, nvcomp, nvtiff

RGB = {
    "none": partial(slides.lossless, codec="none"),
    "lzw": partial(slides.lossless, codec="lzw"),
    "lzw+predictor": partial(slides.lossless, codec="lzw", predictor=True),
    "zstd": partial(slides.lossless, codec="zstd"),
    "deflate": partial(slides.lossless, codec="deflate"),
    "ndpi": slides.ndpi,
}
MULTIPLEX = [f"multiplex-{codec}" for codec in ("zlib", "zstd", "lzw", "blosc")]
SLIDES = [*RGB, *MULTIPLEX]
_ZARR = {"multiplex-blosc"}
_NVCOMP = {"zstd", "deflate", *MULTIPLEX} - {"multiplex-lzw"}

READERS: dict[str, tuple[str, Callable[..., Result], set[str]]] = {
    "gpu": ("GPU", partial(ours.read, device="cuda", summed=True), {*SLIDES}),
    "kernels": ("gpuarrays", batches.kernels, _NVCOMP | {"lzw", "multiplex-lzw"}),
    "nvcomp": ("nvCOMP", nvcomp.decode, _NVCOMP),
    "cpu": ("CPU", partial(ours.read, device="cpu", summed=True), {*SLIDES}),
    "tensorstore": ("TensorStore", arrays.with_tensorstore, _ZARR),
    "tifffile": ("tifffile", arrays.with_tifffile, {*SLIDES} - _ZARR - {"ndpi"}),
    "nvtiff": ("nvTIFF", nvtiff.nvtiff, {*RGB}),
    "cucim": (f"cuCIM, {CPU_COUNT} processes", host.cucim, {*RGB} - {"ndpi"}),
}
"""Each column's heading, its measurement, and the slides that it reads in reasonable time."""
_OURS, _DECODERS = ("gpu", "kernels", "cpu"), ("kernels", "nvcomp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 30_720)
    add = parser.add_argument
    add("--tissue", type=Path, metavar="FILE", help="the multiplex images' own RGB source")
    add("--multiplex-size", type=int, default=16_384, help="their edge in pixels")
    add("--slides", nargs="*", choices=SLIDES, default=SLIDES)
    add("--readers", nargs="*", choices=READERS, default=list(READERS))
    add("--patience", type=float, default=60, help="the most seconds for one figure")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    with closing(Process(options.patience)) as process:
        with ThreadPoolExecutor(1) as pool:
            if options.readers[:1] in (["gpu"], ["kernels"]):
                pool.submit(process, require_gpu)  # It imports while the images are written.
            images = _write(options, scratch)
        for name, image in images.items():
            size = folder_size(image.path) if name in _ZARR else image.path.stat().st_size
            yield replace(_figure(name, "File"), unit="MB", value=round(size / 1e6))
        for before, key in zip([None, *options.readers], options.readers, strict=False):
            if before and {before, key} != {"gpu", "kernels"}:
                process.close()  # The next call starts a new one.
            label, measure, readable = READERS[key]
            for name in filter(readable.__contains__, images):
                figure = replace(_figure(name, label), role="ours" if key in _OURS else "peer")
                if key in _DECODERS:
                    figure = replace(figure, table="Decoding alone", unit="GB/s")
                yield attempt(figure, partial(process, measure, images[name]))


def _figure(name: str, column: str) -> Figure:
    table, unit = ("Encoding", "GPix/s") if name in RGB else ("Multiplex", "GB/s")
    return Figure(table, name, column, unit)


def _write(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """All at once. Those that were kept are used again."""
    (folder := options.keep or scratch).mkdir(parents=True, exist_ok=True)
    source = slides.source_of(options, scratch)
    tissue, size = options.tissue or source, options.multiplex_size
    made = {}
    with ThreadPoolExecutor(len(SLIDES)) as pool:
        for name in filter(RGB.__contains__, options.slides):
            path = folder / f"{name}-{slides.stem(source, options.size)}.tif"
            made[name] = pool.submit(RGB[name], source, path, options.size)
        for name in filter(MULTIPLEX.__contains__, options.slides):
            stem, codec = slides.stem(tissue, size), name.partition("-")[2]
            pattern = multiplex.simulate(tissue, folder / f"multiplex-{stem}.npy")
            path = folder / f"{name}-{stem}.ome.{'zarr' if name in _ZARR else 'tif'}"
            made[name] = pool.submit(multiplex.write, pattern, path, size, codec)
    return {name: made[name].result() for name in options.slides}
