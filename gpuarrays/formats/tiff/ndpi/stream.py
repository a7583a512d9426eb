"""The JPEG stream of a page, and how its restart intervals tile it."""

import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from tifffile import COMPRESSION, TiffPage

from gpuarrays.bitstreams.jpeg import DRI, FRAMES, START_OF_IMAGE, Header, segments

_HEADER_READS = (1 << 12, 1 << 22)
"""A scanner's header fits the first. One with a colour profile may need the second."""


@dataclass(frozen=True)
class Stream:
    page: TiffPage
    offset: int
    length: int

    @classmethod
    def of(cls, page: TiffPage) -> Self | None:
        """From the tags, since tifffile rewrites the page's attributes if it has McuStarts."""
        if page.compression != COMPRESSION.JPEG or page.jpegtables:
            return None
        match page.tags.valueof("StripOffsets"), page.tags.valueof("StripByteCounts"):
            case (int(offset),), (int(length),) if min(offset, length) > 0:
                return cls(page, offset, length)
        return None

    @property
    def held(self) -> int:
        """How many of its bytes lie in the file."""
        return max(0, min(self.length, int(self.page.parent.filehandle.size) - self.offset))

    def read(self, start: int, count: int) -> bytes:
        if start >= self.held:
            return b""
        file = self.page.parent.filehandle
        file.seek(self.offset + start)
        return bytes(file.read(min(count, self.held - start)))

    def header(self) -> Header | None:
        """None if it is damaged. It gives zero for a length that 16 bits cannot hold."""
        for count in _HEADER_READS:
            with suppress(ValueError):
                return Header.of(self.read(0, count))
        return None


def interval_shape(header: Header) -> tuple[int, int]:
    return header.mcu_shape[0], header.mcu_shape[1] * header.interval


def interval_header(header: Header) -> bytes:
    """The header under which one interval is an image."""
    parts = [START_OF_IMAGE]
    for marker, start, stop in segments(header.text):
        segment = header.text[start - 4 : stop]
        if marker in FRAMES:
            segment = segment[:5] + struct.pack(">HH", *interval_shape(header)) + segment[9:]
        if marker != DRI:
            parts.append(segment)
    return b"".join(parts)
