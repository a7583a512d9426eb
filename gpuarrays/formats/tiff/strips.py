"""Strips that are too large to decode for every block, read as bands of rows."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PREDICTOR, TiffPage

from gpuarrays.bitstreams import jpeg, jpeg2000
from gpuarrays.bitstreams.predictor import samples_of
from gpuarrays.errors import CorruptTileError, GPUArraysError
from gpuarrays.formats import limits
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.spool import Extent, Once
from gpuarrays.formats.streams import Stream
from gpuarrays.formats.tiff.encoding import CODECS
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.model import (
    Compressed,
    Delegated,
    DelegatedLevel,
    FileKey,
    Jpeg,
    Jpeg2000,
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
_BEST_JPEG_RATIO = 1 << 12


def in_bands(level: TiledLevel, page: TiffPage, *, uniform: bool) -> DelegatedLevel | None:
    """None unless the level has huge strips. `uniform` pages are all encoded as `page` is."""
    streamed = isinstance(level.encoding, Compressed) or (uniform and _is_packed(page))
    huge = level.tile_bytes > (_HUGE_STREAM if streamed else _HUGE_PICTURE)
    if page.is_tiled or isinstance(level.encoding, Raw) or not huge:
        return None
    assert isinstance(level.index, TileTable)
    strips = _Strips(level, level.index, page, streamed)
    if level.tile_bytes > limits.LARGEST_TILE and not strips.can_be_so_large:
        return None  # The limit on tiles refuses it.

    band, pixel_bytes = band_rows(level), level.samples * level.dtype.itemsize
    plane = level.height, level.width
    limits.check_tiles(level.name, plane, (band, level.width), pixel_bytes, level.grid[0])
    return DelegatedLevel(
        name=level.name,
        axes=level.axes,
        shape=level.shape,
        dtype=level.dtype,
        background=level.background,
        chunk_shape=(
            *level.native_chunks[: level.y_axis],
            band,
            *level.native_chunks[level.x_axis :],
        ),
        encoding=level.codec,
        reader="the decoder of huge strips",
        read=strips.read,
        files=level.index.files,
    )


def band_rows(level: TiledLevel) -> int:
    """How many of a strip's rows to read together. No band reaches into the next strip."""
    rows = level.tile_shape[0]
    most = min(rows, max(1, _BAND_BYTES // (level.tile_bytes // rows)))
    return next(n for n in range(most, 0, -1) if rows % n == 0) if rows < level.height else most


def _is_packed(page: TiffPage) -> bool:
    """Whether the strips are rows of samples that are not whole bytes, and nothing more."""
    assert page.dtype is not None
    return (
        (page.compression == COMPRESSION.NONE or page.compression in CODECS)
        and isinstance(page.bitspersample, int)
        and page.dtype.kind in "bu"
        and (page.fillorder, page.predictor) == (1, PREDICTOR.NONE)
    )


class _Strips:
    def __init__(self, level: TiledLevel, table: TileTable, page: TiffPage, streamed: bool) -> None:
        """`streamed` strips are bytes that can be cut at any row."""
        self._level, self._table, self._files = level, table, cast(Tiff, page.parent).files
        self._streamed, self._bits = streamed, page.bitspersample
        self._codec = CODECS.get(page.compression)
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
        level, table = self._level, self._table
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
            return _WholeStrip(level, number, length, stored).rows
        size = level.extent(number)[0] * self._row_bytes
        if self._codec is None:
            if length < size:
                raise CorruptTileError(f"its strip holds {length} of {size} bytes")
            return functools.partial(self._rows, stored)
        # Some writers pad the last strip to the height of the others.
        padding = level.tile_shape[0] * self._row_bytes - size
        try:
            stream = Stream(self._files, file, offset, length, self._codec, size, padding=padding)
        except UnreadableError as error:
            raise CorruptTileError(str(error)) from None
        return functools.partial(self._rows, stream.read)

    @property
    def _row_bytes(self) -> int:
        return int(-(-self._level.width * self._level.samples * self._bits // 8))

    def _rows(self, read: Callable[[int, int], NDArray[np.uint8]], first: int, count: int) -> Any:
        level, data = self._level, read(first * self._row_bytes, count * self._row_bytes)
        if isinstance(level.encoding, Compressed):
            stored = data.view(level.dtype).reshape(count, level.width, level.samples)
            return samples_of(stored, level.encoding.inner)
        try:
            run = level.width * level.samples
            return imagecodecs.packints_decode(data.tobytes(), level.dtype, self._bits, runlen=run)
        except (RuntimeError, ValueError) as error:
            raise CorruptTileError(f"its samples cannot be unpacked: {error}") from None


def _read(files: Files, file: FileKey, offset: int, start: int, count: int) -> NDArray[np.uint8]:
    with files.open(file) as source:
        source.seek(offset + start)
        return np.frombuffer(bytearray(source.read(count)), np.uint8)


@dataclass(frozen=True, eq=False)
class _WholeStrip:
    """A strip whose codec gives all of it or nothing. Each process decodes it once, to disk."""

    level: TiledLevel
    number: int
    length: int
    stored: Callable[[int, int], NDArray[np.uint8]]
    """From a start and a count to those of the strip's bytes."""
    _decoded: Once[tuple[Extent, int]] = field(default_factory=Once, init=False)
    """With its width, which may include padding."""

    def __post_init__(self) -> None:
        size = math.prod(self.level.extent(self.number)) * self.level.samples
        if isinstance(self.level.encoding, Jpeg) and size > self.length * _BEST_JPEG_RATIO:
            raise CorruptTileError(f"{self.length} bytes of JPEG are too few to hold {size} bytes")

    def rows(self, first: int, count: int) -> NDArray[Any]:
        (extent, width), level = self._decoded.get(self._decode), self.level
        row_bytes = width * level.samples * level.dtype.itemsize
        values = extent.read(first * row_bytes, count * row_bytes).view(level.dtype)
        return values.reshape(count, width, level.samples)[:, : level.width]

    def _decode(self) -> tuple[Extent, int]:
        data, encoding = self.stored(0, self.length).tobytes(), self.level.encoding
        try:
            if isinstance(encoding, Jpeg):
                return self._jpeg(data, encoding)
            if isinstance(encoding, Jpeg2000):
                encoding = jpeg2000.on_host(self.level, encoding)
            assert isinstance(encoding, Delegated)
            return self._spooled(encoding.decode(data, self.number))
        except GPUArraysError:
            raise
        except Exception as error:  # Each codec library has exception classes of its own.
            raise CorruptTileError(str(error)) from error

    def _jpeg(self, data: bytes, encoding: Jpeg) -> tuple[Extent, int]:
        """Straight into the temporary file, where simplejpeg reads this kind of stream."""
        header = jpeg.Header.of(data)
        self._check(shape := (header.height, header.width, header.components))
        tables = jpeg.table_segments(encoding.tables[self.level.locate(self.number)[0]])
        rest = memoryview(data)[len(jpeg.START_OF_IMAGE) :]
        stream = b"".join((header.start(encoding.ycbcr), tables, rest, jpeg.END_OF_IMAGE))
        extent, colours = Extent(math.prod(shape)), "RGB" if header.components == 3 else "GRAY"
        if jpeg.decode_strictly(stream, colours, buffer=extent.mapped()) is not None:
            return extent, header.width
        return self._spooled(np.atleast_3d(imagecodecs.jpeg8_decode(stream)))

    def _spooled(self, pixels: NDArray[Any]) -> tuple[Extent, int]:
        self._check(pixels.shape)
        pixels = np.ascontiguousarray(pixels, self.level.dtype)
        extent = Extent(pixels.nbytes)
        extent.write(0, pixels.view(np.uint8).data)
        return extent, pixels.shape[1]

    def _check(self, shape: tuple[int, ...]) -> None:
        (rows, columns, samples), level = shape, self.level
        least = level.extent(self.number)
        edges = zip(least, (rows, columns), level.tile_shape, strict=True)
        if samples != level.samples or not all(a <= n < b + jpeg.LARGEST_MCU for a, n, b in edges):
            raise CorruptTileError(
                f"it decodes to {columns} x {rows} x {samples} values, "
                f"where the image needs {least[1]} x {least[0]} x {level.samples}"
            )
