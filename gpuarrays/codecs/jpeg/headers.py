"""The segments that precede a JPEG scan (ITU-T T.81, annex B), read on the host."""

import functools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from gpuarrays.codecs.batch import DamagedError
from gpuarrays.model import TiledLevel

START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"

_DHT, _DAC, _SOS, _DQT, _APP0, _APP14 = 0xC4, 0xCC, 0xDA, 0xDB, 0xE0, 0xEE
_FRAMES = set(range(0xC0, 0xD0)) - {_DHT, _DAC}
_LOSSLESS_FRAME = 0xC3
_LARGEST_MCU = 16


def largest_frame(level: TiledLevel) -> tuple[int, int]:
    """The height and width that a tile's frame may have: the tile's, padded to whole MCUs."""
    height, width = (-(-edge // _LARGEST_MCU) * _LARGEST_MCU for edge in level.tile_shape)
    return height, width


@functools.lru_cache(maxsize=64)
def table_segments(tables: bytes) -> bytes:
    """The tables in a tables-only stream. Whatever else it holds does not apply to the tiles."""
    return b"".join(
        tables[start - 4 : stop]
        for marker, start, stop in _segments(tables)
        if marker in (_DQT, _DHT)
    )


@dataclass(frozen=True)
class Header:
    text: bytes
    """The stream up to its scan's data. Tiles that start alike have the same header."""
    height: int
    width: int
    components: int
    lossless: bool
    precision_at: int
    """Where the stream gives its bits per sample."""
    ycbcr: bool | None
    """What the stream itself shows the components to be, if anything. As in ``parse.cu``."""

    @classmethod
    def of(cls, stream: memoryview) -> Self:
        if stream[:2] != START_OF_IMAGE:
            raise DamagedError(f"it starts with {bytes(stream[:2])!r}, not with a JPEG marker")
        frame, frame_at, lossless, jfif, adobe = b"", 0, False, False, None
        for marker, start, stop in _segments(stream):
            payload = bytes(stream[start:stop])
            if marker in _FRAMES and not frame:
                frame, frame_at, lossless = payload, start, marker == _LOSSLESS_FRAME
            elif marker == _APP0 and len(payload) >= 14 and payload.startswith(b"JFIF\0"):
                jfif = True
            elif marker == _APP14 and len(payload) >= 12 and payload.startswith(b"Adobe"):
                adobe = payload[11] != 0
            elif marker == _SOS and len(frame) >= 6:
                size = struct.unpack_from(">HHB", frame, 1)
                ycbcr = True if jfif else _by_components(frame) if adobe is None else adobe
                return cls(
                    bytes(stream[:stop]), size[0], size[1], size[2], lossless, frame_at, ycbcr
                )
        raise DamagedError("its JPEG headers break off before the image data")


def _by_components(frame: bytes) -> bool | None:
    ids, sampling = frame[6::3], frame[7::3]
    if ids == b"RGB":
        return False
    return True if len(set(sampling)) > 1 else None


def _segments(stream: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker and the bounds of its payload, for as long as they are well formed."""
    at = len(START_OF_IMAGE)
    while at + 4 <= len(stream) and stream[at] == 0xFF:
        if stream[at + 1] == 0xFF:
            at += 1
            continue
        stop = at + 2 + (stream[at + 2] << 8 | stream[at + 3])
        if not at + 4 <= stop <= len(stream):
            return
        yield stream[at + 1], at + 4, stop
        at = stop
