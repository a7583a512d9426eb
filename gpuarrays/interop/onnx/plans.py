"""How any region of a result follows from the windows under it.

The windows lie on one grid over the whole image, and are combined in one order. So a value does not
depend on the region that it is computed in.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.graph.boundary import surround
from gpuarrays.interop.onnx.grid import Grid, Line
from gpuarrays.interop.onnx.stage import Chain, Shape
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import compact, module_of

Batches = Iterator[tuple[NDArray[np.intp], Block]]
"""The rows and columns of some windows, and their results."""


@dataclass(frozen=True)
class Plan:
    chain: Chain
    shapes: tuple[Shape, ...]
    """Of a window, with any channels last, and of each model's result for it."""
    axes: tuple[int, ...]
    """The image's y, x and any channel axis."""
    grid: Grid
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
        """The block, two copies as it is continued, the result with its sums, and a batch."""
        area = math.prod(region.shape[axis] for axis in self.order[:2])
        result = area * (math.prod(self.lengths[2:]) + 1) * max(4, self.chain.dtype.itemsize)
        pixels = self.under(region).size * itemsize
        return 3 * pixels + 2 * result + self.chain.working_bytes(self.shapes)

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
        for part, values in self.chain.results(take, len(kept), like, self.shapes[-1]):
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
        rest, dtype = self.lengths[2:], self.chain.dtype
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
        channels, dtype = self.lengths[2:], self.chain.dtype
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
