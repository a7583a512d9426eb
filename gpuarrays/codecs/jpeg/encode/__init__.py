"""From pixels to baseline JPEG tiles, with the same bytes as libjpeg-turbo on either device."""

import math

import numpy as np

from gpuarrays.bitstreams.jpeg import LONGEST_EDGE
from gpuarrays.codecs.encode import Packed
from gpuarrays.codecs.jpeg.encode import device, host
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Block
from gpuarrays.runtime.kernel import Kernel


def encode(
    pixels: Block,
    tile: tuple[int, int],
    quality: int,
    *,
    checksum: bool = False,
    blank: int | None = None,
) -> Packed:
    """Cut uint8 (planes, height, width, samples) into tiles, and make a whole JPEG of each.

    One sample is grey, and three become YCbCr 4:2:0. Each tile gets the best Huffman tables for it.
    Tiles at the image's edge repeat it, since a step there would ring into it. A tile whose values
    all equal `blank` is absent, and a CRC32C may follow each of the others.
    """
    if pixels.dtype != np.uint8 or pixels.shape[3] not in (1, 3):
        found = f"{pixels.shape[3]} of {pixels.dtype}"
        raise ArgumentError(f"JPEG takes 1 or 3 samples of uint8, not {found}")
    if max(tile) > LONGEST_EDGE:
        raise ArgumentError(f"a JPEG tile has at most {LONGEST_EDGE} pixels a side, not {tile}")
    route = device.encode if Kernel.takes(pixels) else host.encode
    return route(pixels, tile, quality, checksum, blank)


def working_bytes(size: int, tile: tuple[int, int], samples: int) -> int:
    """The most device memory that it takes to encode `size` bytes of whole tiles.

    Grey takes about 7.5 times `size`, and colour half of that. Only small tiles take much more.
    """
    return math.ceil(size / (math.prod(tile) * samples)) * device.Layout.of(tile, samples).bytes
