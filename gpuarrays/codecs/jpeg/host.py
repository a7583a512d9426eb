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
_OWN_ZEROS = 1
"""How many of the zeros after a scan's last other byte are taken to belong to it."""


class Decoder:
    """Decodes one level's tiles. It keeps the last header, which the next tile usually repeats."""

    def __init__(self, level: Level, encoding: Jpeg) -> None:
        self._level = level
        self._encoding = encoding
        self._colours = "RGB" if level.samples == 3 else "GRAY"
        self._header: Header | None = None
        self._start = b""

    def __call__(self, data: memoryview, number: int) -> NDArray[Any]:
        if self._header is None or bytes(data[: len(self._header.text)]) != self._header.text:
            self._load(Header.of(data))
        tables = table_segments(self._encoding.tables[self._level.locate(number)[0]])
        # The added marker forgives a complete scan that only lacks its own.
        stream = b"".join((self._start, tables, data[len(START_OF_IMAGE) :], END_OF_IMAGE))
        pixels = _decode_strictly(stream, self._colours)
        return _decode_rare(stream) if pixels is None else pixels

    def _load(self, header: Header) -> None:
        (height, width), samples = largest_frame(self._level), self._level.samples
        if header.height > height or header.width > width or header.components != samples:
            rows, columns = self._level.tile_shape
            raise DamagedError(
                f"its JPEG frame is {header.width} x {header.height} x {header.components}, "
                f"where tiles are {columns} x {rows} x {samples}"
            )
        ycbcr = self._encoding.ycbcr if header.ycbcr is None else header.ycbcr
        converts = header.components == 3 and not header.lossless
        colours = _ADOBE_SEGMENT + bytes([ycbcr]) if converts else b""
        self._header, self._start = header, START_OF_IMAGE + colours


def check(stream: bytes) -> None:
    """Raise if a stream of any precision and any number of components has a damaged scan."""
    header = Header.of(memoryview(stream))
    if not header.lossless:
        # The codes of a 12-bit scan are read in the same way. Only the pixels come out wrong.
        as_8_bit = stream[: header.precision_at] + b"\x08" + stream[header.precision_at + 1 :]
        _decode_strictly(as_8_bit + END_OF_IMAGE, "CMYK" if header.components == 4 else "GRAY")


def _decode_strictly(stream: bytes, colours: str) -> NDArray[Any] | None:
    """None for a stream of a kind that simplejpeg does not read."""
    import simplejpeg

    try:
        pixels: NDArray[Any] = simplejpeg.decode_jpeg(stream, colours, strict=True)
    except ValueError as complaint:
        if not any(warning in str(complaint) for warning in _DAMAGE_WARNINGS):
            return None
        if (unpadded := _without_padding(stream)) != stream:
            return _decode_strictly(unpadded, colours)
        raise DamagedError(str(complaint)) from None
    return pixels


def _without_padding(stream: bytes) -> bytes:
    """Drop the zeros with which some writers follow a scan. If they replaced data, that shows."""
    body = stream.removesuffix(END_OF_IMAGE).removesuffix(END_OF_IMAGE)
    end = len(body.rstrip(b"\0")) + _OWN_ZEROS
    return body[:end] + END_OF_IMAGE if end < len(body) else stream


def _decode_rare(stream: bytes) -> NDArray[Any]:
    try:
        pixels = imagecodecs.jpeg8_decode(stream)
    except (RuntimeError, ValueError) as error:
        raise DamagedError(str(error)) from None
    if pixels.itemsize != 1:
        raise DamagedError("its samples have more than the 8 bits that the file declares")
    return pixels.reshape(*pixels.shape[:2], -1)
