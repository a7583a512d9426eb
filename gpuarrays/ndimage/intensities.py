"""The sums and extremes of each channel over each object.

Integers are added exactly, 16 bits at a time. Floats are added as their differences from a pivot,
which is one of the object's own values, so that a large offset costs the deviation no precision.
"""

import math
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import numpy as np

from gpuarrays.model import Block
from gpuarrays.ndimage.moments import Columns
from gpuarrays.ndimage.runs import BATCH, Runs
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.kernel import THREADS, Kernel
from gpuarrays.runtime.pinned import download

_SOURCE = Path(__file__).with_name("intensities.cu")
_DIGIT = 16


def intensities_of(runs: Runs, values: Block, with_extremes: bool) -> dict[str, Columns]:
    """Of a volume with its channels last. Each result is (2, channels, rows), but for the pivots.

    "powers" has the sums of the values and of their squares, and "extremes" has minus the minimum,
    and the maximum.
    """
    add = _by_kernel if Kernel.takes(values) else _on_host
    is_wide = values.dtype.kind != "f" and 8 * values.itemsize > _DIGIT
    sums, extremes = add(runs, values, (0, 0, 0), with_extremes or is_wide)
    found = {"powers": sums[:2]} | ({"extremes": extremes} if with_extremes else {})
    if values.dtype.kind == "f":
        return found | {"pivots": sums[2]}
    if is_wide and (bits := int(extremes.max()).bit_length()) > _DIGIT:
        shifts = range(0, min(bits, 8 * values.itemsize), _DIGIT)
        found["powers"] = powers = np.zeros(sums[:2].shape, object)
        for a, b in combinations_with_replacement(shifts, 2):
            digits, products = add(runs, values, (a, b, shifts[-1]), False)[0][:2].astype(object)
            powers[0] += digits << a if a == b else 0
            powers[1] += products << a + b + (a != b)
    return found


def about(pivots: Columns, count: Columns, powers: Columns, own: Columns) -> Columns:
    """Powers that were taken about their `own` pivots, as they are about other ones."""
    shift, (sums, squares) = own - pivots, powers
    return np.array([sums + count * shift, squares + shift * (2 * sums + count * shift)])


def _by_kernel(
    runs: Runs, values: Block, shifts: tuple[int, int, int], with_extremes: bool
) -> tuple[Columns, Any]:
    xp, is_float, shape = (
        module_of(values),
        values.dtype.kind == "f",
        (values.shape[-1], len(runs.label)),
    )
    sums = xp.zeros((2 + is_float, *shape), float if is_float else np.int64)
    keys = xp.zeros((2, *shape), np.int64)
    Kernel(_SOURCE, "intensities", (values.dtype,))(
        (math.ceil(math.ceil(len(runs.row) / BATCH) * shape[0] / THREADS),),
        *(*runs.fields, runs.first, values, shape[0]),
        *(stride // values.itemsize for stride in values.strides),
        *(*shifts, sums, keys),
    )
    if not with_extremes:
        return download(sums), None
    return download(sums), download(xp.where(keys < 0, keys & (1 << 63) - 1, ~keys)).view(float)


@np.errstate(invalid="ignore", over="ignore")
def _on_host(
    runs: Runs, values: Block, shifts: tuple[int, int, int], with_extremes: bool
) -> tuple[Columns, Any]:
    is_float, shape = values.dtype.kind == "f", (values.shape[-1], len(runs.label))
    sums, extremes = np.zeros((3, *shape), float if is_float else np.int64), np.zeros((2, *shape))
    index, first = runs.pixels
    for channel in range(shape[0]):
        own = runs.gather(values[..., channel])
        if with_extremes:
            extremes[0, channel] = -np.minimum.reduceat(own, first).astype(float)
            extremes[1, channel] = np.maximum.reduceat(own, first)
        if is_float:
            sums[2, channel] = np.nan_to_num(own[first], posinf=0, neginf=0)
            a = b = own - np.repeat(sums[2, channel], np.diff(first, append=len(index)))
        elif not (top := shifts[2]):
            a = b = own.astype(np.int64)
        else:  # The highest digit keeps the sign.
            digits = (own >> n if n == top else own >> n & 0xFFFF for n in shifts[:2])
            a, b = (each.astype(np.int64) for each in digits)
        sums[:2, channel] = np.add.reduceat(a, first), np.add.reduceat(a * b, first)
    return sums, extremes
