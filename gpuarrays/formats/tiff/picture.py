"""A huge strip whose codec gives all of it or nothing. Each process decodes it once, to disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import CorruptTileError, GPUArraysError
from gpuarrays.formats.spool import Extent, Once
from gpuarrays.model import Delegated, Jpeg, TiledLevel
from gpuarrays.model.jpeg import DHT, DQT, END_OF_IMAGE, FRAMES, SOS, START_OF_IMAGE, segments

_ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
"""With one more byte, it tells libjpeg whether the components are YCbCr."""
_DAMAGE_WARNINGS = ("Corrupt JPEG data", "Premature end", "Inconsistent progression")
_LARGEST_MCU = 16
_BEST_JPEG_RATIO = 1 << 12


@dataclass(frozen=True, eq=False)
class Picture:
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
            assert isinstance(encoding, Delegated)
            if encoding.whole_jpeg:
                _check_scan(encoding.whole_jpeg(data, self.number))
            return self._spooled(encoding.decode(data, self.number))
        except (GPUArraysError, MemoryError):
            raise
        except Exception as error:  # Each codec library has exception classes of its own.
            raise CorruptTileError(str(error)) from error

    def _jpeg(self, data: bytes, encoding: Jpeg) -> tuple[Extent, int]:
        """Straight into the temporary file, where simplejpeg reads this kind of stream."""
        frame = data[slice(*_frame(data))]
        shape = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5]), frame[5]
        self._check(shape)
        tables = encoding.tables[self.level.locate(self.number)[0]]
        parts = [tables[a - 4 : b] for marker, a, b in segments(tables) if marker in (DQT, DHT)]
        if shape[2] == 3:  # Markers that the stream has of its own overrule this one.
            ycbcr = frame[6::3] != b"RGB" and (encoding.ycbcr or len(set(frame[7::3])) > 1)
            parts.append(_ADOBE_SEGMENT + bytes([ycbcr]))
        stream = b"".join((START_OF_IMAGE, *parts, data[len(START_OF_IMAGE) :], END_OF_IMAGE))
        extent, colours = Extent(math.prod(shape)), "RGB" if shape[2] == 3 else "GRAY"
        if _decode_strictly(stream, colours, buffer=extent.mapped()):
            return extent, shape[1]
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
        if samples != level.samples or not all(a <= n < b + _LARGEST_MCU for a, n, b in edges):
            raise CorruptTileError(
                f"it decodes to {columns} x {rows} x {samples} values, "
                f"where the image needs {least[1]} x {least[0]} x {level.samples}"
            )


def _frame(stream: bytes) -> tuple[int, int]:
    """The bounds of the frame header's payload."""
    for marker, start, stop in segments(stream):
        if marker in FRAMES and stop - start >= 6:
            return start, stop
        if marker == SOS:
            break
    raise CorruptTileError("its JPEG headers break off before the image data")


def _check_scan(stream: bytes) -> None:
    """imagecodecs makes up the pixels of a damaged scan. 12-bit codes read as 8-bit ones do."""
    at, _ = _frame(stream)
    as_8_bit = stream[:at] + b"\x08" + stream[at + 1 :] + END_OF_IMAGE
    _decode_strictly(as_8_bit, "CMYK" if stream[at + 5] == 4 else "GRAY", min_height=1, min_width=1)


def _decode_strictly(stream: bytes, colours: str, **options: Any) -> bool:
    """False for a stream of a kind that simplejpeg does not read."""
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(stream, colours, strict=True, **options)
    except ValueError as complaint:
        if not any(warning in str(complaint) for warning in _DAMAGE_WARNINGS):
            return False
        # Some writers follow a scan with zeros. If they replaced data, that shows without them.
        body = stream.removesuffix(END_OF_IMAGE).removesuffix(END_OF_IMAGE)
        if not body.endswith(b"\0\0"):
            raise
        return _decode_strictly(body.rstrip(b"\0") + b"\0" + END_OF_IMAGE, colours, **options)
    return True
