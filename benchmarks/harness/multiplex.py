"""Multiplex fluorescence images with known pixels, simulated from a small picture of tissue."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numcodecs
import numpy as np
import tifffile
from numpy.typing import NDArray

from benchmarks.harness.slides import mirrored

CHANNELS, PERIOD = 8, 2048
TILE, CHUNK = 512, 1024
_MPP = 0.25
_BLOSC = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}


@dataclass(frozen=True)
class Multiplex:
    path: Path
    size: int
    pattern_file: Path

    @property
    def pattern(self) -> NDArray[np.uint16]:
        """What repeats, as (c, y, x)."""
        return np.load(self.pattern_file, mmap_mode="r").view(np.ndarray)

    @property
    def nbytes(self) -> int:
        return 2 * CHANNELS * self.size**2

    def total(self) -> int:
        uses = np.bincount(np.arange(self.size) % PERIOD, minlength=PERIOD)
        return int(uses @ self.pattern.sum(axis=0, dtype=np.int64) @ uses)

    def chunk(self, channel: int, row: int, column: int) -> Path:
        """Of a Zarr."""
        return self.path / f"0/0/{channel}/0/{row}/{column}"


def simulate(source: Path, path: Path) -> Path:
    """Saves a pattern, unless it is there. Each channel is a mix of the stains, with shot noise."""
    if path.exists():
        return path
    absorbed = -np.log((mirrored(source, PERIOD) + 1.0) / 256)
    rng = np.random.default_rng(0)
    weights = [np.eye(3)[0], *rng.dirichlet(np.ones(3), CHANNELS - 1)]
    gains = rng.uniform(100, 1500, CHANNELS)
    dark_count, offset = 10, 100
    pattern = np.empty((CHANNELS, PERIOD, PERIOD), np.uint16)
    for plane, weight, gain in zip(pattern, weights, gains, strict=True):
        counted = rng.poisson(gain * (absorbed @ weight) ** 3 + dark_count)
        plane[:] = np.minimum(counted + offset, 65_535)
    np.save(unfinished := path.with_name(f"partial-{path.name}"), pattern)
    return unfinished.replace(path)


def write(pattern_file: Path, path: Path, size: int, codec: str) -> Multiplex:
    """An OME-Zarr for "blosc", and otherwise an OME-TIFF. One that is there is used again."""
    image = Multiplex(path, size, pattern_file)
    if not path.exists():
        unfinished = Multiplex(path.with_name(f"partial-{path.name}"), size, pattern_file)
        _zarr(unfinished) if codec == "blosc" else _tiff(unfinished, codec)
        os.sync()  # Or the kernel would write it out while something is timed.
        unfinished.path.replace(path)
    return image


def _streams(
    image: Multiplex, edge: int, encode: Callable[[Any], Any]
) -> Iterator[tuple[tuple[int, ...], bytes]]:
    """Each tile's channel, row and column, and its bytes."""
    count, period = -(-image.size // edge), PERIOD // edge
    tiles = image.pattern.reshape(CHANNELS, period, edge, period, edge).swapaxes(2, 3)
    places = [*np.ndindex(CHANNELS, *[min(count, period)] * 2)]
    with ThreadPoolExecutor() as pool:
        encoded = pool.map(lambda place: bytes(encode(tiles[place].copy())), places)
        distinct = dict(zip(places, encoded, strict=True))
    for channel, row, column in np.ndindex(CHANNELS, count, count):
        yield (channel, row, column), distinct[channel, row % period, column % period]


def _tiff(image: Multiplex, codec: str) -> None:
    streams = _streams(image, TILE, getattr(imagecodecs, f"{codec}_encode"))
    with tifffile.TiffWriter(image.path, bigtiff=True, ome=True) as tiff:
        tiff.write(
            (stream for _, stream in streams),
            shape=(CHANNELS, image.size, image.size),
            dtype=np.uint16,
            photometric="minisblack",
            tile=(TILE, TILE),
            compression=codec,
            metadata={"axes": "CYX"} | {f"PhysicalSize{axis}": _MPP for axis in "XY"},
        )


def _zarr(image: Multiplex) -> None:
    """Version 0.4 with a file for each chunk, as bioformats2raw writes it."""
    shutil.rmtree(image.path, ignore_errors=True)
    for place, stream in _streams(image, CHUNK, numcodecs.get_codec(_BLOSC).encode):
        image.chunk(*place).parent.mkdir(parents=True, exist_ok=True)
        image.chunk(*place).write_bytes(stream)
    array = {
        "zarr_format": 2,
        "shape": [1, CHANNELS, 1, image.size, image.size],
        "chunks": [1, 1, 1, CHUNK, CHUNK],
        "dtype": "<u2",
        "compressor": _BLOSC,
        "fill_value": 0,
        "filters": None,
        "order": "C",
        "dimension_separator": "/",
    }
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": "z", "type": "space"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    scale = {"type": "scale", "scale": [1, 1, 1, _MPP, _MPP]}
    datasets = [{"path": "0", "coordinateTransformations": [scale]}]
    attributes = {"multiscales": [{"version": "0.4", "axes": axes, "datasets": datasets}]}
    (image.path / "0/.zarray").write_text(json.dumps(array))
    (image.path / ".zattrs").write_text(json.dumps(attributes))
    (image.path / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
