"""JPEG on the host, through libjpeg-turbo.

libjpeg only warns about a damaged scan, and makes up the missing pixels. simplejpeg turns those
warnings into errors, so it goes first. imagecodecs hides them, but reads more kinds of stream.
"""

from typing import Any

import imagecodecs
from numpy.typing import NDArray

from gpuarrays.codecs.batch import DamagedError
from gpuarrays.codecs.jpeg.headers import (
    END_OF_IMAGE,
    START_OF_IMAGE,
    Header,
    largest_frame,
    table_segments,
)
from gpuarrays.model import Jpeg, Level

_ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
"""With one more byte, it tells libjpeg whether the components are YCbCr."""
_DAMAGE_WARNINGS = ("Corrupt JPEG data", "Premature end", "Inconsistent progression")


class Decoder:
    """Decodes one level's tiles. It keeps the last header, which the next tile usually repeats."""

    def __init__(self, level: Level, encoding: Jpeg) -> None:
        self._level = level
        self._encoding = encoding
        self._tables = table_segments(encoding.tables)
        self._colours = "RGB" if level.samples == 3 else "GRAY"
        self._header: Header | None = None
        self._prefix = b""

    def __call__(self, data: memoryview, number: int) -> NDArray[Any]:
        if self._header is None or bytes(data[: len(self._header.text)]) != self._header.text:
            self._load(Header.of(data))
        # The added marker forgives a complete scan that only lacks its own.
        stream = b"".join((self._prefix, data[len(START_OF_IMAGE) :], END_OF_IMAGE))
        return _decode(stream, self._colours)

    def _load(self, header: Header) -> None:
        height, width = largest_frame(self._level)
        if (
            header.height > height
            or header.width > width
            or header.components != self._level.samples
        ):
            raise DamagedError(
                f"its JPEG frame is {header.width} x {header.height} x {header.components}, where "
                f"tiles are {self._level.tile_shape[1]} x {self._level.tile_shape[0]} x "
                f"{self._level.samples}"
            )
        ycbcr = self._encoding.ycbcr if header.ycbcr is None else header.ycbcr
        converts = header.components == 3 and not header.lossless
        colours = _ADOBE_SEGMENT + bytes([ycbcr]) if converts else b""
        self._header, self._prefix = header, START_OF_IMAGE + colours + self._tables


def _decode(stream: bytes, colours: str) -> NDArray[Any]:
    import simplejpeg

    pixels: NDArray[Any]
    try:
        pixels = simplejpeg.decode_jpeg(stream, colours, strict=True)
    except ValueError as complaint:
        if any(warning in str(complaint) for warning in _DAMAGE_WARNINGS):
            raise DamagedError(str(complaint)) from None
        try:
            pixels = imagecodecs.jpeg8_decode(stream)
        except (RuntimeError, ValueError) as error:
            raise DamagedError(str(error)) from None
    if pixels.itemsize != 1:
        raise DamagedError("its samples have more than the 8 bits that the file declares")
    return pixels.reshape(*pixels.shape[:2], -1)
