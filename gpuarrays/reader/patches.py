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
from gpuarrays.reader.locate import locate
from gpuarrays.reader.pieces import copy_pieces
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.launch_lock import launching
from gpuarrays.runtime.streams import side_stream

_HOST_BATCH = 30 << 20
"""For one core. The allocator reuses a stack of this size, where it would map a larger one anew."""
_ACROSS = "patches cut across the planes in which it is stored"
_THINNEST = 32
"""Thinner chunks are read several at a time, since each read and each copy costs Python."""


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
            moved = out.transpose(0, *(axis + 1 for axis in level.order))
            pixels = module_of(out).empty(moved.shape, out.dtype)
            corners = corners if tiled == plane else corners[:, ::-1]
            read_patches(file, stored, corners, pixels, device, options)
            moved[...] = pixels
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
        for refusal in found.lost:
            job.report(refusal)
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
    size, chunk = plane(out.shape[1:]), [n * -(-_THINNEST // n) for n in plane(level.grain)]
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
