"""Benchmark slides: mosaics of a small slide's tiles, each stored anew, with known pixels."""

import argparse
import itertools
import math
import os
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import ArrayLike, NDArray

import gpuarrays as ga
from benchmarks.harness.records import Figure

_COPIED = [tifffile.COMPRESSION[name] for name in ("JPEG", "APERIO_JP2000_RGB", "JPEG2000")]
_PSNR = 42
"""It gives about as many bytes as Aperio's quality 70."""
_TISSUE_PERIOD = 2048


@dataclass(frozen=True)
class Mosaic:
    path: Path
    size: int
    pattern: NDArray[np.uint8]
    """What repeats, as libjpeg-turbo or OpenJPEG decodes it."""

    def expected(self, rows: ArrayLike, columns: ArrayLike) -> NDArray[np.uint8]:
        return self.pattern.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap")

    def corner(self, size: int) -> "Mosaic":
        """The top left square of the same file."""
        return replace(self, size=min(size, self.size))

    def condensed(self, reach: int) -> tuple[NDArray[np.uint8], NDArray[Any], NDArray[Any]]:
        """A small image with the same edges, and how many rows and columns each of its stands for.

        That holds for any filter that looks no further than `reach`.
        """
        every, kept, counts = np.arange(self.size), [], []
        is_inner = (reach <= every) & (every < self.size - reach)
        for period in self.pattern.shape[:2]:
            kept.append(every[(every < period + 2 * reach) | (every >= self.size - 2 * reach)])
            twins = np.where(is_inner, reach + (every - reach) % period, every)
            counts.append(np.bincount(twins, minlength=self.size)[kept[-1]])
        return self.expected(*kept), *counts

    def counts(self) -> NDArray[np.float64]:
        """How often each channel has each value."""
        pixels, rows, columns = self.condensed(0)
        weights = np.outer(rows, columns).ravel()
        return np.array([np.bincount(pixels[..., c].ravel(), weights, 256) for c in range(3)])

    def total(self) -> int:
        rows, columns = (
            np.bincount(np.arange(self.size) % n, minlength=n) for n in self.pattern.shape[:2]
        )
        return int(rows @ self.pattern.sum(axis=2, dtype=np.int64) @ columns)


def add_arguments(
    parser: argparse.ArgumentParser, size: int, *, keep: bool = True, others: bool = False
) -> None:
    """Those that `source_of` and `from_arguments` need."""
    add = parser.add_argument
    add("source", nargs="?", type=Path, help="a small slide of JPEG tiles; by default, generated")
    add("--size", type=int, default=size, help="the slides' edge in pixels")
    if keep:
        add("--keep", type=Path, metavar="FOLDER", help="keep the slides there for later commands")
    if others:
        add("--tissue", type=Path, metavar="FILE", help="a small RGB picture that is all tissue")
        add("--jpeg2000", type=Path, metavar="FILE", help="a small slide, for one of half the edge")


def source_of(options: argparse.Namespace, scratch: Path) -> Path:
    if options.source:
        return options.source
    ga.write_sample(path := scratch / "sample.tif")
    return path


def from_arguments(
    options: argparse.Namespace, scratch: Path, wanted: Collection[str] = ()
) -> dict[str, Mosaic]:
    """The scanner slide, and the others that are wanted. Those that were kept are used again."""
    (folder := options.keep or scratch).mkdir(parents=True, exist_ok=True)
    source, size = source_of(options, scratch), options.size
    named = stem(source, size)
    mosaics = {"scanner": scanner(source, folder / f"scanner-{named}.svs", size, reuse=True)}
    if "ycbcr" in wanted:
        mosaics["ycbcr"] = ycbcr(source, folder / f"ycbcr-{named}.tif", size, reuse=True)
    if "tissue" in wanted:
        mosaics["tissue"] = tissue_from_arguments(options, scratch)
    for name, make in JPEG2000.items():
        if name in wanted:
            path = folder / f"{name}-{stem(options.jpeg2000, size // 2)}.svs"
            mosaics[name] = make(options.jpeg2000, path, size // 2, reuse=True)
    return mosaics


def tissue_from_arguments(options: argparse.Namespace, scratch: Path) -> Mosaic:
    (folder := options.keep or scratch).mkdir(parents=True, exist_ok=True)
    source = options.tissue or source_of(options, scratch)
    path = folder / f"tissue-{stem(source, options.size)}.tif"
    return _encoded(mirrored(source, _TISSUE_PERIOD), 90, path, options.size, reuse=True)


def mirrored(source: Path, period: int) -> NDArray[np.uint8]:
    """The top left of a picture and its mirror images, as a square that repeats without a seam."""
    corner = tifffile.imread(source)[: period // 2, : period // 2]
    missing = [(0, period - length) for length in corner.shape[:2]]
    return np.pad(corner, [*missing, (0, 0)], "symmetric")


def sizes(mosaics: dict[str, Mosaic]) -> Iterator[Figure]:
    for name, mosaic in mosaics.items():
        yield Figure("Slide", name, "Edge", "px", mosaic.size)
        yield Figure("Slide", name, "File", "MB", round(mosaic.path.stat().st_size / 1e6))


def scanner(source: Path, path: Path, size: int, *, reuse: bool = False) -> Mosaic:
    """The source's own JPEG or JPEG 2000 streams."""
    with tifffile.TiffFile(source) as tiff, source.open("rb") as file:
        page = tiff.pages.first
        if page.compression not in _COPIED or page.tile != (page.tilewidth,) * 2:
            raise SystemExit(f"{source} does not consist of square JPEG or JPEG 2000 tiles")
        edge = page.tilewidth
        pattern = _whole_tiles(page.asarray(), edge)

        def stream(row: int, column: int) -> bytes:
            number = row * page.chunked[1] + column
            file.seek(page.dataoffsets[number])
            return file.read(page.databytecounts[number])

        streams = {at: stream(*at) for at in _grid(pattern, edge)}
        tags: dict[str, Any] = {"photometric": page.photometric, "jpegtables": page.jpegtables}
        if page.compression != tifffile.COMPRESSION.JPEG:
            tags["compression"] = page.compression
        elif page.photometric == tifffile.PHOTOMETRIC.RGB:
            tags |= {"subsampling": (1, 1), "compressionargs": {"outcolorspace": "rgb"}}
        if page.is_svs:
            tags["description"] = f"Aperio Image Library\n{size}x{size}|AppMag = 20|MPP = 0.4990"
    return _write(Mosaic(path, size, pattern), streams, edge, tags, reuse)


def ycbcr(source: Path, path: Path, size: int, *, reuse: bool = False) -> Mosaic:
    """The source's pixels at quality 80."""
    return _encoded(tifffile.imread(source), 80, path, size, reuse)


def _encoded(pixels: NDArray[np.uint8], quality: int, path: Path, size: int, reuse: bool) -> Mosaic:
    """As 256 px JPEG tiles of 4:2:0, each with its own tables."""
    edge, encode = 256, partial(imagecodecs.jpeg8_encode, level=quality, subsampling="420")
    pattern = _whole_tiles(pixels, edge).copy()
    streams = {}
    for row, column in _grid(pattern, edge):
        tile = pattern[row * edge : (row + 1) * edge, column * edge : (column + 1) * edge]
        streams[row, column] = bytes(encode(tile.copy()))
        tile[:] = imagecodecs.jpeg8_decode(streams[row, column])
    tags = {"photometric": "ycbcr", "subsampling": (2, 2)}
    return _write(Mosaic(path, size, pattern), streams, edge, tags, reuse)


def distinct(source: Path, path: Path, size: int, *, reuse: bool = False) -> Mosaic:
    """The source's pixels as JPEG 2000 tiles that all differ within a quarter of the slide.

    Copies of a code-block keep the threads of a warp in step, which no real slide would.
    """
    edge, pixels = 256, tifffile.imread(source)
    rows, columns = (np.arange(-(-n // edge) * edge) for n in (size // 4, size))
    # With odd periods, no tile starts where another does.
    down, across = (length - 1 + length % 2 for length in pixels.shape[:2])
    pattern = pixels[rows % down].take(columns % across, axis=1)

    def encode(place: tuple[int, int]) -> bytes:
        tile = pattern[place[0] * edge :, place[1] * edge :][:edge, :edge]
        stream = imagecodecs.jpeg2k_encode(tile.copy(), _PSNR, codecformat="j2k", reversible=False)
        tile[:] = imagecodecs.jpeg2k_decode(stream)
        return bytes(stream)

    with ThreadPoolExecutor() as pool:
        places = _grid(pattern, edge)
        streams = dict(zip(places, pool.map(encode, places), strict=True))
    tags = {"compression": "jpeg2000", "photometric": "rgb"}
    return _write(Mosaic(path, size, pattern), streams, edge, tags, reuse)


JPEG2000 = {"jpeg2000": scanner, "jpeg2000-distinct": distinct}
"""The slides that are made from ``--jpeg2000``."""


def lossless(source: Path, path: Path, size: int, codec: str, predictor: bool = False) -> Mosaic:
    """The source's pixels as 256 px tiles, with the codec's defaults. A file is used again."""
    edge = 256
    pattern = _whole_tiles(tifffile.imread(source), edge)
    encode = getattr(imagecodecs, f"{codec.replace('deflate', 'zlib')}_encode")
    streams = {}
    for row, column in _grid(pattern, edge):
        tile = pattern[row * edge : (row + 1) * edge, column * edge : (column + 1) * edge]
        tile = np.diff(tile, axis=1, prepend=np.uint8(0)) if predictor else tile
        streams[row, column] = bytes(encode(tile.tobytes()))
    tags = {"compression": codec, "photometric": "rgb", "predictor": predictor}
    return _write(Mosaic(path, size, pattern), streams, edge, tags, reuse=True)


def ndpi(source: Path, path: Path, size: int) -> Mosaic:
    """The source's pixels at quality 80, in restart intervals of up to 2,048 x 8."""
    from tests.support import ndpis

    pixels, width = tifffile.imread(source), math.gcd(size, 2048)
    pixels = np.ascontiguousarray(pixels[: len(pixels) // 8 * 8, :2048])
    ndpis.write(path, [ndpis.repeated(pixels, (size, size), width // 8, quality=80)])
    return Mosaic(path, size, ndpis.scan(pixels, width // 8, quality=80).pixels)


def index_only(path: Path) -> Path:
    """200,000 x 100,000 pixels, of which only the tile index can be read."""
    tiles = (b"\xff\xd8\xff\xd9" for _ in range(417 * 834))
    shape = (100_000, 200_000, 3)
    tifffile.imwrite(path, tiles, shape=shape, dtype="u1", tile=(240, 240), compression="jpeg")
    return path


def stem(source: Path, size: int) -> str:
    return f"{size}-{zlib.crc32(source.read_bytes()):08x}"


def _whole_tiles(pixels: NDArray[np.uint8], edge: int) -> NDArray[np.uint8]:
    return pixels[: len(pixels) // edge * edge, : pixels.shape[1] // edge * edge]


def _grid(pattern: NDArray[np.uint8], edge: int) -> list[tuple[int, int]]:
    return list(np.ndindex(len(pattern) // edge, pattern.shape[1] // edge))


def _write(
    mosaic: Mosaic,
    streams: dict[tuple[int, int], bytes],
    edge: int,
    tags: dict[str, Any],
    reuse: bool = False,
) -> Mosaic:
    if reuse and mosaic.path.exists():
        return mosaic
    unfinished = mosaic.path.with_name(f"partial-{mosaic.path.name}")
    down, across = (length // edge for length in mosaic.pattern.shape[:2])
    places = itertools.product(range(math.ceil(mosaic.size / edge)), repeat=2)
    with tifffile.TiffWriter(unfinished, bigtiff=True) as tiff:
        tiles = (streams[row % down, column % across] for row, column in places)
        shape = (mosaic.size, mosaic.size, 3)
        tiff.write(
            tiles,
            shape=shape,
            dtype="u1",
            tile=(edge, edge),
            metadata=None,
            **{"compression": "jpeg"} | tags,
        )
    with unfinished.open("rb") as file:
        os.fdatasync(file)  # Or the kernel would write it out while something is timed.
    unfinished.replace(mosaic.path)
    return mosaic
