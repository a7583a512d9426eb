"""``codec="copy"``: level 0 keeps the source's JPEG tiles, and coarser levels get new ones."""

import base64
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays import reader
from gpuarrays._util.process import map_on_all_cores
from gpuarrays.bitstreams.jpeg import END_OF_IMAGE, START_OF_IMAGE, table_segments
from gpuarrays.codecs.encode import Packed
from gpuarrays.errors import ArgumentError, FileChangedError
from gpuarrays.graph import LevelSource
from gpuarrays.model import Block, Jpeg, Region, TiledLevel, TransposedLevel, Wrapped, grid_shape
from gpuarrays.model.zarr import CHECKSUM_BYTES, JPEG_CODEC
from gpuarrays.runtime import pinned
from gpuarrays.runtime.arrays import module_of
from gpuarrays.writing.halve import halve
from gpuarrays.writing.pyramid import Resolution, Tiling
from gpuarrays.writing.zarr.arrays import CHECKSUM

_QUALITIES = (90, 85, 80, 75, 70, 60, 50, 40, 30, 20, 10)
_LEVEL_1_SHARE = 0.28
"""Of level 0's bytes. All the coarser levels together then add about 0.4."""
_PROBES = 16


@dataclass(frozen=True)
class CopiedJpeg:
    source: LevelSource
    order: tuple[int, ...]
    """For each axis of the output, which of the tiled level's it is."""

    @classmethod
    def of(cls, source: LevelSource | None, order: tuple[int, ...], axes: str) -> Self:
        """`order` gives the source's axes as they are written, and `axes` their letters."""
        if source is None:
            raise ArgumentError(
                "codec='copy' keeps a slide's own tiles, so it takes no array or derived slide"
            )
        level, tiled = source.level, _tiled(source)
        if isinstance(level, TransposedLevel):
            if {*level.order} != {*range(len(level.shape))}:
                raise ArgumentError(f"codec='copy' keeps the axes {tiled.axes!r}: add or drop none")
            order = tuple(level.order.index(axis) for axis in order)
        y = tiled.y_axis
        if order[-2:] != (y, y + 1) or (y + 2 in order and axes[order.index(y + 2)] != "c"):
            raise ArgumentError(f"codec='copy' cannot store tiles of {tiled.axes!r} as {axes!r}")
        return cls(source, order)

    @property
    def tiling(self) -> Tiling:
        level = _tiled(self.source)
        return Tiling(samples=level.samples > 1, copied=level.tile_shape)

    def working_bytes(self, size: int) -> int:
        return 2 * size

    def metadata(self, zarr_format: int) -> Any:
        jpeg = _jpeg(_tiled(self.source))
        return _metadata(_shared_tables(jpeg) or b"", jpeg.ycbcr)

    def encode(self, array: Resolution, region: Region, block: Block) -> Packed:
        """The tiles have been decoded into `block`, so each is sound or has been filled."""
        level = _tiled(self.source)
        region = Region(tuple(region.spans[axis] for axis in np.argsort(self.order)))
        stored, jpeg = reader.stored_tiles(self.source.file, level, region), _jpeg(level)
        shared = _shared_tables(jpeg) is not None
        suffix = CHECKSUM_BYTES * (isinstance(level.encoding, Wrapped) and level.encoding.checksum)

        def stream(number: int) -> bytes:
            data = bytes(stored.get(number, b""))[: -suffix or None]
            if shared or not data:
                return data
            return data[:2] + table_segments(jpeg.tables[level.locate(number)[0]]) + data[2:]

        numbers = _numbers(level, region).transpose(self.order).ravel().tolist()
        fill = self.source.options.on_error == "fill"
        # A store's shard can go missing between the read of its pixels and that of its bytes.
        if fill or (isinstance(level.encoding, Wrapped) and len(stored) < len(numbers)):
            tiles = (tile for band in _bands(array, block) for tile in _tiles(array, band))
            blank = {n for n, tile in zip(numbers, tiles, strict=True) if _is_blank(array, tile)}
            if {*numbers} - blank - stored.keys():
                raise FileChangedError(self.source.file.changed)
            stored = {n: data for n, data in stored.items() if not (fill and n in blank)}
        return Packed.of(map(stream, numbers), checksum=True)

    def for_coarser_levels(self) -> "NewJpeg":
        """At the best quality that keeps them small beside level 0, as judged from a few tiles."""
        level, file = _tiled(self.source), self.source.file
        numbers, lengths = reader.tile_lengths(file, level)
        if not len(numbers):
            return NewJpeg(_QUALITIES[0])
        # A tile is picked as often as it is large, so the mean of the shares is that of the whole.
        marks = (np.arange(_PROBES) + 0.5) * lengths.sum() / _PROBES
        probes = []
        for number in numbers[np.searchsorted(np.cumsum(lengths), marks)]:
            region = _around(level, number)
            pixels = reader.read(file, level, region, "cpu", self.source.options)
            size = sum(map(len, reader.stored_tiles(file, level, region).values()))
            planes = pixels.reshape(*region.shape[level.y_axis :][:2], -1).transpose(2, 0, 1)
            probes.append((halve(planes, "mean").transpose(1, 2, 0), size))
        for quality in _QUALITIES:
            shares = [len(_encode(quality, half)) / size for half, size in probes]
            if np.mean(shares) <= _LEVEL_1_SHARE:
                break
        return NewJpeg(quality)


@dataclass(frozen=True)
class NewJpeg:
    quality: int

    def working_bytes(self, size: int) -> int:
        return 2 * size

    def metadata(self, zarr_format: int) -> Any:
        return _metadata(b"", ycbcr=True)

    def encode(self, array: Resolution, region: Region, block: Block) -> Packed:
        encoded = map_on_all_cores(partial(self._band, array), _bands(array, block))
        return Packed.of((stream for band in encoded for stream in band), checksum=True)

    def _band(self, array: Resolution, band: NDArray[Any]) -> list[bytes]:
        tiles = np.ascontiguousarray(_tiles(array, band))
        return [b"" if _is_blank(array, tile) else _encode(self.quality, tile) for tile in tiles]


def _bands(array: Resolution, block: Block) -> list[NDArray[Any]]:
    """On the host, each row of a shard's chunks as (y, x, samples)."""
    *leading, height, _ = array.chunk
    samples = math.prod(leading)
    channels = block[None] if samples == 1 else np.moveaxis(block, leading.index(samples), 0)
    planes = channels.reshape(samples, -1, *block.shape[-2:]).transpose(1, 2, 3, 0)
    starts = range(0, block.shape[-2], height)
    on_host = pinned.download(module_of(planes).ascontiguousarray(planes))
    return [plane[y : y + height] for plane in on_host for y in starts]


def _tiles(array: Resolution, band: NDArray[Any]) -> NDArray[Any]:
    """The image's edge is repeated, since a step there would ring into it."""
    height, width = array.chunk[-2:]
    padding = (0, height - len(band)), (0, -band.shape[1] % width), (0, 0)
    band = np.pad(band, padding, mode="edge") if any(map(any, padding)) else band
    return band.reshape(height, -1, width, band.shape[2]).swapaxes(0, 1)


def _is_blank(array: Resolution, tile: NDArray[Any]) -> bool:
    """Such a chunk is left out."""
    return bool(tile[0, 0, 0] == array.fill and (tile == array.fill).all())


def _encode(quality: int, pixels: NDArray[Any]) -> bytes:
    tile = pixels.ravel().reshape(pixels.shape)  # imagecodecs checks even an axis of length 1.
    return bytes(imagecodecs.jpeg8_encode(tile, quality, optimize=True))


def _metadata(tables: bytes, ycbcr: bool) -> Any:
    stream = START_OF_IMAGE + tables + END_OF_IMAGE if tables else b""
    settings = {
        "tables": base64.b64encode(stream).decode(),
        "components": "ycbcr" if ycbcr else "rgb",
    }
    return [{"name": JPEG_CODEC, "configuration": settings}, CHECKSUM]


def _tiled(source: LevelSource) -> TiledLevel:
    level = source.level.as_stored
    if not (isinstance(level, TiledLevel) and isinstance(_jpeg(level), Jpeg)) or _jpeg(level).bare:
        found = f"{level.codec} of {level.dtype}"
        if "jpeg" in level.codec.split(".") and level.dtype == np.uint8:
            found = "JPEG with over three components, or in restart intervals as NDPI has"
        raise ArgumentError(
            f"codec='copy' needs tiles that are each an 8-bit JPEG, and {source.file.path} has "
            f"{found}; use another codec"
        )
    return level


def _jpeg(level: TiledLevel) -> Any:
    return level.encoding.inner if isinstance(level.encoding, Wrapped) else level.encoding


def _shared_tables(jpeg: Jpeg) -> bytes | None:
    """None if the planes' tables differ. Each chunk then gets its own."""
    return table_segments(jpeg.tables[0]) if len({*jpeg.tables}) == 1 else None


def _numbers(level: TiledLevel, region: Region) -> NDArray[np.intp]:
    """Of the tiles under a region, with an axis for each of the level's."""
    spans = zip(region, level.native_chunks, strict=True)
    places = np.ix_(*(range(s.start // edge, math.ceil(s.stop / edge)) for s, edge in spans))
    return np.ravel_multi_index(places, grid_shape(level.shape, level.native_chunks))


def _around(level: TiledLevel, number: Any) -> Region:
    """The 2 x 2 tiles that include this one and halve into one."""
    *leading, row, column = map(int, level.places(number))
    start = (*leading, row // 2 * 2, column // 2 * 2, 0)[: len(level.shape)]
    shape = (*(1,) * len(leading), *np.multiply(2, level.tile_shape), level.samples)[: len(start)]
    return (
        Region.whole(shape)
        .shift(np.multiply(start, level.native_chunks).tolist())
        .clip(level.shape)
    )
