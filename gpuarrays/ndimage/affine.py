"""An affine transform as an operation on blocks, and the choice of those blocks."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import map_regions
from gpuarrays.graph.find_source import chain_of, planned_device
from gpuarrays.graph.pieces import Piecewise
from gpuarrays.graph.windows import Window, count_values
from gpuarrays.model import Block, Chunks, Region, even_step
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.ndimage.spline import FARTHEST, Lattice, Spline
from gpuarrays.runtime.arrays import module_of
from gpuarrays.workers.target import block_size

_WINDOW_BLOCKS, _WORKING_BLOCKS = 1.5, 8
"""The most that a window takes, alone and with its coefficients, over the size of a block."""
_READS_PER_WINDOW = 32
"""Starting a read costs about as much as this part of the largest window."""
_WORTH_HALVING = 0.9
"""A box is cut if that brings its cost below this share."""
_MOSTLY_HALO = 0.8
"""A window that is too large stays so if a cut would leave more than this share of it."""
_SMALLEST_WINDOW, _MOST_BLOCKS = 1 << 20, 1 << 20


def largest_window(array: da.Array, spline: Spline) -> int:
    """How many of an array's values a task reads at a time."""
    size, own = block_size(planned_device(array)), array.itemsize
    return int(size * min(_WINDOW_BLOCKS / own, _WORKING_BLOCKS / (own + spline.bytes_per_input)))


def transform(
    array: Any,
    spline: Spline,
    shape: tuple[int, ...],
    matrix: NDArray[Any],
    offset: NDArray[Any],
    before: Any = 0,
    *,
    planes: Sequence[int] = (),
) -> Any:
    """The values at ``offset + matrix @ (index + before)``, for each index in `shape`.

    An axis that this leaves alone is not interpolated, and neither is any of `planes`.
    """
    before = np.broadcast_to(before, len(shape))
    with np.errstate(all="ignore"):
        farthest = abs(offset) + abs(matrix) @ (abs(before) + shape)
    if not (farthest < FARTHEST).all():
        raise ArgumentError("the transform has to give finite coordinates below 2**52")
    kept = list(planes)
    if len(shape) == array.ndim and (spline.order < 3 or spline.prefilter):
        same = matrix == np.eye(array.ndim)
        in_place = (offset + before == 0) & np.less_equal(shape, array.shape)
        kept = np.flatnonzero(same.all(0) & same.all(1) & in_place).tolist()
    if len(kept) == array.ndim:  # A copy or a crop. The kernel needs an axis to go along.
        kept.remove(shape.index(max(shape)))
        spline = replace(spline, order=0, prefilter=False)
    rows, columns = ([n for n in range(count) if n not in kept] for count in matrix.shape)
    lattice = Lattice(
        tuple(map(tuple, matrix[np.ix_(rows, columns)].tolist())),
        tuple(offset[rows].tolist()),
        tuple(before[columns].tolist()),
        Region(()),
    )
    spline = replace(spline, axes=tuple(rows))
    scales = tuple(map(tuple, abs(matrix).tolist()))
    op = _Affine(shape, spline.dtype, spline, lattice, tuple(columns), scales)
    if not isinstance(array, da.Array):
        return map_regions(op, array)
    # Blocks in memory can be cut anywhere, but a pixel's colours belong together.
    colours = tuple(int(n) if n <= MOST_SAMPLES else 1 for n in array.chunksize)
    tile = source.native_chunks if (source := chain_of(array)) else colours
    op = replace(op, tile=tile, most=largest_window(array, spline))
    return map_regions(op, array, chunks=_chunks(op, array))


@dataclass(frozen=True, eq=False)
class _Affine(Piecewise):
    spline: Spline
    lattice: Lattice
    axes: tuple[int, ...]
    """Those of the result that the lattice spans."""
    scales: tuple[tuple[float, ...], ...]
    """The magnitudes of the whole matrix."""
    tile: tuple[int, ...] = ()
    """The shape of what is decoded together."""
    most: int = 0
    """The values in a window. An eager array has neither this nor tiles."""

    def needs(self, region: Region) -> Sequence[Window]:
        points = self._points(region)
        bounds = [points.bounds(n) for n in range(len(self.spline.axes))]
        if len(self.axes) == len(self.shape) and region.size:
            region = Region.whole(self.spline.shape)
        return [self.spline.window(region, bounds) if region.size else self.spline.nothing]

    def apply(self, region: Region, *windows: Block) -> Block:
        (block,), (window,) = windows, self.needs(region)
        if not block.size:
            return self.spline.filled(block, region.shape)
        values, end = self.spline(block, window, self._points(region)), self.axes[-1] + 1
        xp = module_of(values)
        return xp.ascontiguousarray(
            xp.moveaxis(values, range(end - len(self.axes), end), self.axes)
        )

    def working_bytes(self, region: Region) -> int:
        read = count_values(self.needs(region)[0])
        return read * self.spline.bytes_per_input + region.size * self.spline.bytes_per_result

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        columns = zip(*self.scales, strict=True)
        edges = (inputs[0][np.argmax(column)] / max(1, *column) for column in columns)
        return tuple(max(1, min(int(e), n)) for e, n in zip(edges, self.shape, strict=True))

    def axis_to_halve(self, region: Region) -> int | None:
        read = count_values(self.needs(region)[0])
        return self.best_cut(region.shape, read, self.most)

    def best_cut(
        self, shape: Sequence[int], read: float, most: float, *, must: bool = False
    ) -> int | None:
        """The axis along which to halve a box that reads `read` values, if it needs it or gains."""
        start = self.most / _READS_PER_WINDOW
        if read <= min(start, most) and not must:
            return None
        halves = {n: (*shape[:n], s / 2, *shape[n + 1 :]) for n, s in enumerate(shape) if s > 1}
        costs = {n: 2 * (self._cost(half) + start) for n, half in halves.items()}
        if not must:
            gain = _WORTH_HALVING * (self._cost(shape) + start)
            smaller = _MOSTLY_HALO * math.prod(self.extents(shape)) if read > most else 0
            costs = {
                n: cost
                for n, cost in costs.items()
                if cost < gain or math.prod(self.extents(halves[n])) < smaller
            }
        return min(costs, key=costs.__getitem__, default=None)

    def extents(self, shape: Sequence[float], *, halo: bool = True) -> list[float]:
        """The shape of the window of a box, in an input that has no end."""
        return [
            sum(scale * (length - 1) for scale, length in zip(row, shape, strict=True))
            + (1 + 2 * self.spline.reach * (halo and axis in self.spline.axes))
            for axis, row in enumerate(self.scales)
        ]

    def _cost(self, shape: Sequence[float]) -> float:
        """The values that are decoded for a box, on average."""
        axes = zip(self.extents(shape), self.tile, self.spline.shape, strict=True)
        return math.prod(max(extent, min(extent + tile - 1, n)) for extent, tile, n in axes)

    def _points(self, region: Region) -> Lattice:
        return self.lattice._replace(box=Region(tuple(region.spans[axis] for axis in self.axes)))


def _chunks(op: _Affine, array: da.Array) -> Chunks:
    """The input's own if they suit the transform, and else those that read it least often."""
    if not math.prod(op.shape):
        return tuple((length,) for length in op.shape)
    block = math.prod(array.chunksize)
    if op.shape == array.shape:
        under = math.prod(map(max, op.extents(array.chunksize, halo=False), array.chunksize))
        if _WORTH_HALVING * under <= block and op.dtype.itemsize <= 4 * array.itemsize:
            return array.chunks  # type: ignore[no-any-return]
    most = min(op.most, max(_WINDOW_BLOCKS * block, _SMALLEST_WINDOW))
    largest = max(1, block_size(planned_device(array)) // op.dtype.itemsize)
    touched = _touched(op)
    steps, coarse = [max(1, len(span)) for span in touched], list(op.shape)

    def cut(shape: Sequence[int]) -> int | None:
        read = math.prod(map(min, op.extents(shape), array.shape))
        return op.best_cut(shape, read, most, must=math.prod(shape) > largest)

    while (axis := cut(steps)) is not None:
        # The last cut need not take a whole half.
        lengths = range(-(-steps[axis] // 2), steps[axis])
        shapes = ([*steps[:axis], n, *steps[axis + 1 :]] for n in lengths[:: len(lengths) // 8 + 1])
        half, *longer = shapes
        steps = [half, *itertools.takewhile(lambda shape: cut(shape) is None, longer)][-1]
    while math.prod(coarse) > largest and coarse != steps:
        axis = int(np.argmax(np.divide(coarse, steps)))
        coarse[axis] = max(steps[axis], -(-coarse[axis] // 2))
    runs = [
        [(span.start, wide), (len(span), step), (length - span.stop, wide)]
        for span, step, wide, length in zip(touched, steps, coarse, op.shape, strict=True)
    ]
    count = math.prod(sum(-(-length // step) for length, step in axis) for axis in runs)
    if count > _MOST_BLOCKS:
        raise ArgumentError(
            f"the transform would take {count:,} blocks for a result of {op.shape}. Check the "
            "matrix, which maps the result's indices to the input's, and output_shape"
        )
    return tuple(tuple(itertools.chain(*itertools.starmap(_sizes, axis))) for axis in runs)


def _touched(op: _Affine) -> Region:
    """The part of the result that needs small blocks: a reduction may leave most of it empty."""
    whole, matrix = Region.whole(op.shape), np.array(op.lattice.matrix)
    is_repeated = "constant" not in op.spline.mode and op.spline.mode != "nearest"
    if is_repeated or np.linalg.matrix_rank(matrix) < len(op.axes):
        return whole
    inverse, reach = np.linalg.pinv(matrix), op.spline.reach
    half = np.take(op.spline.shape, op.spline.axes) / 2
    centres = inverse @ (half - op.lattice.offset) - op.lattice.before
    for axis, centre, radius in zip(op.axes, centres, abs(inverse) @ (half + reach), strict=True):
        start, stop = np.clip([centre - radius, centre + radius + 1], 0, op.shape[axis])
        if stop - start < op.shape[axis] / 2:
            whole = whole.replace(axis, range(int(start), int(stop)))
    return whole


def _sizes(length: int, most: int) -> list[int]:
    step = even_step(length, most) if length else 1
    return [min(step, length - start) for start in range(0, length, step)]
