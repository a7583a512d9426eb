"""What every reader of JPEG shares: the headers (ITU-T T.81, annex B), colours and damage.

libjpeg only warns about a damaged scan, and makes up the missing pixels. simplejpeg turns those
warnings into errors, so it goes first. imagecodecs hides them, but reads more kinds of stream.
Damage is a `ValueError` here.
"""

import functools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

from gpuarrays.model import Jpeg, TiledLevel

START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"

DHT, DAC, RST0, SOS, DQT, DRI, APP0, APP14 = 0xC4, 0xCC, 0xD0, 0xDA, 0xDB, 0xDD, 0xE0, 0xEE
FRAMES = frozenset(range(0xC0, 0xD0)) - {DHT, DAC}
RESTART_MARKERS = 8
"""They follow one another from `RST0` on, and then start again."""
BLOCK_EDGE, LARGEST_MCU = 8, 16
LONGEST_EDGE = 65_500
"""Of a frame that libjpeg reads."""

_SEQUENTIAL_FRAMES, _LOSSLESS_FRAME = (0xC0, 0xC1), 0xC3
_ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
_DAMAGE_WARNINGS = ("Corrupt JPEG data", "Premature end", "Inconsistent progression")
_OWN_ZEROS = 1
"""How many of the zeros after a scan's last other byte are taken to belong to it."""


def segments(stream: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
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
    bits: int
    height: int
    width: int
    components: int
    lossless: bool
    precision_at: int
    """Where the stream gives its bits per sample."""
    ycbcr: bool | None
    """What the stream itself shows the components to be, if anything. As in ``parse.cu``."""
    one_scan: bool
    """Whether it is sequential, with Huffman codes, and has all its components in one scan."""
    interval: int
    """In MCUs. Zero if there are no restart markers, or more scans than one."""

    @classmethod
    def of(cls, stream: bytes | memoryview) -> Self:
        if stream[:2] != START_OF_IMAGE:
            raise ValueError(f"it starts with {bytes(stream[:2])!r}, not with a JPEG marker")
        kind, frame, frame_at, jfif, adobe, interval = 0, b"", 0, False, None, 0
        for marker, start, stop in segments(stream):
            payload = bytes(stream[start:stop])
            if marker in FRAMES and not frame:
                kind, frame, frame_at = marker, payload, start
            elif marker == DRI:
                interval = int.from_bytes(payload[:2])
            elif marker == APP0 and len(payload) >= 14 and payload.startswith(b"JFIF\0"):
                jfif = True
            elif marker == APP14 and len(payload) >= 12 and payload.startswith(b"Adobe"):
                adobe = payload[11] != 0
            elif marker == SOS and len(frame) >= 6:
                bits, height, width, components = struct.unpack_from(">BHHB", frame)
                one_scan = kind in _SEQUENTIAL_FRAMES and payload[:1] == frame[5:6]
                return cls(
                    bytes(stream[:stop]),
                    bits,
                    height,
                    width,
                    components,
                    lossless=kind == _LOSSLESS_FRAME,
                    precision_at=frame_at,
                    ycbcr=True if jfif else _by_components(frame) if adobe is None else adobe,
                    one_scan=one_scan,
                    interval=interval if one_scan else 0,
                )
        raise ValueError("its JPEG headers break off before the image data")

    @property
    def mcu_shape(self) -> tuple[int, int]:
        """A lone component is coded block by block, whatever its sampling factors say."""
        samplings = self.text[self.precision_at + 7 :: 3][: self.components]
        factors = [(1, 1), *((s & 15, s >> 4) for s in samplings if self.components > 1)]
        down, across = (BLOCK_EDGE * max(axis) for axis in zip(*factors, strict=True))
        return down, across

    def start(self, ycbcr: bool) -> bytes:
        """In place of the stream's SOI, it settles the colours. `ycbcr` is the container's word."""
        if self.components != 3 or self.lossless:
            return START_OF_IMAGE
        return START_OF_IMAGE + colour_mark(self.is_ycbcr(ycbcr))

    def is_ycbcr(self, container_says_so: bool) -> bool:
        return self.components == 3 and (container_says_so if self.ycbcr is None else self.ycbcr)


def colour_mark(ycbcr: bool) -> bytes:
    """A segment that says what three components are."""
    return _ADOBE_SEGMENT + bytes([ycbcr])


def plain_segments(text: bytes, mark: bytes) -> bytes:
    """Those at the start of a stream, after `mark` unless they have one for the colours already.

    Comments go, since they may name a patient. So does a profile, which only Java would apply.
    """
    kept = []
    for marker, start, stop in segments(text):
        if marks := marker in (APP0, APP14) and text.startswith((b"JFIF\0", b"Adobe"), start):
            mark = b""
        if marks or marker < APP0:
            kept.append(text[start - 4 : stop])
    return mark + b"".join(kept)


def _by_components(frame: bytes) -> bool | None:
    ids, sampling = frame[6::3], frame[7::3]
    if ids == b"RGB":
        return False
    return True if len(set(sampling)) > 1 else None


def check_scan(stream: bytes) -> None:
    """Raise if a stream of any precision and any number of components is damaged."""
    header = Header.of(stream)
    if not header.lossless:
        # The codes of a 12-bit scan are read in the same way. Only the pixels come out wrong.
        as_8_bit = stream[: header.precision_at] + b"\x08" + stream[header.precision_at + 1 :]
        colours = "CMYK" if header.components == 4 else "GRAY"
        decode_strictly(as_8_bit + END_OF_IMAGE, colours, min_height=1, min_width=1)


def decode_strictly(stream: bytes, colours: str, **options: Any) -> NDArray[Any] | None:
    """None for a stream of a kind that simplejpeg does not read."""
    import simplejpeg

    try:
        pixels: NDArray[Any] = simplejpeg.decode_jpeg(stream, colours, strict=True, **options)
    except ValueError as complaint:
        if not any(warning in str(complaint) for warning in _DAMAGE_WARNINGS):
            return None
        if (unpadded := _without_padding(stream)) == stream:
            raise
        return decode_strictly(unpadded, colours, **options)
    return pixels


def _without_padding(stream: bytes) -> bytes:
    """Drop the zeros with which some writers follow a scan. If they replaced data, that shows."""
    body = stream.removesuffix(END_OF_IMAGE).removesuffix(END_OF_IMAGE)
    end = len(body.rstrip(b"\0")) + _OWN_ZEROS
    return body[:end] + END_OF_IMAGE if end < len(body) else stream


def largest_frame(level: TiledLevel, encoding: Jpeg) -> tuple[int, int]:
    """The height and width that a tile's frame may have: the tile's, padded to whole MCUs."""
    step = BLOCK_EDGE if encoding.bare else LARGEST_MCU  # An interval is whole MCUs already.
    height, width = (-(-edge // step) * step for edge in level.tile_shape)
    return height, width


def preamble(encoding: Jpeg, plane: int) -> bytes:
    """The segments that are read before each tile of a plane."""
    tables = encoding.tables[plane]
    return tables[len(START_OF_IMAGE) :] if encoding.bare else table_segments(tables)
