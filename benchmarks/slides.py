"""Benchmark slides: mosaics of a small slide's tiles, each stored anew, with known pixels."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray


@dataclass(frozen=True)
class Mosaic:
    path: Path
    size: int
    pattern: NDArray[np.uint8]
    """What repeats, as libjpeg-turbo decodes it."""

    def expected(self, rows: range, columns: range) -> NDArray[np.uint8]:
        return self.pattern.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap")

    def condensed(self, reach: int) -> tuple[NDArray[np.uint8], NDArray[Any], NDArray[Any]]:
        """A small image with the same edges, and how many rows and columns each of its stands for.

        That holds for any filter that looks no further than `reach`.
        """
        counts = []
        for period in self.pattern.shape[:2]:
            dropped = max(0, (self.size - 2 * reach) // period - 1)
            counts.append(np.ones(self.size - dropped * period, np.int64))
            counts[-1][reach : reach + period] += dropped
        return self.expected(*(range(len(along)) for along in counts)), *counts

    def total(self) -> int:
        rows, columns = (
            np.bincount(np.arange(self.size) % n, minlength=n) for n in self.pattern.shape[:2]
        )
        return int(rows @ self.pattern.sum(axis=2, dtype=np.int64) @ columns)


def scanner(source: Path, path: Path, size: int) -> Mosaic:
    """The source's own JPEG streams."""
    with tifffile.TiffFile(source) as tiff, source.open("rb") as file:
        page = tiff.pages.first
        if page.compression != tifffile.COMPRESSION.JPEG or page.tile != (page.tilewidth,) * 2:
            raise SystemExit(f"{source} does not consist of square JPEG tiles")
        edge = page.tilewidth
        pattern = _whole_tiles(page.asarray(), edge)

        def stream(row: int, column: int) -> bytes:
            number = row * page.chunked[1] + column
            file.seek(page.dataoffsets[number])
            return file.read(page.databytecounts[number])

        streams = {at: stream(*at) for at in _grid(pattern, edge)}
        tags: dict[str, Any] = {"photometric": page.photometric, "jpegtables": page.jpegtables}
        if page.photometric == tifffile.PHOTOMETRIC.RGB:
            tags |= {"subsampling": (1, 1), "compressionargs": {"outcolorspace": "rgb"}}
        if page.is_svs:
            tags["description"] = f"Aperio Image Library\n{size}x{size}|AppMag = 20|MPP = 0.4990"
    return _write(Mosaic(path, size, pattern), streams, edge, tags)


def ycbcr(source: Path, path: Path, size: int) -> Mosaic:
    """The source's pixels as 256 px tiles of 4:2:0 at quality 80, each with its own tables."""
    edge = 256
    pattern = _whole_tiles(tifffile.imread(source), edge).copy()
    streams = {}
    for row, column in _grid(pattern, edge):
        tile = pattern[row * edge : (row + 1) * edge, column * edge : (column + 1) * edge]
        streams[row, column] = bytes(imagecodecs.jpeg8_encode(tile.copy(), 80, subsampling="420"))
        tile[:] = imagecodecs.jpeg8_decode(streams[row, column])
    tags = {"photometric": "ycbcr", "subsampling": (2, 2)}
    return _write(Mosaic(path, size, pattern), streams, edge, tags)


def lossless(source: Path, path: Path, size: int, codec: str, predictor: bool = False) -> Mosaic:
    """The source's pixels as 256 px tiles, compressed with the codec's defaults."""
    edge = 256
    pattern = _whole_tiles(tifffile.imread(source), edge)
    encode = getattr(imagecodecs, f"{codec.replace('deflate', 'zlib')}_encode")
    streams = {}
    for row, column in _grid(pattern, edge):
        tile = pattern[row * edge : (row + 1) * edge, column * edge : (column + 1) * edge]
        tile = np.diff(tile, axis=1, prepend=np.uint8(0)) if predictor else tile
        streams[row, column] = bytes(encode(tile.tobytes()))
    tags = {"compression": codec, "photometric": "rgb", "predictor": predictor}
    return _write(Mosaic(path, size, pattern), streams, edge, tags)


def ndpi(source: Path, path: Path, size: int) -> Mosaic:
    """The source's pixels at quality 80, in restart intervals of up to 2,048 x 8."""
    from tests import ndpis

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


def _whole_tiles(pixels: NDArray[np.uint8], edge: int) -> NDArray[np.uint8]:
    return pixels[: len(pixels) // edge * edge, : pixels.shape[1] // edge * edge]


def _grid(pattern: NDArray[np.uint8], edge: int) -> list[tuple[int, int]]:
    return list(np.ndindex(len(pattern) // edge, pattern.shape[1] // edge))


def _write(
    mosaic: Mosaic, streams: dict[tuple[int, int], bytes], edge: int, tags: dict[str, Any]
) -> Mosaic:
    down, across = (length // edge for length in mosaic.pattern.shape[:2])
    places = itertools.product(range(math.ceil(mosaic.size / edge)), repeat=2)
    with tifffile.TiffWriter(mosaic.path, bigtiff=True) as tiff:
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
    return mosaic
