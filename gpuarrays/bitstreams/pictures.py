"""The size that a tile's own header claims. A codec would allocate that before anyone checked."""

import struct

from gpuarrays.bitstreams.jpeg import FRAMES, LARGEST_MCU, START_OF_IMAGE, segments

CODESTREAM_START = b"\xff\x4f\xff\x51"
"""Of JPEG 2000."""

_MOST_SAMPLES = 4
"""Of a codec that may add colour or alpha of its own accord."""
_MOST_JPEG2000_TILES = 4096
_JP2_START = b"\0\0\0\x0cjP  "


def check_size(stream: bytes, shape: tuple[int, int, int]) -> None:
    """Raise `ValueError` if a JPEG, JPEG 2000, PNG or WebP stream is larger than `shape`."""
    try:
        rows, columns, samples = _size(stream)
    except struct.error:
        raise ValueError("its header breaks off") from None
    height, width, needed = shape
    # A writer may round a tile up to whole MCUs.
    if max(rows - height, columns - width) >= LARGEST_MCU or samples > max(needed, _MOST_SAMPLES):
        raise ValueError(
            f"its stream holds {columns} x {rows} x {samples} values, "
            f"where tiles are {width} x {height} x {needed}"
        )


def _size(stream: bytes) -> tuple[int, ...]:
    if stream.startswith(START_OF_IMAGE):
        starts = (start for marker, start, _ in segments(stream) if marker in FRAMES)
        return next((struct.unpack_from(">xHHB", stream, at) for at in starts), (0, 0, 0))
    if stream.startswith((CODESTREAM_START, _JP2_START)):
        return _jpeg2000_size(stream)
    if stream.startswith(b"\x89PNG"):
        return (*struct.unpack_from(">II", stream, 16)[::-1], 1)
    if stream[8:12] == b"WEBP":
        return (*_webp_size(stream), 3)
    return 0, 0, 0


def _jpeg2000_size(stream: bytes) -> tuple[int, int, int]:
    at = stream.find(CODESTREAM_START) + 8
    right, bottom, left, top, *tile, _, _, samples = struct.unpack_from(">8IH", stream, at)
    parts = (right // max(1, tile[0])) * (bottom // max(1, tile[1]))
    if parts > _MOST_JPEG2000_TILES:
        raise ValueError(f"its JPEG 2000 stream holds {parts} tiles of its own")
    return bottom - top, right - left, samples


def _webp_size(stream: bytes) -> tuple[int, int]:
    if stream[12:16] == b"VP8X":
        width, height = (int.from_bytes(stream[at : at + 3], "little") for at in (24, 27))
        return height + 1, width + 1
    if stream[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", stream, 21)
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", stream, 26)
    return height & 0x3FFF, width & 0x3FFF
