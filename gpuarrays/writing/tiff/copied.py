"""Copied tiles in a TIFF, under the tags with which other programs read them rightly."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC

from gpuarrays import reader
from gpuarrays.bitstreams import flat, jpeg2000
from gpuarrays.bitstreams.jpeg import (
    APP0,
    BLOCK_EDGE,
    DRI,
    END_OF_IMAGE,
    FRAMES,
    START_OF_IMAGE,
    Header,
    colour_mark,
    plain_segments,
    segments,
)
from gpuarrays.bitstreams.pictures import CODESTREAM_START
from gpuarrays.model import Jpeg, Region
from gpuarrays.writing import comments, intervals, lossy
from gpuarrays.writing.copied import CannotCopyError, Copied

_COMMON_FRAMES = (0xC0, 0xC1, 0xC2)
_FULL_RANGE = ("ReferenceBlackWhite", "2I", 6, (0, 1, 255, 1, *(128, 1, 255, 1) * 2))
_SIZ = struct.Struct(">HH4I18x")
"""JPEG 2000's first segment. A depth and two steps follow for each component."""
_SIGNED = 0x80
_422 = bytes([7, 1, 1, 7, 2, 1, 7, 2, 1])
_SPECIAL_BOXES = (b"pclr", b"cdef", b"colr\1\0\0\0\0\0\x12", b"colr\2")
"""A palette, an order of channels, YCbCr, and a profile. No other box changes the pixels."""
_MIXED = "are of several kinds, where a TIFF's tags describe one"
_OFF_THE_GRID = "are not all of one size, as Bio-Formats needs"


@dataclass(frozen=True)
class Kind:
    """What a page's tags say of all its tiles."""

    compression: COMPRESSION
    ycbcr: bool = False


@dataclass(frozen=True)
class CopiedTiles(Copied):
    kind: Kind
    blank: bytes = b""
    """A tile of background. Other programs show a missing one as black, or fail."""
    subsampling: tuple[int, int] = (1, 1)

    @classmethod
    def taking(cls, copied: Copied) -> Self:
        """It judges by a few tiles. Each of the others is checked when it is copied."""
        kinds = {kind: stream for stream in _samples(copied) if (kind := _kind(copied, stream))}
        if len(kinds) != 1:
            raise _refusal(copied, _MIXED if kinds else "are all missing")
        ((kind, stream),), level = kinds.items(), copied.tiled
        tiles = cls(copied.source, copied.order, copied.tables, kind)
        if kind.compression == COMPRESSION.JPEG:
            return tiles._with_blank_like(stream)
        if kind.compression == COMPRESSION.APERIO_JP2000_YCBC:
            return replace(tiles, blank=flat.jpeg2000_422(level.tile_shape, level.background))
        shape = (*level.tile_shape, level.samples)
        return replace(tiles, blank=flat.jpeg2000_stream(shape, level.background, level.dtype))

    @property
    def tags(self) -> dict[str, Any]:
        """The arguments of tifffile's ``write``."""
        if self.kind.compression != COMPRESSION.JPEG:
            return {"compression": self.kind.compression}
        tables = START_OF_IMAGE + self._mark + self.tables + END_OF_IMAGE if self.tables else None
        extra: list[Any] = [_FULL_RANGE] * self.kind.ycbcr
        # Told that chroma has every column, Bio-Formats converts the colours twice. Told nothing,
        # libtiff looks at the first tile.
        if self.kind.ycbcr and self.subsampling[0] > 1:
            extra.append(("YCbCrSubSampling", "H", 2, self.subsampling))
        # tifffile would always state a subsampling for JPEG, so that is among the corrections.
        return {"compression": COMPRESSION.JPEG2000, "jpegtables": tables, "extratags": extra}

    @property
    def corrections(self) -> dict[str, int]:
        """To the tags that tifffile writes."""
        colours = {"PhotometricInterpretation": PHOTOMETRIC.YCBCR} if self.kind.ycbcr else {}
        return {"Compression": self.kind.compression, **colours}

    def start(self, stream: memoryview, plane: int) -> tuple[bytes, int]:
        if _kind(self, text := bytes(stream)) != self.kind:
            raise _refusal(self, _MIXED)
        if self.kind.compression != COMPRESSION.JPEG:
            return _jpeg2000_start(text)
        # Not the Huffman tables after these, of which each tile may have its own.
        found = segments(Header.of(text).text)
        count = max(stop for marker, _, stop in found if marker in FRAMES or marker >= APP0)
        own = plain_segments(text[:count], b"" if self.tables else self._mark)
        return super().start(stream, plane)[0] + own, count

    @property
    def _mark(self) -> bytes:
        is_marked = self.kind.compression == COMPRESSION.JPEG and self.tiled.samples > 1
        return colour_mark(self.kind.ycbcr) * is_marked

    def _with_blank_like(self, stream: bytes) -> Self:
        """libtiff keeps a tile's own tables for the next, so a blank must leave shared ones be."""
        level, ycbcr, own = self.tiled, self.kind.ycbcr, Header.of(stream)
        down, across = (edge // BLOCK_EDGE for edge in own.mcu_shape)
        tiles = replace(self, subsampling=(across, down))
        if self.tables:
            text = bytearray(own.text)
            struct.pack_into(">H", text, own.precision_at + 1, level.tile_shape[0])
            kept = (text[at - 4 : stop] for marker, at, stop in segments(own.text) if marker != DRI)
            head = plain_segments(START_OF_IMAGE + b"".join(kept), b"")
            whole = Header.of(START_OF_IMAGE + self.tables + head)
            if scan := flat.jpeg_scan(whole, int(level.background), ycbcr=ycbcr):
                return replace(tiles, blank=START_OF_IMAGE + head + scan + END_OF_IMAGE)
        pixels = np.full((*self.tile_shape, level.samples), level.background, np.uint8)
        options: Any = {"outcolorspace": "RGB"} if level.samples > 1 else {}
        options = {"subsampling": (across, down)} if ycbcr else options
        blank = imagecodecs.jpeg8_encode(pixels, 100, optimize=True, **options)
        return replace(tiles, tables=b"", blank=bytes(blank))


def _refusal(copied: Copied, fault: str) -> CannotCopyError:
    return CannotCopyError(f"the tiles of {copied.source.file.path} {fault}", "deflate")


def _samples(copied: Copied) -> Iterator[bytes]:
    """Some typical tiles, and the last, which some writers cut to the image's edge."""
    level = copied.tiled
    if copied.stacks_intervals:
        yield from (intervals.header(level, plane) for plane in range(level.grid[0]))
        return
    for number in sorted({*lossy.typical_tiles(copied), math.prod(level.grid) - 1}):
        corner = np.multiply(
            level.places(np.array(number)), (*[1] * level.y_axis, *level.tile_shape)
        )
        region = Region(tuple(range(at, at + 1) for at in corner.tolist()))
        data, spans = reader.stored_tiles(copied.source.file, level, region)
        offset, length = spans.ravel()
        yield data[offset : offset + length].tobytes()


def _kind(copied: Copied, stream: bytes) -> Kind | None:
    """None if the stream is damaged, which comes to light when it is decoded."""
    if not isinstance(copied.encoding, Jpeg):
        return _jpeg2000_kind(copied, stream)
    try:
        header = Header.of(stream)
    except ValueError:
        return None
    height, width = copied.tile_shape
    if header.width != width or header.height > height:
        raise _refusal(copied, _OFF_THE_GRID)
    if header.text[header.precision_at - 3] not in _COMMON_FRAMES:
        raise _refusal(copied, "are of a kind of JPEG that Bio-Formats does not read")
    return Kind(COMPRESSION.JPEG, header.is_ycbcr(copied.encoding.ycbcr))


def _jpeg2000_start(stream: bytes) -> tuple[bytes, int]:
    """As far as it shows the kind, without JP2 boxes or comments."""
    text = stream[stream.find(CODESTREAM_START) :]
    found = [
        (marker, at, at + 2 + int.from_bytes(text[at + 2 : at + 4]))
        for marker, at in jpeg2000.markers(text)
    ]
    stops = {marker: stop for marker, _, stop in found}
    end, part = stops[jpeg2000.CODING_STYLE], stops.get(jpeg2000.TILE_PART, len(text))
    if end > part:  # A tile-part's length counts its comments, so those have to stay.
        end = found[-1][2]
    kept = (
        text[at:stop]
        for marker, at, stop in found
        if stop <= end and (stop > part or marker[1] != comments.COMMENT_2000)
    )
    return text[:2] + b"".join(kept), len(stream) - len(text) + end


def _jpeg2000_kind(copied: Copied, stream: bytes) -> Kind | None:
    level, (boxes, start, rest) = copied.tiled, stream.partition(CODESTREAM_START)
    if jpeg2000.CODING_STYLE not in dict(jpeg2000.markers(start + rest)) or len(rest) < _SIZ.size:
        return None
    length, extensions, right, bottom, left, top = _SIZ.unpack_from(rest)
    if (bottom, right, top, left) != (*level.tile_shape, 0, 0):
        raise _refusal(copied, _OFF_THE_GRID)
    components, signed = rest[_SIZ.size : length], _SIGNED * (level.dtype.kind == "i")
    whole = bytes([signed + 8 * level.dtype.itemsize - 1, 1, 1])
    is_bare_and_lossy = not (boxes or extensions >> 14 or jpeg2000.is_reversible(start + rest))
    if level.dtype == np.uint8 and components == _422 and is_bare_and_lossy:  # As Aperio's are.
        return Kind(COMPRESSION.APERIO_JP2000_YCBC)
    sizes = {(depth & _SIGNED, 1 + depth % _SIGNED // 8) for depth in components[::3]}
    if (
        extensions >> 14
        or any(box in boxes for box in _SPECIAL_BOXES)
        or {*components[1::3], *components[2::3]} != {1}
        or sizes != {(signed, level.dtype.itemsize)}
        or (copied.encoding.ycbcr and not jpeg2000.has_transform(start + rest))
    ):
        raise _refusal(copied, "are of a kind of JPEG 2000 that Bio-Formats reads wrongly")
    return Kind(jpeg2000_code(components == whole))


def jpeg2000_code(is_plain_grey: bool) -> COMPRESSION:
    """Under Aperio's codes, libvips takes all colour for YCbCr, and scales values of fewer bits.

    Tiles that it would get wrong have the standard code, which it refuses to read.
    """
    return COMPRESSION.APERIO_JP2000_RGB if is_plain_grey else COMPRESSION.JPEG2000
