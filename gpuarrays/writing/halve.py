"""Makes each level from the one before: any of z, y and x are halved, rounding up."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.model import Block, along, grid_shape
from gpuarrays.runtime.arrays import as_computable, module_of, planes_fields
from gpuarrays.runtime.kernel import Kernel

Method = Literal["mean", "mode"]

_SOURCE = Path(__file__).with_suffix(".cu")
_BAND = 1 << 19
"""The host makes about this many values at a time, so that its temporaries stay in the cache."""


def shrink(method: Method, step: Sequence[int], block: Block) -> Block:
    """Halve z, y and x until each is shorter by its `step`, which is a power of two."""
    for done in range(max(step).bit_length() - 1):
        axes = (axis for axis, by in zip("zyx", step, strict=True) if by >> done > 1)
        block = halve(block, method, "".join(axes))
    return block


def halve(block: Block, method: Method, axes: str = "yx") -> Block:
    """Halve those of the block's last axes, z, y and x, that `axes` names.

    Each value is the mean of those under it, rounded half to even, or the commonest of them. Of
    several that are as common, it is the first in C order.
    """
    steps = [1 + (axis in axes) for axis in "zyx"]
    shape = grid_shape(block.shape, [*[1] * block.ndim, *steps][-block.ndim :])
    planes = as_computable(block).reshape(-1, *block.shape[-2:])
    depth = block.shape[-3] if "z" in axes else 1
    out = module_of(block).empty((math.prod(shape[:-2]), *shape[-2:]), planes.dtype)
    if Kernel.takes(planes):
        name = f"halve_{'volumes' if 'z' in axes else 'planes'}_by_{method}"
        fields = *planes_fields(planes), depth, *steps[1:], out
        Kernel(_SOURCE, name, (planes.dtype,))((len(out) * out.shape[1],), *fields)
    else:
        rows = max(1, _BAND // out.shape[2])
        reduce = _mean if method == "mean" else _mode

        def make(at: tuple[int, int]) -> None:
            (volume, z), top = divmod(at[0], (depth + 1) // 2), at[1]
            pair = planes[volume * depth :][:depth][2 * z : 2 * z + 2]
            band = pair[:, steps[1] * top : steps[1] * (top + rows)]
            out[at[0], top : top + rows] = reduce(_padded(band, steps), steps)[0]

        map_on_all_cores(make, [*itertools.product(range(len(out)), range(0, out.shape[1], rows))])
    return out.astype(block.dtype, copy=False).reshape(shape)


def _padded(band: NDArray[Any], steps: Sequence[int]) -> NDArray[Any]:
    """Repeating an odd edge makes its values the mean of those that exist."""
    odd = np.mod(band.shape, steps)
    return np.pad(band, [(0, n) for n in odd], mode="edge") if odd.any() else band


def _mean(band: NDArray[Any], steps: Sequence[int]) -> Any:
    """As ``Mean`` in halve.cu."""
    count, bits = math.prod(steps), steps.count(2)
    if band.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            return _sums(band / count, steps, band.dtype)
    if band.itemsize < 8:
        parts = _sums(band, steps, np.dtype(f"{band.dtype.kind}{2 * band.itemsize}"))
        floor = parts >> bits
    else:
        parts = _sums(band & (count - 1), steps, band.dtype)
        floor = _sums(band >> bits, steps, band.dtype) + (parts >> bits)
    return floor + ((parts & (count - 1)) + (floor & 1) > count // 2)


def _sums(band: NDArray[Any], steps: Sequence[int], dtype: np.dtype[Any]) -> Any:
    for axis in (axis for axis, step in enumerate(steps) if step == 2):
        band = np.add(*(band[along(axis, slice(n, None, 2))] for n in (0, 1)), dtype=dtype)
    return band


def _mode(band: NDArray[Any], steps: Sequence[int]) -> Any:
    """As ``Mode`` in halve.cu."""
    down, across = steps[1:]
    corners = itertools.product(range(steps[0]), (0, down - 1), (0, across - 1))
    values = [np.ascontiguousarray(band[z : z + 1, y::down, x::across]) for z, y, x in corners]
    best, most = values[0], np.zeros(values[0].shape, "u1")
    for n, value in enumerate(values[:-1]):
        repeats = sum((value == later).view("u1") for later in values[n + 1 :])
        best, most = np.where(repeats > most, value, best) if n else best, np.maximum(repeats, most)
    return best
