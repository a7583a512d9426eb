"""Undoes a TIFF predictor and a foreign byte order on the host."""

from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Raw


def samples_of(stored: NDArray[Any], encoding: Raw) -> NDArray[Any]:
    """`stored` holds the bytes, viewed as (rows, columns, samples) of the native type."""
    if encoding.predictor == "float":  # It has a byte order of its own.
        return np.asarray(imagecodecs.floatpred_decode(stored.copy(), axis=-2))
    if encoding.predictor == "none":
        return stored.view(stored.dtype.newbyteorder()) if encoding.swapped else stored
    bits = stored.view(f"u{stored.itemsize}")  # Even floats are summed as integers.
    differences = bits.byteswap() if encoding.swapped else bits.copy()
    imagecodecs.delta_decode(differences, axis=1, out=differences)
    return differences.view(stored.dtype)
