"""Unsigned integers that sort as values do, with NaN last. ``numbers.cuh`` is the GPU's twin."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def keys_of(values: NDArray[Any]) -> NDArray[Any]:
    bits, top = values.view(f"u{values.itemsize}"), _top_bit(values.dtype)
    if values.dtype.kind != "f":
        return bits ^ top if values.dtype.kind == "i" else bits
    keys = np.where(bits & top, ~bits, bits | top)
    keys[np.isnan(values)] = np.iinfo(keys.dtype).max
    return keys


def values_of(keys: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    keys, top = keys.astype(f"u{dtype.itemsize}"), _top_bit(dtype)
    if dtype.kind == "f":
        return np.where(keys & top, keys ^ top, ~keys).view(dtype)
    return (keys ^ top if dtype.kind == "i" else keys).view(dtype)


def _top_bit(dtype: np.dtype[Any]) -> Any:
    return np.dtype(f"u{dtype.itemsize}").type(1 << 8 * dtype.itemsize - 1)
