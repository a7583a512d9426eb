"""A huge strip whose codec gives all of it or nothing. Each process decodes it once, to disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays.bitstreams import jpeg, jpeg2000
from gpuarrays.errors import CorruptTileError, GPUArraysError
from gpuarrays.formats.spool import Extent, Once
from gpuarrays.model import Delegated, Jpeg, Jpeg2000, TiledLevel

_BEST_JPEG_RATIO = 1 << 12


@dataclass(frozen=True, eq=False)
class WholeStrip:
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
