"""Correlations on the host as products with banded matrices, which BLAS vectorises.

A tile and its margins lie flat in a buffer, where a line along any axis is

    target[i] = sum(weights[k] * source[i + k * stride] for k in range(len(weights)))

Where that runs off the end of a row it gives values that nothing uses, so no row needs a case of
its own, and a line over a whole tile is one call of `matmul` on a stack of small matrices.
"""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import per_process
from gpuarrays.graph.boundary import surround
from gpuarrays.model import Region, along, even_step
from gpuarrays.ndimage.line import Line
from gpuarrays.runtime.arrays import cast, integer_range

Array = NDArray[Any]

_TILE = 1 << 20
"""Values in a tile. Each takes the GIL four times, which is why they are larger than the L2."""
_FEWEST_VALUES, _FEWEST_WEIGHTS = 1 << 16, 4
"""Below either, SciPy is about as fast, or faster."""
_MOST_GROWTH = 4
"""Margins cost as much time and memory as the tile within them."""
_PRODUCT = 1 << 18
"""Up to this many multiplications, OpenBLAS keeps a product on the calling thread."""
_MOST_CALLERS = 48
"""NumPy's OpenBLAS has 128 buffers, of which its own threads keep up to 64. With more callers at
once than buffers it prints a warning, and can crash."""
_ROWS, _COLUMNS = 8, 32
"""The results that one band gives. More would multiply more zeros, fewer would idle registers."""
_WIDEST_STRIDE, _LONGEST_REACH = 4, 1 << 11
"""Beyond either, the band of `_by_columns` has too many zeros, or outgrows the cache."""
_SLACK = 1 << 15
"""How far the last product of `_by_columns` can reach beyond a tile, given the limits above."""
_CACHE_LINE = 64


def suits(lines: Sequence[Line], block: Array, place: Region, real: np.dtype[Any]) -> bool:
    """Whether `correlate` is faster here than SciPy, and gives its values."""
    if place.size < _FEWEST_VALUES or real.char not in "fd":
        return False
    taps = _taps(lines, block.ndim)
    tile = _tile(place.shape, taps)
    return (
        max(taps) >= _FEWEST_WEIGHTS
        and math.prod(_grown(tile, taps)) <= _MOST_GROWTH * math.prod(tile)
        and _stays_finite(lines, block, real)
    )


def correlate(
    lines: Sequence[Line], block: Array, place: Region, real: np.dtype[Any], dtype: np.dtype[Any]
) -> Array:
    """A place in the block after each line in turn, computed in `real` and returned as `dtype`."""
    taps = _taps(lines, block.ndim)
    tile = _tile(place.shape, taps)
    shape = _grown(tile, taps)
    strides = [math.prod(shape[line.axis + 1 :]) for line in lines]
    size = math.prod(shape)
    # What lies beyond a tile meets a band's zeros, so it has to be finite. In a buffer that
    # served two lines, it would feed on itself from tile to tile.
    buffers = [_zeros(size + _ROWS * max(strides) + _SLACK, real) for _ in range(len(lines) + 1)]
    stages = [buffer[:size].reshape(shape) for buffer in buffers]
    products = []
    for line, stride, pair in zip(lines, strides, itertools.pairwise(buffers), strict=True):
        reach = (len(line.weights) - 1) * stride
        size -= reach
        layout = _by_columns if stride <= _WIDEST_STRIDE and reach <= _LONGEST_REACH else _by_rows
        products.append(layout(line.weights, stride, size, *pair))

    continued, out = _continued(lines, block, place), np.empty(place.shape, dtype)
    result = stages[-1][Region.whole(tile).key]
    for corner in itertools.product(*map(_starts, place.shape, tile)):
        stages[0][...] = continued[Region.whole(shape).shift(corner).key]
        for line, product, pair in zip(lines, products, itertools.pairwise(stages), strict=True):
            if line.mode == "constant":
                first = place.start[line.axis] + corner[line.axis] - line.before
                _fill_outside(pair[0], line, first, block.shape[line.axis])
            with _callers():
                product()
            if line.divisor != 1:
                np.divide(pair[1], line.divisor, out=pair[1])
        out[Region.whole(tile).shift(corner).key] = cast(result, dtype)
    return out


@per_process()
def _callers() -> threading.Semaphore:
    return threading.Semaphore(_MOST_CALLERS)


def _stays_finite(lines: Sequence[Line], block: Array, real: np.dtype[Any]) -> bool:
    """A band's zeros would carry NaN or infinity beyond the weights' reach."""
    ends = (block.min(), block.max()) if block.dtype.kind == "f" else integer_range(block.dtype)
    gain = math.prod(max(1, sum(map(abs, line.weights))) for line in lines)
    values = [*ends, *(line.cval.real for line in lines if line.mode == "constant")]
    return all(2 * gain * abs(float(value)) < float(np.finfo(real).max) for value in values)


def _taps(lines: Sequence[Line], ndim: int) -> list[int]:
    counts = {line.axis: len(line.weights) for line in lines}
    return [counts.get(axis, 1) for axis in range(ndim)]


def _tile(shape: Sequence[int], taps: Sequence[int]) -> list[int]:
    """Halves the axis that is longest for its weights, so that the margins stay a small share."""
    tile = list(shape)
    while math.prod(tile) > _TILE:
        axis = max(range(len(tile)), key=lambda axis: (tile[axis] - 1) / taps[axis])
        tile[axis] = math.ceil(tile[axis] / 2)
    return tile


def _grown(tile: Sequence[int], taps: Sequence[int]) -> list[int]:
    return [length + count - 1 for length, count in zip(tile, taps, strict=True)]


def _starts(length: int, step: int) -> list[int]:
    """The last tile overlaps the one before, so that all have one shape."""
    return [*range(0, length - step, step), length - step]


def _continued(lines: Sequence[Line], block: Array, place: Region) -> Array:
    """All that the weights reach. Each line puts in its own constant, when its turn comes."""
    modes = ["nearest"] * block.ndim
    for line in lines:
        span = place.spans[line.axis]
        first = span.start - line.before
        place = place.replace(line.axis, range(first, first + len(span) + len(line.weights) - 1))
        modes[line.axis] = "nearest" if line.mode == "constant" else line.mode
    continued: Array = surround(block, place, [0] * block.ndim, modes, None)
    return continued


def _fill_outside(stage: Array, line: Line, first: int, length: int) -> None:
    """Put the constant wherever a stage that starts at `first` lies outside the block."""
    for outside in (slice(max(0, -first)), slice(length - first, None)):
        stage[along(line.axis, outside)] = line.cval.real


def _by_rows(
    weights: Sequence[float], stride: int, size: int, source: Array, target: Array
) -> Callable[[], Array]:
    """A band times panels of rows that are `stride` long, along which the vectors then run."""
    band = _band(weights, 1, _ROWS, source.dtype).T.copy()
    width = even_step(stride, _PRODUCT // band.size)
    stack = (math.ceil(size / (_ROWS * stride)), math.ceil(stride / width))
    steps = (_ROWS * stride, width, stride, 1)
    windows = _view(source, (*stack, band.shape[1], width), steps)
    return partial(np.matmul, band, windows, out=_view(target, (*stack, _ROWS, width), steps))


def _by_columns(
    weights: Sequence[float], stride: int, size: int, source: Array, target: Array
) -> Callable[[], Array]:
    """Windows times a band, for a stride too short to fill a vector, such as that of RGB."""
    band = _band(weights, stride, _COLUMNS, source.dtype)
    # BLAS takes no matrix whose rows overlap, so neighbouring windows go to different matrices.
    apart = math.ceil(len(band) / _COLUMNS)
    height = max(1, _PRODUCT // band.size)
    stack = (math.ceil(size / (height * apart * _COLUMNS)), apart)
    steps = (height * apart * _COLUMNS, _COLUMNS, apart * _COLUMNS, 1)
    windows = _view(source, (*stack, height, len(band)), steps)
    return partial(np.matmul, windows, band, out=_view(target, (*stack, height, _COLUMNS), steps))


def _band(weights: Sequence[float], stride: int, count: int, real: np.dtype[Any]) -> Array:
    """Column `n` holds the weights, `stride` apart, from row `n` on."""
    band = _zeros((count + (len(weights) - 1) * stride) * count, real)
    _view(band, (count, len(weights)), (count + 1, stride * count))[...] = weights
    return band.reshape(-1, count)


def _zeros(size: int, real: np.dtype[Any]) -> Array:
    """They start on a cache line, since a vector that straddles two is slower to load."""
    room = np.zeros(size + _CACHE_LINE, real)
    return room[-room.ctypes.data % _CACHE_LINE // real.itemsize :][:size]


def _view(buffer: Array, shape: Sequence[int], steps: Sequence[int]) -> Array:
    """Unlike `as_strided`, this checks that the view lies within the buffer."""
    strides = [step * buffer.itemsize for step in steps]
    return np.ndarray(shape, buffer.dtype, buffer.data, strides=strides)
