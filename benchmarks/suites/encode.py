"""Times the encoding of tissue as JPEG tiles, beside nvJPEG and libjpeg-turbo."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import imagecodecs
import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray

import gpuarrays as ga
from benchmarks.harness import slides
from benchmarks.harness.processes import Process, attempt
from benchmarks.harness.records import Figure
from benchmarks.harness.timing import Result, brief_seconds, require_gpu
from benchmarks.peers import nvjpeg
from gpuarrays.codecs.jpeg.encode import encode
from gpuarrays.runtime.arrays import to_device

Encoded: TypeAlias = tuple[float, list[bytes]]
"""The seconds that it took, and the tiles."""

_PERIOD = 2048


def _ours(pixels: NDArray[Any], edge: int, quality: int) -> Encoded:
    """One call at a time. The tiles stay on the GPU, as nvJPEG's may."""
    require_gpu()
    run = partial(encode, to_device(pixels[None], "cuda"), (edge, edge), quality)
    seconds, packed = brief_seconds(run, 1)
    return seconds, [*map(bytes, np.split(ga.to_numpy(packed.data), packed.lengths.cumsum()[:-1]))]


def _libjpeg(pixels: NDArray[Any], edge: int, quality: int, *, optimise: bool) -> Encoded:
    """The tiles are cut beforehand."""
    compress = partial(imagecodecs.jpeg8_encode, level=quality, optimize=optimise)
    tiles = _tiles(pixels, edge)
    shares = np.array_split(tiles, 4 * CPU_COUNT)
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        seconds, encoded = brief_seconds(
            lambda: list(pool.map(lambda share: [*map(compress, share)], shares)), 1
        )
    return seconds, [*map(bytes, itertools.chain(*encoded))]


ENCODERS: dict[str, tuple[str, Callable[..., Encoded]]] = {
    "gpu": ("gpuarrays, GPU", _ours),
    "nvjpeg": ("nvJPEG", partial(nvjpeg.encode, optimise=True)),
    "nvjpeg-standard": ("nvJPEG, standard tables", partial(nvjpeg.encode, optimise=False)),
    "libjpeg": ("libjpeg-turbo, all cores", partial(_libjpeg, optimise=True)),
    "libjpeg-standard": (
        "libjpeg-turbo, all cores, standard tables",
        partial(_libjpeg, optimise=False),
    ),
}
"""Unless it says "standard tables", each optimises its Huffman tables for each tile."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="?", type=Path, help="a small RGB picture of tissue; by default, generated")
    add("--size", type=int, default=8192, help="the image's edge, a multiple of the tiles'")
    add("--tiles", type=int, nargs="*", default=[256, 512], help="their edges in pixels")
    add("--quality", type=int, default=90)
    add("--encoders", nargs="*", choices=ENCODERS, default=list(ENCODERS))
    add("--patience", type=float, default=60, help="the most seconds for one row")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    source = slides.source_of(options, scratch)
    with closing(Process(options.patience)) as process:
        for edge, key in itertools.product(options.tiles, options.encoders):
            job = key, source, options.size, edge, options.quality
            yield from _row(key, edge, partial(process, _measure, *job))


def _row(key: str, edge: int, measure: Callable[[], Any]) -> Iterator[Figure]:
    rate = Figure(f"{edge} px tiles", ENCODERS[key][0], "Rate", "GPix/s")
    rate, measure = replace(rate, role="ours" if key == "gpu" else "peer"), cache(measure)
    yield (timed := attempt(rate, lambda: measure()[0]))
    if timed.value:
        _, bits, psnr = measure()
        yield replace(rate, column="Size", unit="bits a pixel", value=bits)
        yield replace(rate, column="PSNR", unit="dB", value=psnr)


def _measure(
    key: str, source: Path, size: int, edge: int, quality: int
) -> tuple[Result, float, float]:
    """The rate, the bits a pixel and the PSNR. Our bytes have to be libjpeg-turbo's."""
    missing = (0, max(0, size - _PERIOD))
    pixels = np.pad(slides.mirrored(source, _PERIOD), [missing, missing, (0, 0)], "wrap")
    pixels = np.ascontiguousarray(pixels[:size, :size])
    seconds, streams = ENCODERS[key][1](pixels, edge, quality)

    def judge(tile: NDArray[Any], stream: bytes) -> tuple[float, bool]:
        error = imagecodecs.jpeg8_decode(stream).astype("f4") - tile
        differs = key == "gpu" and stream != imagecodecs.jpeg8_encode(tile, quality, optimize=True)
        return float(np.mean(error**2)), differs

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        pairs = zip(_tiles(pixels, edge), streams, strict=True)
        error, differing = np.mean([*pool.map(lambda pair: judge(*pair), pairs)], axis=0)
    rate = Result(size**2 / seconds / 1e9, 0 if key == "gpu" else None, failed=bool(differing))
    return rate, 8 * sum(map(len, streams)) / size**2, float(10 * np.log10(255**2 / error))


def _tiles(pixels: NDArray[Any], edge: int) -> NDArray[Any]:
    across = len(pixels) // edge
    return pixels.reshape(across, edge, across, edge, 3).swapaxes(1, 2).reshape(-1, edge, edge, 3)
