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
    band, samples = pixels[plane, row * height : (row + 1) * height], pixels.shape[3]
    padding = (0, height - len(band)), (0, -band.shape[1] % width), (0, 0)
    band = np.pad(band, padding, mode="edge") if any(map(any, padding)) else band
    cut = band.reshape(height, -1, width, samples).swapaxes(0, 1)
    tiles = np.empty(cut.shape, np.uint8)
    if band.strides[1:] == (samples, 1):
        tiles[:] = cut
    else:  # NumPy would loop over the samples of one pixel at a time.
        for sample in range(samples):
            tiles[..., sample] = cut[..., sample]
    return [
        b"" if values[0, 0, 0] == blank and (values == blank).all() else compress(values, quality)
        for values in tiles
    ]


def compress(tile: NDArray[np.uint8], quality: int) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(tile, quality, optimize=True))
