"""Copies pieces of tiles on the host, without a release of the GIL for each small one."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Tiles
from gpuarrays.model.tiles import Column

_LARGE = 96 << 10
"""The bytes of a piece that is worth a copy of its own, which moves it once instead of twice."""
_MANY = 32
"""Copying small pieces together takes about this many calls."""
_SCRATCH, _ROW_BYTES = 16 << 20, 64
"""The most bytes on their way at once, and those of a row's indices. Patches may overlap, so the
stack's size does not bound them."""


def copy_pieces(stack: NDArray[Any], pieces: Tiles, slots: Column, out: NDArray[Any]) -> None:
    """Copy what each piece shares with `out` from its slot in `stack`. Both are contiguous."""
    top, left = np.maximum(pieces.top, 0), np.maximum(pieces.left, 0)
    height = np.minimum(pieces.top + pieces.rows, out.shape[1]) - top
    width = np.minimum(pieces.left + pieces.columns, out.shape[2]) - left
    pixel = out.shape[3] * out.itemsize
    small = height * width * pixel < _LARGE
    small &= np.count_nonzero(small) > _MANY
    for piece, slot in zip(pieces[~small], slots[~small].tolist(), strict=True):
        target, part = piece.overlap(out.shape)
        out[target] = stack[slot][part]
    if small.any():
        sources = (slots * stack.shape[1] + top - pieces.top) * stack.shape[2] + left - pieces.left
        targets = (pieces.plane * out.shape[1] + top) * out.shape[2] + left
        table = np.stack((sources, targets, height, width))[:, small]
        for group in _groups(table, pixel):
            _copy_rows(stack, out, group)


def _groups(table: Column, pixel: int) -> list[Column]:
    """The table in order of width, cut into parts that each need about `_SCRATCH` at most."""
    table = table[:, np.argsort(table[3])]
    heights, widths = table[2:]
    scratch = np.cumsum(heights * (2 * widths * pixel + _ROW_BYTES))
    return np.split(table, np.flatnonzero(np.diff(scratch // _SCRATCH)) + 1, axis=1)


def _copy_rows(stack: NDArray[Any], out: NDArray[Any], table: Column) -> None:
    """NumPy copies items of one size at a time. Two of a power of two cover any row, by overlap.

    `table` holds each piece's first pixel in either array, its height and its width, which rises.
    """
    sources, targets, heights, widths = table
    spans = 1 << (np.frexp(widths)[1] - 1)
    firsts = np.cumsum(heights) - heights
    rows, ends = np.arange(heights.sum())[:, None], (widths - spans)[:, None] * (0, 1)
    sources, targets = (
        np.repeat((starts - firsts * pitch)[:, None] + ends, heights, axis=0) + rows * pitch
        for starts, pitch in ((sources, stack.shape[2]), (targets, out.shape[2]))
    )
    changes = np.flatnonzero(np.diff(spans, prepend=0))
    edges = itertools.pairwise([*firsts[changes].tolist(), len(rows)])
    for span, (start, stop) in zip(spans[changes].tolist(), edges, strict=True):
        _windows(out, span)[targets[start:stop]] = _windows(stack, span)[sources[start:stop]]


def _windows(array: NDArray[Any], span: int) -> NDArray[np.void]:
    """A view whose items are `span` pixels long, and start at every pixel."""
    pixel = array[0, 0, 0].nbytes
    return np.ndarray(array.nbytes // pixel - span + 1, f"V{span * pixel}", array, 0, (pixel,))
