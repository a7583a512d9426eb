"""The value of any rank among each pixel's neighbours. NaN ranks above every number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gpuarrays.model import Block, Region, even_step
from gpuarrays.ndimage.footprint import Footprint, Runs
from gpuarrays.ndimage.padded import MOST_LOOKUPS, Padded, strides_of
from gpuarrays.runtime.arrays import address_of, module_of
from gpuarrays.runtime.kernel import THREADS, Kernel

SCRATCH = 4
"""The GPU sorts tiles of values wider than a byte in up to so many times the block's memory."""

_HISTOGRAM = Path(__file__).with_name("histogram.cu")
_NETWORKS = {9: "network.cu", 25: "network.cu", 49: "network_49.cu"}
"""By the number of their inputs."""
_BINS = 256
_MOST_BLOCKS = 1024
"""So many tiles at a time fill the largest GPU."""
_SHORTEST_STRIP = 48
_MOST_SORTED, _STACK = 600, 2**17
"""The host sorts windows of up to this many values, and so many values at a time."""
_HOST_STRIPS = 128


@dataclass(frozen=True, eq=False)
class Selection:
    footprint: Footprint
    rank: int
    runs: Runs

    def __call__(self, block: Block, place: Region) -> Block:
        padded, count = Padded(self.footprint, block, place), len(self.footprint.offsets)
        out = padded.empty()
        inputs = 2 * max(self.rank, count - 1 - self.rank) + 1
        if not Kernel.takes(block):
            (self._sort_on_host if count <= _MOST_SORTED else self._slide_on_host)(padded, out)
        elif inputs <= max(_NETWORKS):
            self._network(padded, out, next(size for size in _NETWORKS if size >= inputs))
        else:
            self._slide(padded, out)
        return padded.crop(out)

    def _network(self, padded: Padded, out: Block, inputs: int) -> None:
        starts = self.footprint.from_corner @ padded.strides
        lookups = (address_of(padded.flat) + starts * out.itemsize).tolist()
        words = math.ceil((padded.size - starts.max()) * out.itemsize / max(4, out.itemsize))
        Kernel(_HISTOGRAM.with_name(_NETWORKS[inputs]), f"median_{inputs}", (out.dtype,))(
            (math.ceil(words / THREADS),),
            *(out, words, len(lookups), inputs // 2 - self.rank, *lookups),
            *lookups[:1] * (MOST_LOOKUPS - len(lookups)),
        )

    def _slide(self, padded: Padded, out: Block) -> None:
        xp, axis, sorts = module_of(out), self.runs.axis, out.itemsize > 1
        count = len(self.footprint.offsets)
        counter_size = np.min_scalar_type(count).itemsize
        tile = _Tile(self, padded.results, THREADS // counter_size, sorts)
        strides = tile.strides if sorts else padded.strides
        last = np.subtract(padded.results, tile.edges)
        grids = [
            (-(-np.array(padded.results) // tile.edges), tile.edges, last, padded.strides),
            (tile.cells, 1, tile.cells, padded.strides),
            (tile.strips, tile.spacing, tile.edges, padded.strides),
            (tile.strips, tile.spacing, tile.edges, strides),
        ]
        sizes = [int(np.prod(counts)) for counts, *_ in grids]
        rows = [np.stack([n, step * by, end * by], 1)[::-1] for n, step, end, by in grids]
        runs = np.stack(self.runs.ends(strides), 1)
        table = xp.asarray(np.concatenate([runs, *rows, 0], axis=None))
        fields: list[int] = []
        for n, size in enumerate(sizes):
            fields += [address_of(table) + runs.nbytes + n * rows[0].nbytes, len(last), size]
        blocks, bin_size = min(sizes[0], _MOST_BLOCKS), 4 * math.ceil(sizes[1] / (4 * _BINS))
        scratch = [0, 0, 0]
        if sorts:
            cells, item_size = bin_size * _BINS, 2 * max(4, out.itemsize)
            blocks = max(1, min(blocks, SCRATCH * out.nbytes // (cells * (2 * item_size + 1))))
            scratch = [
                xp.asarray(np.packbits(tile.is_member(), bitorder="little")),
                xp.empty(2 * blocks * cells * item_size, "u1"),
                xp.empty(blocks * cells, "u1"),
            ]
        Kernel(_HISTOGRAM, "slide_histograms", (out.dtype,))(
            (blocks,),
            *(padded.flat, out, *fields, table, len(runs)),
            *map(int, (tile.spacing[axis], padded.strides[axis], strides[axis])),
            *(self.rank, counter_size, address_of(table) + table.nbytes - 8, bin_size, *scratch),
        )

    def _sort_on_host(self, padded: Padded, out: NDArray[Any]) -> None:
        starts = self.footprint.from_corner @ padded.strides
        size, step = padded.size - starts.max(), _STACK // len(starts)
        shifted = sliding_window_view(padded.flat[: padded.size], size)
        wide = np.promote_types(out.dtype, "i4") if out.itemsize < 4 else out.dtype  # For SIMD.
        for at in range(0, size, step):
            stack = shifted[starts, at : at + step].T.astype(wide, order="C")
            stack.sort()
            out[at : at + len(stack)] = stack[:, self.rank]

    def _slide_on_host(self, padded: Padded, out: NDArray[Any]) -> None:
        """As ``histogram.cu`` does for wide values, with all the strips of a tile in step."""
        tile, axis = _Tile(self, padded.results, _HOST_STRIPS, sorts=True), self.runs.axis
        is_member, step = tile.is_member(), tile.strides[axis]
        size = int(tile.cells.prod())
        bin_size = math.isqrt(size // 4) + 1
        bins, bin_count = np.empty(size, np.intp), math.ceil(size / bin_size)
        corners = np.argwhere(np.ones(tile.strips, bool)) * tile.spacing @ tile.strides
        strips, (leaves, enters) = np.arange(len(corners)), self.runs.ends(tile.strides)

        def count(offsets: NDArray[np.int64]) -> NDArray[np.intp]:
            found = bins[corners[:, None] + offsets] + strips[:, None] * bin_count
            return np.bincount(found.ravel(), None, len(strips) * bin_count).reshape(-1, bin_count)

        members = self.footprint.from_corner @ tile.strides
        batches = np.array_split(members, math.ceil(len(members) * len(strips) / _STACK))
        values, results = padded.shaped(padded.flat), padded.crop(out)
        pairs = zip(padded.results, tile.edges, strict=True)
        for origin in product(*([*range(0, n - edge, edge), n - edge] for n, edge in pairs)):
            cells = values[Region.whole(tile.cells).shift(origin).key].ravel()
            order, found = cells.argsort(kind="stable"), np.empty(size, cells.dtype)
            bins[order] = np.arange(size) // bin_size
            order = np.resize(order, (bin_count, bin_size))
            histogram = reduce(np.add, map(count, batches))
            for at in range(0, tile.spacing[axis] * step, step):
                if at:
                    histogram += count(enters + (at - step)) - count(leaves + (at - step))
                sums = histogram.cumsum(axis=1)
                chosen = (sums > self.rank).argmax(axis=1)
                rank = self.rank - (sums[strips, chosen] - histogram[strips, chosen])
                items = order[chosen]
                inside = is_member[(items - (corners + at)[:, None]).clip(-1, size)]
                nth = (inside.cumsum(axis=1) > rank[:, None]).argmax(axis=1)
                found[corners + at] = cells[items[strips, nth]]
            whole = Region.whole(tile.edges)
            results[whole.shift(origin).key] = found.reshape(tile.cells)[whole.key]


class _Tile:
    """A box of results, made of up to `lanes` strips along the footprint's runs.

    Its cells are the values that it depends on. If they are to be sorted, it is compact, and
    otherwise it follows the order of memory.
    """

    def __init__(self, selection: Selection, shape: Sequence[int], lanes: int, sorts: bool) -> None:
        self.footprint = selection.footprint
        window, axis = np.array(self.footprint.box.shape), selection.runs.axis
        self.spacing, self.strips = np.ones_like(window), np.ones_like(window)
        length = max(_SHORTEST_STRIP, window[axis] * (1 if sorts else 4))
        self.spacing[axis] = even_step(shape[axis], length)
        others = [n for n in reversed(range(len(shape))) if n != axis]
        across = sorted((n for n in others if sorts and window[n] > 1), key=shape.__getitem__)
        for turn, n in enumerate([*across, *(n for n in others if n not in across), axis]):
            share = round(lanes ** (1 / max(1, len(across) - turn)))
            self.strips[n] = min(shape[n] // self.spacing[n], share)
            lanes //= self.strips[n]
        self.edges = self.strips * self.spacing
        self.cells = self.edges + window - 1
        self.strides = strides_of(self.cells)

    def is_member(self) -> NDArray[np.bool_]:
        """For each distance in cells from a window's corner, and on to the end of a word."""
        table = np.zeros((self.cells.prod() // 32 + 1) * 32, bool)
        table[self.footprint.from_corner @ self.strides] = True
        return table
