"""Streams of one flat grey, coded as their neighbours are. They stand in for missing tiles."""

import math
import struct

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike

from gpuarrays.bitstreams import jpeg2000
from gpuarrays.bitstreams.jpeg import BLOCK_EDGE, DHT, DQT, Header, segments
from gpuarrays.model import grid_shape

_MIDDLE, _END_OF_BLOCK, _LONGEST_CODE = 128, 0, 16
_AC = 0x10
"""Marks the number of a Huffman table."""
_BY_COMPONENT = 4
"""The order of JPEG 2000's packets that is called CPRL."""


def jpeg_scan(header: Header, value: int, *, ycbcr: bool) -> bytes | None:
    """What follows a header that has all its tables, or None if those cannot give that value."""
    if not header.one_scan:
        return None
    steps, codes = _tables(header.text)
    count = header.components
    frame = header.text[header.precision_at + 6 :][: 3 * count]
    selectors = header.text[-2 - 2 * count : -3 : 2]
    first = later = ""
    try:
        for n, selector in enumerate(selectors):
            sampling, step = frame[3 * n + 1], steps[frame[3 * n + 2]]
            offset = 0 if ycbcr and n else BLOCK_EDGE * (value - _MIDDLE)
            dc = int(math.copysign(math.ceil(abs(offset) / step), offset))
            if dc * step != offset and 0 < value < 255:  # A decoder clips what lies beyond those.
                return None
            size, end = dc.bit_length(), codes[_AC | selector & 15, _END_OF_BLOCK]
            bits = format((dc - (dc < 0)) % (1 << size), f"0{size}b")[:size]
            same = codes[selector >> 4, 0] + end
            blocks = 1 if count == 1 else (sampling >> 4) * (sampling & 15)
            first += codes[selector >> 4, size] + bits + end + same * (blocks - 1)
            later += same * blocks
    except (KeyError, ZeroDivisionError):
        return None
    mcus = math.prod(grid_shape((header.height, header.width), header.mcu_shape))
    scan = first + later * (mcus - 1)
    scan += "1" * (-len(scan) % 8)
    return int(scan, 2).to_bytes(len(scan) // 8).replace(b"\xff", b"\xff\0")


def _tables(text: bytes) -> tuple[dict[int, int], dict[tuple[int, int], str]]:
    """Each quantisation table's first step, and the code of each table's symbols, as 0s and 1s."""
    steps, codes = {}, {}
    for marker, at, stop in segments(text):
        while marker == DQT and at < stop:
            size = 1 + (text[at] >> 4)
            steps[text[at] & 15] = int.from_bytes(text[at + 1 : at + 1 + size])
            at += 1 + size * BLOCK_EDGE**2
        while marker == DHT and at < stop:
            table, counts, code = text[at], text[at + 1 : at + 1 + _LONGEST_CODE], 0
            at += 1 + _LONGEST_CODE
            for length, count in enumerate(counts, 1):
                for n, symbol in enumerate(text[at : at + count]):
                    codes[table, symbol] = format(code + n, f"0{length}b")
                at, code = at + count, 2 * (code + count)
    return steps, codes


def jpeg2000_stream(shape: tuple[int, ...], value: float, dtype: DTypeLike) -> bytes:
    pixels = np.full(shape, value, dtype)
    return bytes(imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True))


def jpeg2000_422(shape: tuple[int, int], value: float) -> bytes:
    """Bytes of YCbCr with half as many columns of chroma, which imagecodecs cannot write.

    Grey has no chroma, so this is a stream of luma with empty packets added for the other two.
    Bio-Formats reads such streams only with the irreversible wavelet.
    """
    pixels = np.full(shape, value, np.uint8)
    luma = bytes(imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=False))
    at = dict(jpeg2000.markers(luma))
    head = bytearray(luma[: at[jpeg2000.TILE_PART] + 12])
    head[at[jpeg2000.CODING_STYLE] + 5] = _BY_COMPONENT
    empty = bytes(2 * (1 + head[at[jpeg2000.CODING_STYLE] + 9]))  # One for each resolution.
    body = luma[len(head) : -2] + empty
    struct.pack_into(">I", head, at[jpeg2000.TILE_PART] + 6, 12 + len(body))
    struct.pack_into(">H", head, 4, 47)  # The length of SIZ, which ends in the components.
    head[40:45] = struct.pack(">H9B", 3, 7, 1, 1, 7, 2, 1, 7, 2, 1)
    return bytes(head) + body + luma[-2:]
