"""The pixels in each object's convex hull.

A block keeps only the corners of each object's left and right side in each plane. The right side is
mirrored, so that both are treated alike. As in scikit-image, the hull goes round the middles of the
pixels' edges, and holds the pixels whose centres are in it or on it.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block, Region
from gpuarrays.ndimage.moments import Columns
from gpuarrays.ndimage.runs import Runs, is_new
from gpuarrays.runtime.arrays import module_of, to_host

Points = tuple[NDArray[Any], Columns]
"""Labels in rising order, which may repeat, and some values for each."""


def corners_of(runs: Runs, region: Region) -> dict[str, Points]:
    xp, (depth, height, width) = module_of(runs.start), runs.shape
    first = xp.flatnonzero(is_new(runs.row, runs.start // width))
    last = xp.concatenate([first[1:], xp.full(1, len(runs.row))]) - 1
    row, line = runs.row[first], runs.start[first].astype(np.int64) // width
    z, y, (*corner, left) = line // height, line % height, region.start
    ends = runs.start[first], runs.start[last] + runs.length[last] - 1
    dtype, found = np.min_scalar_type(-max(span.stop for span in region)), {}
    for side, sign, end in zip(("left", "right"), (1, -1), ends, strict=True):
        x = sign * (end - line * width + left)
        kept = _convex(row.astype(np.int64) * depth + z, y, x)
        places = [at[kept] + n for at, n in zip((z, y)[-len(corner) :], corner, strict=True)]
        points = xp.stack([*places, x[kept]]).astype(dtype)
        found[side] = runs.label[to_host(row[kept])], to_host(points)
    return found


def pixels_in_hulls(label: NDArray[Any], left: Points, right: Points) -> Columns:
    if len(left[1]) == 3:
        return _in_solids(label, left, right)
    total = np.zeros(len(label), np.int64)
    for labels, points in left, right:
        row, (y, x) = np.cumsum(is_new(labels)) - 1, points.astype(np.int64)
        order = np.argsort(row * (y.max(initial=0) + 1) + y, kind="stable")
        first = np.flatnonzero(is_new(row, y := y[order]))
        row, y, x = row[first], y[first], np.minimum.reduceat(x[order], first)
        kept = _convex(row, y, x)
        total -= _first_columns(row[kept], y[kept], x[kept])
    first = np.flatnonzero(is_new(row))
    return np.asarray(total + np.maximum.reduceat(y, first) - y[first] + 1)


def _convex(side: Block, y: Block, x: Block) -> Block:
    """Which points are corners of their sides. They are sorted by side, and then by distinct y."""
    xp = module_of(x)
    kept, index = xp.ones(len(x), bool), xp.arange(len(x))
    side = xp.cumsum(is_new(side)) - 1
    while len(index) > 2:
        dy, dx = y[1:] - y[:-1], x[1:] - x[:-1]
        is_dent = (side[:-2] == side[2:]) & (dx[:-1] * dy[1:] >= dx[1:] * dy[:-1])
        dents, is_dented = xp.flatnonzero(is_dent) + 1, xp.zeros(len(kept), bool)
        kept[index[dents]], is_dented[side[dents]] = False, True
        rest = xp.flatnonzero(is_dented[side] & kept[index])
        index, side, y, x = index[rest], side[rest], y[rest], x[rest]
    return xp.flatnonzero(kept)


def _first_columns(row: Columns, y: Columns, x: Columns) -> Columns:
    """For each left side, the sum over its lines of the first column that is in the hull.

    Going round the pixels' edges moves a side out by half a pixel along x or along y, whichever
    takes it further.
    """
    is_first = is_new(row)
    dy, dx = np.where(is_first[1:], 1, np.diff(y)), np.where(is_first[1:], 0, np.diff(x))
    before, after = np.zeros((2, len(x)), np.int64)
    before[1:], after[:-1] = dx // (2 * dy), -dx // (2 * dy)
    sums = x - np.maximum(np.maximum(before, after), 0)
    offset = np.maximum(dy, abs(dx)) - 2 * dx
    sums[:-1] += (dy - 1) * x[:-1] - _floor_sums(dy - 1, -2 * dx, offset, 2 * dy)
    return np.add.reduceat(sums, np.flatnonzero(is_first))


def _floor_sums(n: Columns, a: Columns, b: Columns, m: Columns) -> Columns:
    """The sums of ``(a * k + b) // m`` for k below n, in as many steps as Euclid's algorithm."""
    total, index = np.zeros(len(n), np.int64), np.arange(len(n))
    while len(rest := np.flatnonzero(n)):
        index, n, m = index[rest], n[rest], m[rest]
        (slope, a), (offset, b) = np.divmod(a[rest], m), np.divmod(b[rest], m)
        total[index] += n * (n - 1) // 2 * slope + n * offset
        # What is left counts the points under a line, and so does the same with the axes swapped.
        (n, b), a, m = np.divmod(a * n + b, m), m, a
    return total


def _in_solids(label: NDArray[Any], left: Points, right: Points) -> Columns:
    """Qhull takes one object at a time."""
    from scipy.spatial import ConvexHull

    sides = (np.split(p.T, np.searchsorted(own, label[1:])) for own, p in (left, right))
    faces, counts = np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)]), []
    for near, far in zip(*sides, strict=True) if len(label) else ():
        points = np.concatenate([near, far * [1, 1, -1]])
        points -= points.min(axis=0)
        depth, height, width = points.max(axis=0) + 1
        doubled = (2 * points[:, None] + faces).reshape(-1, 3)
        hull = ConvexHull(doubled)
        # The faces' planes in integers, which make the test for a centre on a face exact.
        p, q, r = doubled[hull.simplices.T]
        normals = np.cross(q - p, r - p)
        normals *= np.sign((normals * hull.equations[:, :3]).sum(axis=1)).astype(int)[:, None]
        (nz, ny, nx), limits, count = 2 * normals.T, (normals * p).sum(axis=1), 0
        lines = np.arange(depth * height)[:, None]
        for some in np.array_split(lines, math.ceil(len(lines) * len(nx) / (1 << 20))):
            room = (limits - some // height * nz - some % height * ny).T
            reach = room // np.maximum(abs(nx), 1)[:, None]
            lengths = reach[nx > 0].min(axis=0) + reach[nx < 0].min(axis=0) + 1
            count += lengths.clip(0, width)[(room[nx == 0] >= 0).all(axis=0)].sum()
        counts.append(count)
    return np.array(counts, np.int64)
