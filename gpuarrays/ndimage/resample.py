"""Changes the size of images by averaging over areas, or by taking the nearest value.

The axes are taken in turn. Every result adds up its pixels in order, so that its value depends on
neither the block round it nor the device.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import dask.array as da
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import map_regions
from gpuarrays.graph.find_source import chain_of, planned_device
from gpuarrays.graph.pieces import Piecewise
from gpuarrays.graph.windows import Window, window_of
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import as_computable, cast, device_of, module_of
from gpuarrays.runtime.kernel import THREADS, Kernel
from gpuarrays.workers.target import block_size

_SOURCE = Path(__file__).with_suffix(".cu")
_ROWS, _TILE = 4, 8 * THREADS
"""As in the kernel."""
_PIECE = 1 << 19
"""The values that the host resamples at a time."""
_MOST_IN_SINGLE = 32
"""A longer sum in single precision could miss a 16-bit mean by a level."""
_ROUNDING = 1e-14
_LONGEST_KEPT = 1 << 16
_TABLE_BYTES = 64
"""What it takes to work out one weight."""
_WINDOW_BLOCKS = 2
"""A region that covers more of the input's blocks than this is computed in pieces."""


class Taps(NamedTuple):
    """The pixels that make each result along an axis, as two arrays of (taps, results)."""

    indices: NDArray[np.int64]
    weights: NDArray[np.float64]
    """A result that has fewer pixels than others ends with zeros."""

    @classmethod
    def between(cls, low: NDArray[np.float64], high: NDArray[np.float64]) -> Self:
        """For the mean over each span. A pixel counts by its share of the span."""
        pixels = np.floor(low) + np.arange((np.ceil(high) - np.floor(low)).max())[:, None]
        shares = (np.minimum(pixels + 1, high) - np.maximum(pixels, low)).clip(0) / (high - low)
        return cls(np.where(shares > 0, pixels, pixels[0]).astype(np.int64), shares)


def rescale(array: Any, shape: tuple[int, ...], steps: tuple[float, ...], *, discrete: bool) -> Any:
    """Along each axis, result `i` covers the input from ``i * step`` to ``(i + 1) * step``.

    It is the mean of as much of that as there is, or the edge's value if there is none. A step
    below 1 interpolates linearly. If `discrete`, it is the value under the centre.
    """
    axes = _changed(array.shape, shape, steps)
    if not all(each.length and 0 < each.step < math.inf for each in axes):
        raise ArgumentError(f"cannot rescale an array of {array.shape} by steps of {steps}")
    if not axes:
        return array
    op = _Rescale(tuple(shape), array.dtype, axes, discrete)
    if not isinstance(array, da.Array):
        return map_regions(op, array)
    values = block_size(planned_device(array)) // array.itemsize
    if source := chain_of(array):
        most = _WINDOW_BLOCKS * max(values, math.prod(array.chunksize))
        op = replace(op, tile=source.native_chunks, most=most)
    return map_regions(op, array, chunks=op.chunks(array, values))


def resize(images: Block, out: Block, y: int, x: int, *, discrete: bool = False) -> None:
    """Fill `out` with images that differ from it along two axes."""
    steps = [images.shape[n] / out.shape[n] if n in (y, x) else 1 for n in range(out.ndim)]
    op = _Rescale(out.shape, out.dtype, _changed(images.shape, out.shape, steps), discrete)
    under = op.under(Region.whole(out.shape)).key[1:]

    def fill(part: slice) -> None:
        out[part] = op.apply(Region.whole(out[part].shape), images[part, *under])

    if device_of(out) == "cuda":
        fill(slice(None))
    else:
        count = max(1, _PIECE // max(images[0].size, out[0].size))
        map_on_all_cores(fill, (slice(n, n + count) for n in range(0, len(out), count)))


class _Axis(NamedTuple):
    """Some of the results along an axis that changes."""

    axis: int
    length: int
    """Of the input."""
    step: float
    results: range

    def spans(self, *, discrete: bool = False) -> tuple[NDArray[Any], NDArray[Any]]:
        """Where they start and stop in the input.

        A span is at least a pixel wide, which makes enlarging a linear interpolation.
        """
        reach, results = 0 if discrete else max(self.step, 1) / 2, self.results
        centres = (np.arange(results.start, results.stop, results.step) + 0.5) * self.step
        ends = np.array([centres - reach, centres + reach])
        # Five steps of 2.2 end at 11, and must not reach a NaN in the pixel that starts there.
        whole = np.rint(ends)
        low, high = np.where(abs(ends - whole) <= _ROUNDING * (centres + 1), whole, ends)
        low = low.clip(0, self.length - 1)
        return (np.floor(low), np.floor(low) + 1) if discrete else (low, high.clip(0, self.length))

    def tables(self, real: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Those of an ``Axis`` in the kernel, which hold the same weights as `Taps` does."""
        low, high = self.spans()
        first, stop = np.floor(low), np.ceil(high)
        shares = np.array([np.minimum(first + 1, high) - low, np.ones_like(low), high - (stop - 1)])
        pixels = np.array([first - first[0], stop - first], np.int64)
        return pixels, (shares / (high - low)).astype(real)

    def columns(self, shape: Sequence[int]) -> int:
        """How many results a block of the kernel can make, if it goes across this axis."""
        pixels = _TILE // math.prod(shape[self.axis + 1 :])
        fit = math.floor((pixels - 2 - max(self.step, 1)) / self.step) + 1
        return max(0, min(fit, 2 * pixels))


_kept_tables = lru_cache(16)(_Axis.tables)
"""A column of blocks has one table across, which takes longer to make than the kernel runs."""


def _changed(old: Sequence[int], new: Sequence[int], steps: Sequence[float]) -> tuple[_Axis, ...]:
    """In the order of their passes. Those that shrink go first, to keep the arrays small."""
    axes = [
        _Axis(n, before, float(step), range(after))
        for n, (before, after, step) in enumerate(zip(old, new, steps, strict=True))
        if (after, step) != (before, 1)
    ]
    return tuple(sorted(axes, key=lambda each: each.step < 1))


@dataclass(frozen=True, eq=False)
class _Rescale(Piecewise):
    axes: tuple[_Axis, ...]
    discrete: bool
    tile: tuple[int, ...] = ()
    """The shape of what is decoded together."""
    most: float = math.inf
    """The values in a window."""

    def under(self, region: Region) -> Region:
        for each in self.axes:
            span = region.spans[each.axis]
            ends = each._replace(results=span[:: max(1, len(span) - 1)])
            low, high = ends.spans(discrete=self.discrete)
            covered = range(int(low[0]), math.ceil(high[-1])) if span else range(0)
            region = region.replace(each.axis, covered)
        return region

    def needs(self, region: Region) -> Sequence[Window]:
        return [window_of(self.under(region))]

    def axis_to_halve(self, region: Region) -> int | None:
        """The one that crosses the most tiles, so that few are decoded twice."""
        if (under := self.under(region)).size <= self.most:
            return None
        tiles = np.divide(under.shape, self.tile) * np.greater(region.shape, 1)
        return int(tiles.argmax()) if tiles.max() > 1 else None

    def apply(self, region: Region, *windows: Block) -> Block:
        block, xp = windows[0], module_of(windows[0])
        if not region.size:
            return xp.empty(region.shape, self.dtype)
        axes = [each._replace(results=region.spans[each.axis]) for each in self.axes]
        if self.discrete:
            for each in axes:
                picks = each.spans(discrete=True)[0].astype(np.int64)
                block = block.take(xp.asarray(picks - picks[0]), each.axis)
            return block
        block = xp.ascontiguousarray(as_computable(block))
        parts = block[..., None].view(block.real.dtype)  # A complex value is two samples.
        parts = (_on_gpu if Kernel.takes(block) else _on_host)(parts, axes, self._real)
        return parts.view(block.dtype)[..., 0].astype(self.dtype, copy=False)

    @property
    def _real(self) -> np.dtype[Any]:
        is_long = any(each.step > _MOST_IN_SINGLE for each in self.axes)
        return np.dtype(np.finfo(np.result_type(self.dtype, "f8" if is_long else "f4")).dtype)

    def working_bytes(self, region: Region) -> int:
        shape, itemsize = list(self.under(region).shape), self.dtype.itemsize
        real = itemsize if self.discrete else np.result_type(self.dtype, self._real).itemsize
        # The window may have to be copied, and half precision is computed as single.
        sizes = [math.prod(shape) * (6 if self.dtype.char == "e" else itemsize)]
        largest, weights = math.prod(shape), 0
        for each in self.axes:
            count = region.shape[each.axis]
            weights = max(weights, count * (min(math.ceil(each.step), shape[each.axis]) + 1))
            shape[each.axis] = count
            is_last = each is self.axes[-1] and self.dtype.kind in "iu"
            sizes.append(math.prod(shape) * (itemsize if is_last else real + itemsize))
        pieces = 4 * real * min(_PIECE, max(largest, region.size))
        return max(map(sum, itertools.pairwise(sizes))) + pieces + _TABLE_BYTES * weights

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        """An enlarged tile is not counted whole, since its results cost more than reading it."""
        edges = list(inputs[0])
        for axis, _, step, _ in self.axes:
            edges[axis] = max(1, min(math.ceil(edges[axis] / max(step, 1)), self.shape[axis]))
        return tuple(edges)

    def chunks(self, array: da.Array, values: int) -> tuple[Any, ...]:
        """One block for each of the input's, or more if enlarging would take them past `values`."""
        chunks: list[Any] = list(array.chunks)
        room = max(1, values / max(1, math.prod(array.chunksize)))
        growth = room ** (1 / max(1, sum(each.step < 1 for each in self.axes)))
        for axis, _, step, _ in self.axes:
            length = self.shape[axis]
            if step * growth < 1:
                chunks[axis] = int(array.chunksize[axis] * growth)
            else:
                edges = {math.ceil(edge / step) for edge in itertools.accumulate(chunks[axis][:-1])}
                inner = sorted(edge for edge in edges if 0 < edge < length)
                chunks[axis] = tuple(np.diff([0, *inner, length]).tolist())
        return tuple(chunks)


def _on_gpu(block: Block, axes: list[_Axis], real: np.dtype[Any]) -> Block:
    """A launch goes down one axis, across one that has few samples after it, or both."""
    xp, dtype = module_of(block), block.dtype

    def fields(each: _Axis | None, unchanged: int) -> tuple[Any, ...]:
        if each is None:
            return 0, 0, unchanged, unchanged
        tables = (_kept_tables if len(each.results) <= _LONGEST_KEPT else _Axis.tables)(each, real)
        return *map(xp.asarray, tables), block.shape[each.axis], len(each.results)

    while axes:
        shape, first = list(block.shape), axes[0]
        down: _Axis | None = first
        across = next((each for each in axes[1:2] if each.axis == first.axis + 1), None)
        if not (across and across.columns(shape)):
            down, across = (None, first) if first.columns(shape) else (first, None)
        axes = axes[bool(down) + bool(across) :]
        for each in filter(None, (down, across)):
            shape[each.axis] = len(each.results)
        out = xp.empty(shape, real if axes else dtype)

        before, after = math.prod(shape[: first.axis]), math.prod(shape[first.axis + 1 :])
        y, x = fields(down, before), fields(across, after)
        samples = math.prod(shape[across.axis + 1 :]) if across else 1
        columns = across.columns(shape) if across else _TILE
        bands, pieces = -(-y[-1] // _ROWS), -(-x[-1] // columns)
        kernel = Kernel(_SOURCE, "resample", (block.dtype, real, out.dtype))
        grid = ((before if down else 1) * bands * pieces,)
        kernel(grid, block, *y, *x, samples, columns, pieces, bands, out)
        block = out
    return block


def _on_host(block: NDArray[Any], axes: list[_Axis], real: np.dtype[Any]) -> NDArray[Any]:
    for each, dtype in zip(axes, [*[real] * (len(axes) - 1), block.dtype], strict=True):
        indices, weights = (table.T for table in Taps.between(*each.spans()))
        used, count = weights > 0, len(each.results)
        starts = np.append(0, used.sum(axis=1).cumsum())
        rows = weights[used].astype(real), indices[used] - indices[0, 0], starts
        before, (length, *after) = block.shape[: each.axis], block.shape[each.axis :]
        lines = block.reshape(math.prod(before), length, -1)
        block = np.empty((*before, count, *after), dtype)
        matrix = sparse.csr_array(rows, (count, length))
        _multiply(matrix, lines, block.reshape(len(lines), count, -1))
    return block


def _multiply(matrix: Any, lines: NDArray[Any], out: NDArray[Any]) -> None:
    """The matrix times the middle axis, in pieces that stay in the cache."""
    outer, length, inner = lines.shape
    count = max(1, _PIECE // max(matrix.shape))
    width, height = min(inner, count), max(1, count // inner)
    order = (1, 0, 2) if width >= min(height, outer) else (1, 2, 0)  # Short runs copy slowly.
    for top, left in itertools.product(range(0, outer, height), range(0, inner, width)):
        key = np.s_[top : top + height, :, left : left + width]
        piece = np.ascontiguousarray(lines[key].transpose(order), matrix.dtype)
        sums = cast(matrix @ piece.reshape(length, -1), out.dtype)
        out[key].transpose(order)[...] = sums.reshape(-1, *piece.shape[1:])
