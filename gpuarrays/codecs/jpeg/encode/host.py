"""JPEG tiles from libjpeg-turbo, on all cores."""

import math
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.codecs.encode import Packed


def encode(
    pixels: NDArray[Any], tile: tuple[int, int], quality: int, checksum: bool, blank: int | None
) -> Packed:
    rows = np.ndindex(len(pixels), math.ceil(pixels.shape[1] / tile[0]))
    encoded = map_on_all_cores(partial(_encode_row, pixels, tile, quality, blank), rows)
    return Packed.of((stream for row in encoded for stream in row), checksum=checksum)


def _encode_row(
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
        streams.append(b"" if absent else compress(values, quality))
    return streams


def compress(tile: NDArray[np.uint8], quality: int) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(tile, quality, optimize=True))
