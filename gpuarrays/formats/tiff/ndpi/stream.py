"""The JPEG stream of a page, and how its restart intervals tile it."""

import struct
from dataclasses import dataclass
from typing import Self

from tifffile import COMPRESSION, TiffPage

from gpuarrays.model.jpeg import BLOCK_EDGE, DRI, FRAMES, SOS, START_OF_IMAGE, segments

_HEADER_READS = (1 << 12, 1 << 22)
"""A scanner's header fits the first. One with a colour profile may need the second."""
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)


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


@dataclass(frozen=True)
class Header:
    text: bytes
    """The stream up to its scan's data."""
    bits: int
    shape: tuple[int, int]
    """Zero stands for a length that 16 bits cannot hold."""
    components: int
    mcu_shape: tuple[int, int]
    interval: int
    """In MCUs. Zero if there are no restart markers, or more scans than one."""

    @classmethod
    def of(cls, stream: Stream) -> Self | None:
        """None if it is damaged."""
        headers = (cls._parse(stream.read(0, count)) for count in _HEADER_READS)
        return next(filter(None, headers), None)

    @classmethod
    def _parse(cls, data: bytes) -> Self | None:
        kind, frame, interval = 0, b"", 0
        for marker, start, stop in segments(data) if data.startswith(START_OF_IMAGE) else ():
            if marker in FRAMES and not frame:
                kind, frame = marker, data[start:stop]
            elif marker == DRI:
                interval = int.from_bytes(data[start:stop][:2])
            elif marker == SOS and len(frame) >= 9:
                bits, height, width, components = struct.unpack_from(">BHHB", frame)
                # A lone component is coded block by block, whatever its sampling factors say.
                factors = [(1, 1), *((s & 15, s >> 4) for s in frame[7::3] if components > 1)]
                down, across = (BLOCK_EDGE * max(axis) for axis in zip(*factors, strict=True))
                one_scan = kind in _SEQUENTIAL_FRAMES and data[start : start + 1] == frame[5:6]
                interval *= one_scan
                return cls(data[:stop], bits, (height, width), components, (down, across), interval)
        return None

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.mcu_shape[0], self.mcu_shape[1] * self.interval

    def of_a_tile(self) -> bytes:
        """The header under which one interval is an image."""
        parts = [START_OF_IMAGE]
        for marker, start, stop in segments(self.text):
            segment = self.text[start - 4 : stop]
            if marker in FRAMES:
                segment = segment[:5] + struct.pack(">HH", *self.tile_shape) + segment[9:]
            if marker != DRI:
                parts.append(segment)
        return b"".join(parts)
