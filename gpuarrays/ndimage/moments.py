"""Objects' moments and boxes. They are integers, so no order of adding changes them.

Number the variables from 0: the constant 1, the index along the last axis, along the one before,
and so on. Row ``place(i, j)`` of the moments is the sum of variable i times variable j.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Region
from gpuarrays.ndimage.runs import BATCH, Runs
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.kernel import THREADS, Kernel
from gpuarrays.runtime.pinned import download

Columns = NDArray[Any]
"""Several quantities, each with a value for every object: the objects are along the last axis."""


def place(i: int, j: int) -> int:
    return max(i, j) * (max(i, j) + 1) // 2 + min(i, j)


def wide_enough(integers: Columns, largest: int) -> Columns:
    """As Python's integers, if a result may be too large for 64 bits."""
    return integers.astype(object, copy=False) if largest >= 1 << 62 else integers


def moments_of(runs: Runs, region: Region) -> tuple[Columns, Columns]:
    """In the whole array's coordinates. The box is minus the first index, then one past the last,
    for each axis from the last.
    """
    ndim, rows = len(region.shape), len(runs.label)
    count = place(ndim, ndim) + 1
    found = (_by_kernel if Kernel.takes(runs.start) else _on_host)(runs)
    sums, box = download(found[0][:count]), download(found[1][: 2 * ndim]).astype(np.int64)
    if ndim > 3:
        sums = np.pad(sums, ((0, count - len(sums)), (0, 0)))
        box = np.concatenate([box, np.tile([[0], [1]], (ndim - 3, rows))])
    sums = wide_enough(sums, int(sums[0].max()) * max(span.stop for span in region) ** 2)
    for j, start in enumerate(reversed(region.start), 1):
        if start:
            sums[place(j, j)] += start * (2 * sums[place(0, j)] + start * sums[0])
            for i in {*range(ndim + 1)} - {j}:
                sums[place(i, j)] += start * sums[place(0, i)]
            box[2 * j - 2 : 2 * j] += [[-start], [start]]
    return sums, box


def covariance(count: Columns, a: Columns, b: Columns, products: Columns) -> Columns:
    """From the sums of two integer variables and of their products.

    They are first centred on the integers nearest their means, which is exact at any offset.
    """
    middle_a = (a + count // 2) // count
    middle_b = middle_a if b is a else (b + count // 2) // count
    rest_a, rest_b = a - middle_a * count, b - middle_b * count
    centred, n = (products - middle_a * b - middle_b * rest_a).astype(float), count.astype(float)
    return np.asarray((centred * n - rest_a.astype(float) * rest_b.astype(float)) / (n * n))


def _by_kernel(runs: Runs) -> tuple[Any, Any]:
    xp, rows = module_of(runs.start), len(runs.label)
    sums, box = xp.zeros((10, rows), np.int64), xp.full((6, rows), -(1 << 30), np.int32)
    grid = (math.ceil(len(runs.row) / BATCH / THREADS),)
    Kernel(Path(__file__).with_suffix(".cu"), "moments")(grid, *runs.fields, sums, box)
    return sums, box


def _on_host(runs: Runs) -> tuple[Columns, Columns]:
    (z, y, first), k = np.unravel_index(runs.start, runs.shape), runs.length
    steps = k * (k - 1) // 2
    x = first * k + steps
    xx = first * (x + steps) + steps * (2 * k - 1) // 3
    sums = k, x, xx, y * k, x * y, y * y * k, z * k, x * z, y * z * k, z * z * k
    sides = -first, first + k, -y, y + 1, -z, z + 1
    return (
        np.array([np.add.reduceat(each, runs.first) for each in sums]),
        np.array([np.maximum.reduceat(each, runs.first) for each in sides]),
    )
