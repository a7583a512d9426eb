"""Makes streams for libjpeg out of bare tiles, which are the restart intervals of a larger one."""

import re
import struct

import numpy as np
from numpy.typing import NDArray

from gpuarrays.bitstreams.jpeg import (
    BLOCK_EDGE,
    DRI,
    END_OF_IMAGE,
    LONGEST_EDGE,
    RESTART_MARKERS,
    RST0,
    Header,
)
from gpuarrays.model import Tiles

_ENDING = re.compile(rb"\xff[\xd0-\xd7\xd9]")


def alone(header: bytes, data: memoryview) -> memoryview:
    """One tile, up to the marker that ends it."""
    ending = _ENDING.search(data)
    return memoryview(header + data[: ending.start() if ending else None])


def stacked(header: Header, data: NDArray[np.uint8], tiles: Tiles) -> memoryview | None:
    """The tiles one above another, or None if that might not give the pixels of each alone.

    Side by side, or where chroma is halved down the image, libjpeg would blend them at the edges.
    """
    ends, height = np.cumsum(tiles.length), len(tiles) * header.height
    adjoin = np.array_equal(tiles.offset, tiles.offset[0] + ends - tiles.length)
    if header.height != BLOCK_EDGE or height > LONGEST_EDGE or not adjoin or tiles.length.min() < 2:
        return None
    scan = data[tiles.offset[0] :][: ends[-1]].copy()
    markers = scan[ends - 1]
    is_ending = (markers & 0xF8 == RST0) | (markers == END_OF_IMAGE[1])
    if not (is_ending & (scan[ends - 2] == 0xFF)).all():
        return None
    scan[ends - 1] = RST0 + np.arange(len(tiles)) % RESTART_MARKERS
    restarts = struct.pack(">BBHH", 0xFF, DRI, 4, -(-header.width // header.mcu_shape[1]))
    text = bytearray(header.text)
    struct.pack_into(">H", text, header.precision_at + 1, height)
    return memoryview(b"".join((text[:2], restarts, text[2:], scan[:-2].data)))
