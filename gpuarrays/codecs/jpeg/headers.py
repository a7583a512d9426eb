"""What the host decoder needs from the segments that precede a JPEG scan."""

import functools
import struct
from dataclasses import dataclass
from typing import Self

from gpuarrays.codecs.batch import DamagedError
from gpuarrays.model import Jpeg, TiledLevel
from gpuarrays.model.jpeg import (
    APP0,
    APP14,
    BLOCK_EDGE,
    DHT,
    DQT,
    FRAMES,
    SOS,
    START_OF_IMAGE,
    segments,
)

_LOSSLESS_FRAME = 0xC3
_LARGEST_MCU = 16


def largest_frame(level: TiledLevel, encoding: Jpeg) -> tuple[int, int]:
    """The height and width that a tile's frame may have: the tile's, padded to whole MCUs."""
    step = BLOCK_EDGE if encoding.bare else _LARGEST_MCU  # An interval is whole MCUs already.
    height, width = (-(-edge // step) * step for edge in level.tile_shape)
    return height, width


def preamble(encoding: Jpeg, plane: int) -> bytes:
    """The segments that are read before each tile of a plane."""
    tables = encoding.tables[plane]
    return tables[len(START_OF_IMAGE) :] if encoding.bare else table_segments(tables)


@functools.lru_cache(maxsize=64)
def table_segments(tables: bytes) -> bytes:
    """The tables in a tables-only stream. Whatever else it holds does not apply to the tiles."""
    return b"".join(
        tables[start - 4 : stop] for marker, start, stop in segments(tables) if marker in (DQT, DHT)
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

    @property
    def mcu_width(self) -> int:
        samplings = self.text[self.precision_at + 7 :: 3][: self.components]
        return BLOCK_EDGE * (max(0x10, *samplings) >> 4 if self.components > 1 else 1)

    @classmethod
    def of(cls, stream: memoryview) -> Self:
        if stream[:2] != START_OF_IMAGE:
            raise DamagedError(f"it starts with {bytes(stream[:2])!r}, not with a JPEG marker")
        frame, frame_at, lossless, jfif, adobe = b"", 0, False, False, None
        for marker, start, stop in segments(stream):
            payload = bytes(stream[start:stop])
            if marker in FRAMES and not frame:
                frame, frame_at, lossless = payload, start, marker == _LOSSLESS_FRAME
            elif marker == APP0 and len(payload) >= 14 and payload.startswith(b"JFIF\0"):
                jfif = True
            elif marker == APP14 and len(payload) >= 12 and payload.startswith(b"Adobe"):
                adobe = payload[11] != 0
            elif marker == SOS and len(frame) >= 6:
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
