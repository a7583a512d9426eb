"""From pixels to baseline JPEG tiles, with the same bytes as libjpeg-turbo on either device."""

import math
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.codecs.encode import Packed
from gpuarrays.model import Block
from gpuarrays.runtime import pinned
from gpuarrays.runtime.arrays import module_of


def encode(
    pixels: Block,
    tile: tuple[int, int],
    quality: int,
    *,
    checksum: bool = False,
    blank: int | None = None,
) -> Packed:
    """Cut uint8 (planes, height, width, samples) into tiles, and make a whole JPEG of each.

    One sample is grey, and three become YCbCr 4:2:0. Tiles at the image's edge repeat it, since a
    step there would ring into it. A tile whose values all equal `blank` is absent, and a CRC32C may
    follow each of the others.
    """
    on_host = pinned.download(pixels)
    rows = np.ndindex(len(on_host), math.ceil(on_host.shape[1] / tile[0]))
    encoded = map_on_all_cores(partial(_row_on_host, on_host, tile, quality, blank), rows)
    packed = Packed.of((stream for row in encoded for stream in row), checksum=checksum)
    return Packed(module_of(pixels).asarray(packed.data), packed.lengths)


def working_bytes(size: int) -> int:
    """The most device memory that it takes to encode `size` bytes of pixels."""
    return 4 * size


def _row_on_host(
    pixels: NDArray[Any], tile: tuple[int, int], quality: int, blank: int | None, at: Any
) -> list[bytes]:
    (height, width), (plane, row) = tile, at
    band, streams = pixels[plane, row * height : (row + 1) * height], []
    values = np.empty((height, width, band.shape[2]), np.uint8)
    for left in range(0, band.shape[1], width):
        part = band[:, left : left + width]
        rows, columns, samples = part.shape
        if part.strides[1:] == (samples, 1):
            values[:rows, :columns] = part
        else:  # NumPy would loop over the samples of one pixel at a time.
            for sample in range(samples):
                values[:rows, :columns, sample] = part[..., sample]
        values[:rows, columns:] = values[:rows, columns - 1 : columns]
        values[rows:] = values[rows - 1]
        absent = values[0, 0, 0] == blank and (values == blank).all()
        streams.append(b"" if absent else _compress(values, quality))
    return streams


def _compress(tile: NDArray[np.uint8], quality: int) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(tile, quality, optimize=True))
