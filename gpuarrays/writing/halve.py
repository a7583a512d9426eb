"""Makes each level from the one before: y and x are halved, rounding up."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import as_computable, module_of, planes_fields
from gpuarrays.runtime.kernel import Kernel

Method = Literal["mean", "mode"]

_SOURCE = Path(__file__).with_suffix(".cu")
_BAND = 1 << 19
"""The host makes about this many values at a time, so that its temporaries stay in the cache."""


def halved(length: int) -> int:
    return (length + 1) // 2


def halve(block: Block, method: Method) -> Block:
    """Of each 2 x 2 in the last two axes, the mean rounded half to even, or the commonest value."""
    *leading, height, width = block.shape
    planes = as_computable(block).reshape(-1, height, width)
    out = module_of(block).empty((len(planes), halved(height), halved(width)), planes.dtype)
    if Kernel.takes(planes):
        kernel = Kernel(_SOURCE, f"halve_by_{method}", (planes.dtype,))
        kernel((len(out) * out.shape[1],), *planes_fields(planes), out)
    else:
        step = max(1, _BAND // out.shape[2])
        bands = [(n, y, y + step) for n in range(len(out)) for y in range(0, out.shape[1], step)]
        map_on_all_cores(partial(_band, _mean if method == "mean" else _mode, planes, out), bands)
    return out.astype(block.dtype, copy=False).reshape(*leading, *out.shape[1:])


def _band(
    reduce: Callable[[Any], Any], planes: NDArray[Any], out: NDArray[Any], at: tuple[int, int, int]
) -> None:
    plane, top, bottom = at
    band = planes[plane, 2 * top : 2 * bottom]
    if any(odd := [length % 2 for length in band.shape]):
        # Repeating an odd edge makes its pixels the mean of those that exist.
        band = np.pad(band, [(0, n) for n in odd], mode="edge")
    out[plane, top:bottom] = reduce(band)


def _mean(band: NDArray[Any]) -> Any:
    """As ``mean_of`` in halve.cu."""
    if band.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            return _sums(band / 4, band.dtype)
    if band.itemsize < 8:
        quarters = _sums(band, np.dtype(f"{band.dtype.kind}{2 * band.itemsize}"))
        floor = quarters >> 2
    else:
        quarters = _sums(band & 3, band.dtype)
        floor = _sums(band >> 2, band.dtype) + (quarters >> 2)
    return floor + ((quarters & 3) + (floor & 1) > 2)


def _sums(band: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    rows = np.add(band[::2], band[1::2], dtype=dtype)
    return rows[:, ::2] + rows[:, 1::2]


def _mode(band: NDArray[Any]) -> Any:
    a, b, c, d = (np.ascontiguousarray(band[y::2, x::2]) for y in (0, 1) for x in (0, 1))
    return np.select([(a == b) | (a == c) | (a == d), (b == c) | (b == d), c == d], [a, b, c], a)
