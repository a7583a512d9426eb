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


def moments_of(runs: Runs, region: Region, with_box: bool) -> dict[str, Columns]:
    """In the whole array's coordinates.

    "box" has minus the first index, and one past the last, for each axis from the last.
    """
    ndim, starts = len(region.shape), region.start[::-1]
    count = place(ndim, ndim) + 1
    sums, box = (_by_kernel if Kernel.takes(runs.start) else _on_host)(runs)
    sums = download(sums[:count])
    if ndim > 3:  # The further axes have a length of 1.
        sums = np.pad(sums, ((0, count - len(sums)), (0, 0)))
    sums = wide_enough(sums, int(sums[0].max()) * max(span.stop for span in region) ** 2)
    for j, start in enumerate(starts, 1):
        if start:
            sums[place(j, j)] += start * (2 * sums[place(0, j)] + start * sums[0])
            for i in {*range(ndim + 1)} - {j}:
                sums[place(i, j)] += start * sums[place(0, i)]
    if not with_box:
        return {"moments": sums}
    sides = np.tile([[side] for n in starts for side in (-n, n + 1)], len(runs.label))
    sides[:6] += download(box[: 2 * ndim])
    return {"moments": sums, "box": sides}


def covariance(count: Columns, a: Columns, b: Columns, products: Columns) -> Columns:
    """From the sums of two integer variables and of their products, with no cancellation."""
    n, exact = count.astype(float), (count * products - a * b).astype(float)
    # Floats are too coarse for the difference, but show where the integers have wrapped round.
    if (wrapped := abs(n * products - a.astype(float) * b - exact) > 2.0**62).any():
        count, a, b, products = (
            each[wrapped].astype(object) for each in np.broadcast_arrays(count, a, b, products)
        )
        exact[wrapped] = count * products - a * b
    return np.asarray(exact / (n * n))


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
    sides = -first, first + k - 1, -y, y, -z, z
    return (
        np.array([np.add.reduceat(each, runs.first) for each in sums]),
        np.array([np.maximum.reduceat(each, runs.first) for each in sides]),
    )
