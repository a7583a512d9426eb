"""Strips that are too large to decode for every block, read as bands of rows."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PREDICTOR, TIFF, TiffPage

from gpuarrays.errors import CorruptTileError
from gpuarrays.formats import limits
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.streams import Stream
from gpuarrays.formats.tiff.encoding import CODECS
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.whole_strip import WholeStrip
from gpuarrays.model import (
    DelegatedLevel,
    FileKey,
    Jpeg,
    Raw,
    Region,
    TiledLevel,
    TileTable,
)

_HUGE_STREAM, _HUGE_PICTURE = 16 << 20, 64 << 20
"""Decoded, in bytes."""
_BAND_BYTES = 1 << 20
_STEP_BYTES = 8 << 20
_KEPT_BYTES, _KEPT_STRIPS = 8 << 30, 8
"""A level keeps the larger of these decoded, so that a long stack does not fill the disk."""

_Rows: TypeAlias = Callable[[int, int], NDArray[Any]]
"""From a strip's first wanted row and a count, to (rows, columns, samples)."""


def in_bands(level: TiledLevel, page: TiffPage, *, uniform: bool) -> DelegatedLevel | None:
    """None unless the level has huge strips. `uniform` pages are all encoded as `page` is."""
    streamed = uniform and _is_streamed(page)
    huge = level.tile_bytes > (_HUGE_STREAM if streamed else _HUGE_PICTURE)
    if page.is_tiled or isinstance(level.encoding, Raw) or not huge:
        return None
    assert isinstance(level.index, TileTable)
    strips = _Strips(level, level.index, cast(Tiff, page.parent).files, _Samples.of(page), streamed)
    if level.tile_bytes > limits.LARGEST_TILE and not strips.can_be_so_large:
        return None  # The limit on tiles refuses it.

    rows, pixel_bytes = level.tile_shape[0], level.samples * level.dtype.itemsize
    band = min(rows, max(1, _BAND_BYTES // (level.width * pixel_bytes)))
    if rows < level.height:  # A damaged strip must not take its neighbour's rows with it.
        band = next(n for n in range(band, 0, -1) if rows % n == 0)
    plane = level.height, level.width
    limits.check_tiles(level.name, plane, (band, level.width), pixel_bytes, level.grid[0])
    return DelegatedLevel(
        name=level.name,
        axes=level.axes,
        shape=level.shape,
        dtype=level.dtype,
        background=level.background,
        chunk_shape=(*level.grain[: level.y_axis], band, *level.grain[level.x_axis :]),
        encoding=level.codec,
        reader="the decoder of huge strips",
        read=strips.read,
        files=level.index.files,
    )


def _is_streamed(page: TiffPage) -> bool:
    """Whether the strips are bytes that can be cut at any row."""
    assert page.dtype is not None
    whole_bytes = page.bitspersample == 8 * page.dtype.itemsize and page.sampleformat != 5
    packed = isinstance(page.bitspersample, int) and page.dtype.kind in "bu"
    return (
        (page.compression == COMPRESSION.NONE or page.compression in CODECS)
        and (whole_bytes or packed)
        and page.fillorder == 1
        and page.predictor in TIFF.UNPREDICTORS
    )


@dataclass(frozen=True)
class _Samples:
    """How the bytes of a row become pixels."""

    dtype: np.dtype[Any]
    """In the file's byte order."""
    bits: int
    row: tuple[int, int]
    """Its columns, and the samples of each."""
    predictor: int
    compression: int

    @classmethod
    def of(cls, page: TiffPage) -> "_Samples":
        assert page.dtype is not None
        # The predictors for floats put the bytes in an order of their own.
        ordered = page.predictor not in (PREDICTOR.FLOATINGPOINT, 34894, 34895)
        dtype = page.dtype.newbyteorder(page.parent.byteorder if ordered else "=")
        return cls(dtype, page.bitspersample, page.shaped[-2:], page.predictor, page.compression)

    @property
    def row_bytes(self) -> int:
        return -(-self.row[0] * self.row[1] * self.bits // 8)

    def rows(self, read: Callable[[int, int], NDArray[np.uint8]], first: int, count: int) -> Any:
        data = read(first * self.row_bytes, count * self.row_bytes)
        try:
            if self.bits == 8 * self.dtype.itemsize:
                values = data.view(self.dtype)
            else:
                packed, run = data.tobytes(), self.row[0] * self.row[1]
                values = imagecodecs.packints_decode(packed, self.dtype, self.bits, runlen=run)
            pixels = values.astype(self.dtype.newbyteorder("="), copy=False).reshape(-1, *self.row)
            return TIFF.UNPREDICTORS[self.predictor](pixels, axis=-2, out=pixels)
        except (RuntimeError, ValueError) as error:
            raise CorruptTileError(f"its samples cannot be unpacked: {error}") from None


class _Strips:
    def __init__(
        self, level: TiledLevel, table: TileTable, files: Files, samples: _Samples, streamed: bool
    ) -> None:
        self._level, self._table, self._files = level, table, files
        self._samples, self._streamed = samples, streamed
        kept = max(_KEPT_STRIPS, _KEPT_BYTES // level.tile_bytes)
        self._strip = functools.lru_cache(kept)(self._open)

    @property
    def can_be_so_large(self) -> bool:
        """Whether the longest strip can hold what it claims, and be decoded in little memory."""
        if not (self._streamed or isinstance(self._level.encoding, Jpeg)):
            return False
        try:
            return self._open(int(self._table.lengths.argmax())) is not None
        except CorruptTileError:
            return False

    def read(self, region: Region) -> NDArray[Any]:
        level, rows = self._level, self._level.tile_shape[0]
        leading, (down, _) = region.spans[: level.y_axis], region.spans[level.y_axis :][:2]
        columns = region.key[level.x_axis :]
        step = max(1, _STEP_BYTES * rows // level.tile_bytes)
        out = np.empty(region.shape, level.dtype)
        planes = out.reshape(-1, *region.shape[level.y_axis :])
        for plane, place in zip(planes, itertools.product(*leading), strict=True):
            top = down.start
            while top < down.stop:
                index, first = divmod(top, rows)
                count = min(step, rows - first, down.stop - top)
                grid = (*level.shape[: level.y_axis], level.grid[1])
                strip = self._strip(int(np.ravel_multi_index((*place, index), grid)))
                target = plane[top - down.start :][:count]
                if strip is None:
                    target[...] = level.background
                else:
                    pixels = strip(first, count).reshape(count, *level.shape[level.x_axis :])
                    target[...] = pixels[:, *columns]
                top += count
        return out

    def _open(self, number: int) -> _Rows | None:
        """None for a strip that was never written."""
        level, table, samples = self._level, self._table, self._samples
        offset, length = int(table.offsets.flat[number]), int(table.lengths.flat[number])
        file = table.files[np.broadcast_to(table.file, table.offsets.shape).flat[number]]
        if not length:
            return None
        if min(offset, length) < 0 or offset + length > file.size:
            raise CorruptTileError(
                f"its strip of {length} bytes at {offset} lies outside {file.path}, "
                f"which has {file.size} bytes"
            )
        stored = functools.partial(_read, self._files, file, offset)
        if not self._streamed:
            return WholeStrip(level, number, length, stored).rows
        size = level.extent(number)[0] * samples.row_bytes
        if samples.compression == COMPRESSION.NONE:
            if length < size:
                raise CorruptTileError(f"its strip holds {length} of {size} bytes")
            return functools.partial(samples.rows, stored)
        # Some writers pad the last strip to the height of the others.
        padding = level.tile_shape[0] * samples.row_bytes - size
        codec = CODECS[samples.compression]
        try:
            stream = Stream(self._files, file, offset, length, codec, size, padding=padding)
        except UnreadableError as error:
            raise CorruptTileError(str(error)) from None
        return functools.partial(samples.rows, stream.read)


def _read(files: Files, file: FileKey, offset: int, start: int, count: int) -> NDArray[np.uint8]:
    with files.open(file) as source:
        source.seek(offset + start)
        return np.frombuffer(bytearray(source.read(count)), np.uint8)
