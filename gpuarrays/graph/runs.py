"""The objects in one block, as runs: pixels of one value that follow each other in a row.

Runs are far fewer than pixels, so they are quick to join and small to keep. The part of an object
that is found in one block is a piece.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.model import Block, Device, Region
from gpuarrays.runtime.arrays import device_of, module_of
from gpuarrays.runtime.kernel import THREADS, WARP, Kernel
from gpuarrays.runtime.pinned import download, upload

Structure = NDArray[np.bool_] | None
"""Which neighbours connect, as in `scipy.ndimage.label`. With None, equal values are one object."""

_LONGEST, _PAINTERS, _BATCH = 256, 8, 16
"""As in ``runs.cu``."""
_MOST_ON_A_GPU = 2**32 - 1


class Runs(NamedTuple):
    """Those that are not background, in C order."""

    shape: tuple[int, ...]
    start: Block
    """The flat index of each run's first pixel."""
    further: Block
    """How many pixels follow that one, in a byte."""
    piece: Block
    """Pieces are numbered from 1, in the order of their first pixels."""

    @property
    def nbytes(self) -> int:
        return int(self.start.nbytes + self.further.nbytes + self.piece.nbytes)

    def map(self, function: Callable[[Block], Block]) -> Self:
        start, further, piece = map(function, (self.start, self.further, self.piece))
        return self._replace(start=start, further=further, piece=piece)

    def near(self, window: Region) -> Self:
        """All that a window needs. On the host, that is those from its first row to its last."""
        if not window.size or device_of(self.start) == "cuda":
            return self
        *leading, width = self.shape
        rows = [[span[end] for end in (0, -1)] for span in window.spans[:-1]]
        top, bottom = np.ravel_multi_index(rows, leading) if leading else (0, 0)
        low, high = self.start.searchsorted(np.array([top, bottom + 1], self.start.dtype) * width)
        return self.map(lambda array: array[low:high])

    def paint(self, values: Block, window: Region | None = None) -> Block:
        """The block, or a window of it, with ``values[n]`` for piece n. Piece 0 is background."""
        xp, window = module_of(values), window or Region.whole(self.shape)
        if not window.size:
            return xp.empty(window.shape, values.dtype)
        if not Kernel.takes(values):
            return self.near(window)._paint_on_host(values, window)
        out = xp.empty(window.shape, values.dtype)
        _launch("paint_background", values, -(-out.size // _BATCH), values, out, out.size)
        spans = xp.asarray(np.array([self.shape, window.start, window.shape]).T, order="C")
        fields = (*self._struct, self.piece, values, out, spans, len(self.shape))
        _launch("paint_runs", values, len(self.start) * _PAINTERS, *fields)
        return out

    @property
    def _struct(self) -> tuple[Any, ...]:
        return self.start, self.further, len(self.start)

    def _paint_on_host(self, values: Block, window: Region) -> Block:
        start, length, piece = self.start, self.further.astype(np.int16) + 1, self.piece
        if window.shape != self.shape:
            *leading, x = np.unravel_index(np.asarray(start), self.shape)
            *spans, across = window
            length = np.minimum(x + length, across.stop) - (x := np.maximum(x, across.start))
            kept = length > 0
            for along, span in zip(leading, spans, strict=True):
                kept &= (span.start <= along) & (along < span.stop)
            moved = [at[kept] - n for at, n in zip((*leading, x), window.start, strict=True)]
            start, length, piece = (
                np.ravel_multi_index(moved, window.shape),
                length[kept],
                piece[kept],
            )
        edges, colours = (
            np.zeros(2 * len(start) + 2, np.intp),
            np.full(2 * len(start) + 1, values[0]),
        )
        edges[1:-1:2], edges[2::2], edges[-1] = start, start + length, window.size
        colours[1::2] = values[piece]
        return colours.repeat(np.diff(edges)).astype(values.dtype, copy=False).reshape(window.shape)


class Unpainted(NamedTuple):
    """A block from which any window can be painted on its device. It may wait on the host."""

    runs: Runs
    values: NDArray[Any]
    device: Device

    def paint(self, window: Region) -> Block:
        send = partial(sent_to, self.device)
        return self.runs.near(window).map(send).paint(send(self.values), window)


def sent_to(device: Device, array: Block) -> Block:
    return array if device_of(array) == device else upload(array)


def find_pieces(block: Block, structure: Structure) -> tuple[Runs, Block]:
    """The runs of a block that is not empty, and the flat index of each piece's first pixel.

    The block is boolean if there is a structure, and else holds integers.
    """
    block = module_of(block).ascontiguousarray(block)
    return (_by_kernels if Kernel.takes(block) else _on_host)(block, structure)


def most_runs(shape: tuple[int, ...], structure: Structure) -> int:
    """How many a block of noise can have."""
    if _joins_rows(structure):
        return math.prod(shape[:-1]) * (shape[-1] // 2 + shape[-1] // _LONGEST + 1)
    return math.prod(shape)


def directions_of(structure: NDArray[np.bool_]) -> NDArray[np.int64]:
    """(directions, axes): of each two opposite steps that connect, the one to an earlier pixel."""
    steps = np.argwhere(structure) - 1
    return steps[: len(steps) // 2]


def _joins_rows(structure: Structure) -> bool:
    return structure is not None and bool(structure[(1,) * (structure.ndim - 1)][0])


def _launch(name: str, like: Block, threads: int, *fields: int | Block) -> None:
    if threads:
        _kernel(name, like.itemsize)((-(-threads // THREADS),), *fields)


@cache
def _kernel(name: str, itemsize: int) -> Kernel:
    return Kernel(Path(__file__).with_suffix(".cu"), name, (np.dtype(f"u{itemsize}"),))


def _last(sums: Block) -> int:
    return int(download(sums[-1:]).sum())


def _by_kernels(block: Block, structure: Structure) -> tuple[Runs, Block]:
    if block.size > _MOST_ON_A_GPU:
        raise ArgumentError(
            f"a block on the GPU may have {_MOST_ON_A_GPU:,} pixels, not {block.size:,}; "
            "pass a dask array with smaller chunks"
        )
    xp = module_of(block)
    # If a row's neighbours do not connect, each pixel has to be a run of its own.
    runs = list_runs(block, block.shape[-1] if structure is None or _joins_rows(structure) else 1)
    count = len(runs.start)
    forest = xp.zeros(count, np.uint32)
    if structure is None:
        table = xp.zeros(2 * count, np.uint32)
        _launch("join_equals", block, count, *runs._struct, forest, block, table, len(table))
    else:
        table = xp.asarray(np.vstack([block.shape, directions_of(structure)]), order="C")
        sizes = block.ndim, len(table) - 1
        _launch("join_neighbours", block, count, *runs._struct, forest, table, *sizes)
    del table
    roots = xp.cumsum(forest == 0, dtype=np.uint32)
    first = xp.empty(_last(roots), np.uint32)
    _launch("number_pieces", block, count, *runs._struct, forest, roots, runs.piece, first)
    return runs, first


def list_runs(block: Block, width: int) -> Runs:
    """Their pieces are yet to be filled in."""
    xp, words = module_of(block), block.size // WARP + 1
    edges, starts, counts = xp.empty((3, words), np.uint32)
    scan = (block, block.size, width, edges, starts)
    _launch("mark_runs", block, words, *scan, counts, 0, 0, 0)
    sums = xp.cumsum(counts, dtype=np.uint32)
    count = _last(sums)
    runs = Runs(block.shape, *(xp.empty(count, dtype) for dtype in ("u4", "u1", "u4")))
    _launch("list_runs", block, words, *scan, sums, *runs._struct)
    return runs


def _on_host(block: Block, structure: Structure) -> tuple[Runs, Block]:
    from scipy.ndimage import label

    flat = (block if structure is None else label(block, structure)[0]).ravel()
    is_edge = np.ones(flat.size + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_edge[1:-1])
    is_edge[:: block.shape[-1]] = is_edge[::_LONGEST] = True
    index = np.promote_types(np.min_scalar_type(flat.size), np.uint32)
    edges = np.flatnonzero(is_edge).astype(index)
    kept = flat[edges[:-1]] != 0
    start, further = edges[:-1][kept], (np.diff(edges)[kept] - 1).astype(np.uint8)
    piece = flat[start]
    del flat, is_edge, edges, kept
    if structure is None:
        _, firsts, piece = np.unique(piece, return_index=True, return_inverse=True)
        piece = (firsts.argsort().argsort() + 1)[piece]
    piece = piece.astype(index)
    is_first = np.diff(np.maximum.accumulate(piece), prepend=index.type(0)) > 0
    return Runs(block.shape, start, further, piece), start[is_first]
