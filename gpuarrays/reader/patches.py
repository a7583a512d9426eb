"""Reads many rectangles of one size. Each tile is decoded once, and copied to all that need it."""

import itertools
import operator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.model import (
    Block,
    DelegatedLevel,
    Device,
    FileKey,
    Level,
    Region,
    TiledLevel,
    Tiles,
    TransposedLevel,
)
from gpuarrays.model.tiles import Column
from gpuarrays.reader import execute, plan, regions, route
from gpuarrays.reader.execute import Options
from gpuarrays.reader.interleave import copy_into
from gpuarrays.reader.locate import locate
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.launch_lock import launching
from gpuarrays.runtime.streams import side_stream

_HOST_BATCH = 30 << 20
"""For one core. The allocator reuses a stack of this size, where it would map a larger one anew."""
_ACROSS = "patches cut across the planes in which it is stored"
_THINNEST = 32
"""Thinner chunks are read several at a time, since each read and each copy costs Python."""
_LARGE = 96 << 10
"""The bytes of a piece that is worth a copy of its own, which moves it once instead of twice."""
_MANY = 32
"""Copying small pieces together takes about this many calls."""
_SCRATCH, _ROW_BYTES = 16 << 20, 64
"""The most bytes on their way at once, and those of a row's indices. Patches may overlap, so the
stack's size does not bound them."""


def read_patches(
    file: FileKey, level: Level, corners: Column, out: Block, device: Device, options: Options
) -> None:
    """Fill `out`, which is contiguous and has an axis of patches before the level's.

    `corners` holds each patch's top and left. What lies outside the level is background.
    """
    if not out.size:
        return
    if isinstance(level, TransposedLevel):
        stored, plane = level.stored, (level.y_axis, level.x_axis)
        tiled = level.order[stored.y_axis], level.order[stored.x_axis]
        if tiled in (plane, plane[::-1]):
            whole = Region.whole(out.shape[1:])
            pixels = module_of(out).empty((len(out), *level.stored_region(whole).shape), out.dtype)
            corners = corners if tiled == plane else corners[:, ::-1]
            read_patches(file, stored, corners, pixels, device, options)
            copy_into(out, level.arranged(pixels, whole))
            return
    if isinstance(level, TiledLevel):
        with regions.reading(file, level):
            _from_tiles(file, level, corners, out, device, options)
        return
    if device == "cuda":
        reason = f"{level.reader} reads it" if isinstance(level, DelegatedLevel) else _ACROSS
        route.decode_on_host(file, level, reason, options.transport)
    pixels = out if isinstance(out, np.ndarray) else np.empty(out.shape, out.dtype)
    _from_chunks(file, level, corners, pixels, replace(options, all_cores=False))
    if pixels is not out:
        out.set(pixels)


def _from_tiles(
    file: FileKey, level: TiledLevel, corners: Column, out: Block, device: Device, options: Options
) -> None:
    size = out.shape[level.y_axis + 1 : level.y_axis + 3]
    out, pieces = out.reshape(-1, *size, level.samples), plan.pieces_of(level, corners, size)
    if not pieces:
        out.fill(level.background)
        return
    with ExitStack() as stack:
        if on_gpu := device == "cuda":
            stack.enter_context(launching())
            stack.enter_context(side_stream())
        wanted = pieces[np.unique(pieces.number, return_index=True)[1]]
        found = locate(file, level, wanted)
        inside = (corners >= 0) & (corners + size <= (level.height, level.width))
        if len(found.tiles) < len(wanted) or not inside.all():
            out.fill(level.background)
        job = execute.Read(file, level, options, found.files, out, parallel=on_gpu)
        job.report(found.lost)
        if on_gpu:
            for batch in plan.batches(level, found.tiles, execute.device_batch_size()):
                job.place(job.stack_of(batch, on_gpu=True), *plan.pieces_from(pieces, batch))
        else:
            share = min(_HOST_BATCH, len(found.tiles) * level.tile_bytes // CPU_COUNT + 1)
            _on_host(job, pieces, found.tiles, share)
    regions.fill_holes(file, level, pieces, out, device, options)


def _on_host(job: execute.Read, pieces: Tiles, tiles: Tiles, share: int) -> None:
    """The pieces are sorted among the batches once, so that no batch has to search them all."""
    tiles = tiles.by_chunk()[0] if job.level.depth > 1 else tiles
    pieces, slots = plan.pieces_from(pieces, tiles)
    order = np.argsort(slots, kind="stable")
    pieces, slots = pieces[order], slots[order]

    def fill(first: int, batch: Tiles) -> None:
        own = slice(*np.searchsorted(slots, (first, first + len(batch))))
        copy_pieces(job.stack_of(batch, on_gpu=False), pieces[own], slots[own] - first, job.out)

    batches = plan.batches(job.level, tiles, share)
    firsts = itertools.accumulate(map(len, batches), initial=0)
    map_on_all_cores(lambda pair: fill(*pair), zip(firsts, batches, strict=False))


def _from_chunks(
    file: FileKey, level: Level, corners: Column, out: NDArray[Any], options: Options
) -> None:
    """Of each chunk, the box round what the patches need is read."""
    plane = operator.itemgetter(level.y_axis, level.x_axis)
    size, chunk = plane(out.shape[1:]), [n * -(-_THINNEST // n) for n in plane(level.native_chunks)]
    patches, cells = plan.cells_under(level, corners, size, chunk)
    starts = np.maximum(corners[patches], cells * chunk)
    stops = np.minimum(corners[patches] + size, (cells + 1) * chunk)
    stops = np.minimum(stops, (level.height, level.width))

    def box(start: Column, stop: Column) -> Region:
        (top, left), (bottom, right) = start.tolist(), stop.tolist()
        rows = Region.whole(level.shape).replace(level.y_axis, range(top, bottom))
        return rows.replace(level.x_axis, range(left, right))

    def copy(rows: Column) -> None:
        around = box(starts[rows].min(axis=0), stops[rows].max(axis=0))
        pixels = regions.read(file, level, around, "cpu", options)
        for patch, start, stop in zip(patches[rows], starts[rows], stops[rows], strict=True):
            target = box(start - corners[patch], stop - corners[patch])
            out[patch][target.key] = pixels[box(start, stop).within(around)]

    out.fill(level.background)
    if len(cells):
        order = np.lexsort(cells.T[::-1])
        firsts = np.flatnonzero(np.diff(cells[order], axis=0).any(axis=1)) + 1
        map_on_all_cores(copy, np.split(order, firsts))


def copy_pieces(stack: NDArray[Any], pieces: Tiles, slots: Column, out: NDArray[Any]) -> None:
    """Copy what each piece shares with `out` from its slot in `stack`. Both are contiguous.

    Small pieces are copied together, so as not to release the GIL for each.
    """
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
