"""Runs a function on overlapping windows of one size, and stitches or tabulates its results.

The windows lie on one grid over the whole image, and are combined in one order. So a value does not
depend on the region that it is computed in.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays.graph.boundary import surround
from gpuarrays.graph.find_source import planned_device
from gpuarrays.graph.regions import map_regions
from gpuarrays.graph.source import BlockOp
from gpuarrays.graph.tile_grid import Line, TileGrid
from gpuarrays.graph.windows import Window, window_of
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import compact, finish, module_of
from gpuarrays.workers.target import block_size

Shape = tuple[int, ...]
Batches = Iterator[tuple[NDArray[np.intp], Block]]
"""The rows and columns of some windows, and their results."""


class BatchFunction(Protocol):
    """A function of windows that have any channels last. It chooses its own batches."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def results(
        self, take: Callable[[slice], Block], count: int, like: Block, shape: Shape
    ) -> Iterator[tuple[slice, Block]]:
        """For parts of `count` windows, each `like` this one, their stacked results of `shape`.

        `take` gives a part's windows as a stack.
        """

    def working_bytes(self, shapes: tuple[Shape, ...]) -> int:
        """About how much memory a batch takes, given `Tiling.shapes`."""


def map_tiles(tiling: "Tiling", array: Any) -> Any:
    """Lazy in, lazy out; eager in, eager out."""
    op = _Tiled(tiling.arranged(tiling.lengths), tiling.function.dtype, tiling, array.itemsize)
    if not isinstance(array, da.Array):
        return finish(map_regions(op, array))
    return map_regions(op, array, chunks=_chunks(tiling, array))


@dataclass(frozen=True)
class Tiling:
    function: BatchFunction
    shapes: tuple[Shape, ...]
    """Of a window, with any channels last, of what the function makes of it on the way, and of its
    result."""
    axes: tuple[int, ...]
    """The image's y, x and any channel axis."""
    grid: TileGrid
    tiles: tuple[Line, ...]
    """Where the windows' results lie in the whole result."""
    blend: str | None
    """None if a window's result is no map, and so takes one place."""
    mode: str
    cval: Any
    fill: Any

    @property
    def lengths(self) -> tuple[int, ...]:
        """The result's shape, with y and x first."""
        return (*(line.length for line in self.tiles), *self.shapes[-1][2 if self.blend else 0 :])

    @property
    def order(self) -> tuple[int, ...]:
        """The result's axes, with y and x first."""
        ndim = len(self.lengths)
        return self.axes if self.blend and len(self.axes) == ndim else tuple(range(ndim))

    def arranged(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """From y and x first to the order of the result's axes."""
        return tuple(values[n] for n in np.argsort(self.order))

    def under(self, region: Region) -> Region:
        """What a region needs of the image: nothing, if the mask keeps none of its windows."""
        pairs = zip(self.grid.lines, self._pixels(self._kept(region)), strict=False)
        spans = [line.to_read(pixels) for line, pixels in pairs] or [range(0)] * 2
        spans += map(range, self.shapes[0][2:])
        return Region(tuple(spans[n] for n in np.argsort(self.axes)))

    def apply(self, region: Region, block: Block) -> Block:
        """A region of the result, from the block `under` it."""
        spans = tuple(region.spans[axis] for axis in self.order)
        assemble = self._placed if self.blend in (None, "crop") else self._blended
        values = assemble(module_of(block), Region(spans[:2]), self._batches(region, block))
        values = values[(slice(None), slice(None), *Region(spans[2:]).key)]
        return compact(values.transpose(np.argsort(self.order).tolist()))

    def working_bytes(self, region: Region, itemsize: int) -> int:
        """Two copies of the block as it is continued, the result with its sums, and a batch."""
        area = math.prod(region.shape[axis] for axis in self.order[:2])
        result = area * (math.prod(self.lengths[2:]) + 1) * max(4, self.function.dtype.itemsize)
        pixels = self.under(region).size * itemsize
        return 2 * pixels + 2 * result + self.function.working_bytes(self.shapes)

    def _used(self, line: Line) -> range:
        """The part of each window's result that reaches the whole."""
        core = range(-line.first, line.stride - line.first)
        return core if self.blend == "crop" else range(line.size)

    def _kept(self, region: Region) -> NDArray[np.intp]:
        """The row and the column of each window that has to run."""
        found = []
        for line, axis in zip(self.tiles, self.order, strict=False):
            span, used = region.spans[axis], self._used(line)
            first = (span.start - line.first - used.stop) // line.stride + 1
            last = (span.stop - 1 - line.first - used.start) // line.stride
            found.append(range(max(first, 0), min(last + 1, line.count) if region.size else 0))
        return self.grid.kept(*found)

    def _pixels(self, kept: NDArray[np.intp]) -> list[range]:
        pairs = zip(self.grid.lines, kept.T, strict=True)
        return [line.under(range(own.min(), own.max() + 1)) for line, own in pairs if own.size]

    def _batches(self, region: Region, block: Block) -> Batches:
        if not len(kept := self._kept(region)):
            return
        (down, across), (rows, columns) = self.grid.lines, self._pixels(kept)
        shift = -down.to_read(rows)[0], -across.to_read(columns)[0]
        wanted = Region((rows, columns)).shift(shift)
        image = surround(block.transpose(self.axes), wanted, (0, 0), (self.mode,) * 2, self.cval)
        corners = ((kept - kept.min(axis=0)) * (down.stride, across.stride)).tolist()

        def take(part: slice) -> Block:
            windows = [image[y : y + down.size, x : x + across.size] for y, x in corners[part]]
            return module_of(image).stack(windows)

        like = image[: down.size, : across.size]
        for part, values in self.function.results(take, len(kept), like, self.shapes[-1]):
            yield kept[part], values

    def _pieces(self, area: Region, batches: Batches) -> Iterator[tuple[Any, Any, Block]]:
        """Each window's place in the area, that part's place in the window, and its values."""
        used = Region(tuple(map(self._used, self.tiles)))
        for windows, values in batches:
            for n, window in enumerate(windows.tolist()):
                pairs = zip(self.tiles, window, area.start, strict=True)
                corner = [line.start(index) - start for line, index, start in pairs]
                place = used.shift(corner).clip(area.shape)
                part = place.shift([-n for n in corner]).key
                yield place.key, part, values[n][part]

    def _placed(self, xp: Any, area: Region, batches: Batches) -> Block:
        rest, dtype = self.lengths[2:], self.function.dtype
        if self.blend:
            result = xp.full(area.shape + rest, self.fill, dtype)
            for place, _, values in self._pieces(area, batches):
                result[place] = values
            return result
        result = xp.full((area.size, *rest), self.fill, dtype)
        for windows, values in batches:
            result[xp.asarray((windows - area.start) @ (area.shape[1], 1))] = values
        return result.reshape(area.shape + rest)

    def _blended(self, xp: Any, area: Region, batches: Batches) -> Block:
        channels, dtype = self.lengths[2:], self.function.dtype
        real, ones = np.promote_types(dtype, "f4"), (1,) * len(channels)
        weights = np.outer(*map(self._weights, self.tiles))
        weights = xp.asarray(weights.reshape(weights.shape + ones), real)
        sums, totals = xp.zeros(area.shape + channels, real), xp.zeros(area.shape + ones, real)
        for place, part, values in self._pieces(area, batches):
            sums[place] += values * weights[part]
            totals[place] += weights[part]
        skipped = totals == 0
        totals += skipped
        sums /= totals
        xp.copyto(sums, float(self.fill), where=skipped)
        return sums.astype(dtype, copy=False)

    def _weights(self, line: Line) -> NDArray[np.float64]:
        if self.blend == "mean":
            return np.ones(line.size)
        inward = np.minimum(np.arange(line.size), np.arange(line.size)[::-1])
        return np.interp(inward, [-1, line.size - line.stride], [0, 1])


def _chunks(tiling: Tiling, array: da.Array) -> Shape:
    """Whole windows over about a block of the image, or fewer if their results would be larger."""
    pairs = zip(tiling.axes, tiling.grid.lines, strict=False)
    counts = [min(n.count, -(-max(array.chunks[axis]) // n.stride)) for axis, n in pairs]
    down, across = (tile.stride for tile in tiling.tiles)
    each = down * across * math.prod(tiling.lengths[2:]) * tiling.function.dtype.itemsize
    most = max(1, block_size(planned_device(array)) // max(1, each))
    while math.prod(counts) > most:
        counts[counts.index(max(counts))] -= max(counts) // 2
    steps = (counts[0] * down, counts[1] * across, *tiling.lengths[2:])
    return tiling.arranged(steps)


@dataclass(frozen=True, eq=False)
class _Tiled(BlockOp):
    tiling: Tiling
    itemsize: int
    """The input's."""

    def needs(self, region: Region) -> Sequence[Window]:
        return [window_of(self.tiling.under(region))]

    def apply(self, region: Region, *windows: Block) -> Block:
        return self.tiling.apply(region, *windows)

    def working_bytes(self, region: Region) -> int:
        return self.tiling.working_bytes(region, self.itemsize)

    def native_chunks(self, *inputs: Shape) -> Shape:
        tiling = self.tiling
        each = zip(tiling.axes, tiling.grid.lines, tiling.tiles, strict=False)
        plane = (-(-inputs[0][axis] // line.stride) * tile.stride for axis, line, tile in each)
        return tiling.arranged((*plane, *tiling.lengths[2:]))
