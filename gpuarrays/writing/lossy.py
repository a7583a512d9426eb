"""Codecs that encode pixels anew, and the one that keeps levels small beside a copied level 0."""

import bisect
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from gpuarrays import reader
from gpuarrays._util.process import map_on_all_cores
from gpuarrays.codecs.encode import Packed
from gpuarrays.codecs.jpeg import encode as jpeg
from gpuarrays.model import Block, Region, grid_shape
from gpuarrays.runtime import pinned
from gpuarrays.writing.copied import Copied
from gpuarrays.writing.halve import halve
from gpuarrays.writing.options import QUALITY
from gpuarrays.writing.pyramid import Resolution

_QUALITIES = (95, 90, 85, 80, 75, 70, 60, 50, 40, 30, 20, 10)
_LOSSLESS = 0
_DECIBELS = (_LOSSLESS, *range(102, 11, -3))
"""Of the type's whole range over the error."""
_LEVEL_1_SHARE = 0.28
"""Of level 0's bytes. All the coarser levels together then add about 0.4."""
_SLACK = 0.03
"""Over the share at the lowest quality. Flat glass costs the same at any, and may take it all."""
_PROBES = 16


@dataclass(frozen=True)
class NewJpeg:
    quality: int
    checksum: bool = False
    sparse: bool = False
    """Whether a tile of background is left out."""

    def working_bytes(self, level: Resolution, size: int) -> int:
        *leading, height, width = level.chunk
        return size + jpeg.working_bytes(size, (height, width), math.prod(leading))

    def encode(self, level: Resolution, region: Region, block: Block) -> Packed:
        planes, (height, width) = _as_planes(level, block), level.chunk[-2:]
        blank = int(level.fill) if self.sparse else None
        return jpeg.encode(
            planes, (height, width), self.quality, checksum=self.checksum, blank=blank
        )

    def compress(self, tile: NDArray[Any]) -> bytes:
        return bytes(jpeg.encode(tile[None], tile.shape[:2], self.quality).data)


@dataclass(frozen=True)
class NewJpeg2000:
    """For the types that JPEG does not hold. It runs on the CPU."""

    decibels: int

    def working_bytes(self, level: Resolution, size: int) -> int:
        return size

    def encode(self, level: Resolution, region: Region, block: Block) -> Packed:
        planes, (height, width) = pinned.download(_as_planes(level, block)), level.chunk[-2:]

        def tile(at: tuple[int, ...]) -> bytes:
            part = planes[at[0], at[1] * height :, at[2] * width :][:height, :width]
            return self.compress(_padded(part, (height, width)))

        places = np.ndindex(grid_shape(planes.shape[:3], (1, height, width)))
        return Packed.of(map_on_all_cores(tile, places), checksum=False)

    def compress(self, tile: NDArray[Any]) -> bytes:
        options: Any = {"codecformat": "j2k", "reversible": self.decibels == _LOSSLESS}
        return bytes(
            imagecodecs.jpeg2k_encode(np.ascontiguousarray(tile), self.decibels, **options)
        )


def _as_planes(level: Resolution, block: Block) -> Block:
    """(planes, height, width, samples)"""
    pixels = level.as_pixels(block)
    return pixels.reshape(-1, *pixels.shape[-3:])


def _padded(part: NDArray[Any], tile: Sequence[int]) -> NDArray[Any]:
    """The image's edge is repeated, since a step there would ring into it."""
    lacking = np.subtract(tile, part.shape[:2]).clip(0)
    return np.pad(part, ((0, lacking[0]), (0, lacking[1]), (0, 0)), mode="edge")


def above(copied: Copied, quality: int = QUALITY) -> NewJpeg | NewJpeg2000:
    """The best codec for the coarser levels that keeps them small, as judged from a few tiles."""
    qualities = [quality, *(lower for lower in _QUALITIES if lower < quality)]
    codecs: list[Any] = [NewJpeg(each, copied.checksum, sparse=True) for each in qualities]
    if copied.tiled.dtype != np.uint8:
        codecs = [*map(NewJpeg2000, _DECIBELS)]
    numbers, counts = np.unique(typical_tiles(copied), return_counts=True)
    # Not the shared threads, for which halving and encoding wait.
    with ThreadPoolExecutor(min(_PROBES, CPU_COUNT)) as pool:
        probes = list(pool.map(partial(_probe, copied), numbers))

        def share(codec: Any) -> float:
            shares = pool.map(lambda probe: len(codec.compress(probe[0])) / probe[1], probes)
            return float(np.dot([*shares], counts)) / _PROBES

        most = max(_LEVEL_1_SHARE, share(codecs[-1]) + _SLACK)
        first = bisect.bisect_left(codecs[:-1], True, key=lambda codec: share(codec) <= most)
    best: NewJpeg | NewJpeg2000 = codecs[first]
    return best


def typical_tiles(copied: Copied) -> list[int]:
    """A tile is picked as often as it is large, so that a mean over them is that of the whole."""
    numbers, lengths = reader.tile_lengths(copied.source.file, copied.tiled)
    marks = (np.arange(_PROBES * bool(len(numbers))) + 0.5) * lengths.sum() / _PROBES
    return [*map(int, numbers[np.searchsorted(np.cumsum(lengths), marks)])]


def _probe(copied: Copied, number: Any) -> tuple[NDArray[Any], float]:
    """The tile of level 1 over this one, and the stored size of the 2 x 2 that it is made from.

    That is infinite for background, whose JPEG is left out and so takes no share.
    """
    level, file = copied.tiled, copied.source.file
    *leading, row, column = map(int, level.places(number))
    corner = np.multiply((row, column), level.tile_shape).tolist()
    edges = [2 * edge for edge in copied.tile_shape]
    spans = [range(at, at + 1) for at in leading]
    spans += [range(at - at % n, at - at % n + n) for at, n in zip(corner, edges, strict=True)]
    region = Region((*spans, *map(range, level.shape[len(spans) :]))).clip(level.shape)
    pixels = reader.read(file, level, region, "cpu", copied.source.options)
    planes = pixels.reshape(*region.shape[level.y_axis :][:2], -1).transpose(2, 0, 1)
    tile = np.minimum(copied.tile_shape, grid_shape((level.height, level.width), (2, 2))).tolist()
    size = max(1, int(reader.stored_tiles(file, level, region)[1][..., 1].sum()))
    is_left_out = level.dtype == np.uint8 and (pixels == level.background).all()
    halved = _padded(np.moveaxis(halve(planes, "mean"), 0, -1), tile)
    return halved, math.inf if is_left_out else size
