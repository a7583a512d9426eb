"""Which tiles a region or patches need, and in which batches. Pure arithmetic."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuarrays.model import FileKey, Level, Raw, Reads, Region, TiledLevel, Tiles
from gpuarrays.model.tiles import Column

_LONG_RUN = 1 << 18


def tiles_of(level: TiledLevel, region: Region) -> Tiles:
    """The tiles under a region that lies in the level and is not empty, not yet located."""
    ys, xs = region.spans[level.y_axis : level.y_axis + 2]
    height, width = level.tile_shape
    picked = np.zeros(1, np.int64)
    for span, length in zip(region.spans[: level.y_axis], level.shape, strict=False):
        picked = (picked[:, None] * length + np.arange(span.start, span.stop)).ravel()
    rows = np.arange(ys.start // height, (ys.stop - 1) // height + 1)[:, None]
    columns = np.arange(xs.start // width, (xs.stop - 1) // width + 1)
    planes = np.arange(len(picked))[:, None, None]
    return _table(level, (picked[:, None, None], rows, columns), (planes, ys.start, xs.start))


def pieces_of(level: TiledLevel, corners: Column, size: Sequence[int]) -> Tiles:
    """A row for each tile under each patch, for an array of the patches' planes in turn."""
    patches, cells = cells_under(level, corners, size, level.tile_shape)
    planes = np.arange(level.grid[0])[:, None]
    targets = patches * len(planes) + planes
    return _table(level, (planes, *cells.T), (targets, *corners[patches].T))


def pieces_from(pieces: Tiles, tiles: Tiles) -> tuple[Tiles, Column]:
    """The pieces that these tiles provide, and for each the position of its tile."""
    pieces, order = pieces[np.isin(pieces.number, tiles.number)], np.argsort(tiles.number)
    return pieces, order[np.searchsorted(tiles.number, pieces.number, sorter=order)]


def cells_under(
    level: Level, corners: Column, size: Sequence[int], cell: Sequence[int]
) -> tuple[Column, Column]:
    """For each overlap of a patch with a grid over the level: the patch, and the row and column."""
    start, stop = (at.clip(0, (level.height, level.width)) for at in (corners, corners + size))
    first = np.floor_divide(start, cell)
    shapes = np.where(stop > start, np.floor_divide(stop - 1, cell) + 1 - first, 0)
    counts = shapes.prod(axis=1)
    patches = np.repeat(np.arange(len(corners)), counts)
    nth = np.arange(len(patches)) - (np.cumsum(counts) - counts)[patches]
    return patches, first[patches] + np.column_stack(np.divmod(nth, shapes[patches, 1]))


def _table(level: TiledLevel, places: Sequence[Any], targets: Sequence[Any]) -> Tiles:
    """From tiles' planes, rows and columns, and the plane, top and left of what they go into."""
    (planes, rows, columns), (into, top, left) = places, targets
    (height, width), (_, down, across) = level.tile_shape, level.grid
    number = (planes * down + rows) * across + columns
    fields = {
        "plane": into,
        "top": rows * height - top,
        "left": columns * width - left,
        "rows": np.minimum(height, level.height - rows * height),
        "columns": np.minimum(width, level.width - columns * width),
    }
    table = np.empty((len(fields), *number.shape), np.int64)
    for column, values in zip(table, fields.values(), strict=True):
        column[...] = values
    placed = dict(zip(fields, table.reshape(len(fields), -1), strict=True))
    return Tiles(number.ravel(), *np.zeros((3, number.size), np.int64), **placed)


def straight_reads(
    level: TiledLevel, files: Sequence[FileKey], tiles: Tiles, shape: Sequence[int]
) -> Reads | None:
    """A few long reads whose bytes are the (planes, height, width, samples) array, if there are.

    `tiles` are all of those under the array, in order.
    """
    if level.encoding != Raw() or not shape[2] == level.tile_shape[1] == level.width:
        return None
    row_bytes = level.tile_bytes // level.tile_shape[0]
    if (tiles.length < tiles.rows * row_bytes).any():
        return None
    first_row, last_row = (-tiles.top).clip(0), np.minimum(tiles.rows, shape[1] - tiles.top)
    offset, length = tiles.offset + first_row * row_bytes, (last_row - first_row) * row_bytes
    apart = (offset[1:] != (offset + length)[:-1]) | (np.diff(tiles.file) != 0)
    firsts, size = np.flatnonzero(np.r_[True, apart]), int(length.sum())
    if len(firsts) > max(1, size // _LONG_RUN):
        return None
    position, lengths = np.cumsum(length) - length, np.add.reduceat(length, firsts)
    runs = np.column_stack((offset[firsts], lengths, position[firsts]))
    parts = [(files[tiles.file[first]], runs[[run]]) for run, first in enumerate(firsts)]
    return Reads(parts, size, position)


def batches(level: TiledLevel, tiles: Tiles, size: int) -> list[Tiles]:
    """Split tiles into equal batches of at most about `size` bytes, stored and decoded together."""
    if level.depth == 1 and tiles.length.sum() + len(tiles) * level.tile_bytes <= size:
        return [tiles] if tiles else []
    starts = np.arange(len(tiles))
    if level.depth > 1:
        tiles, first = tiles.by_chunk()
        starts = starts[first]
    cost = tiles.length[starts] + level.depth * level.tile_bytes
    total = int(cost.sum())
    if total <= size:
        return [tiles] if tiles else []
    batch = (np.cumsum(cost) - cost) // math.ceil(total / math.ceil(total / size))
    edges = [0, *starts[1:][np.diff(batch) > 0], len(tiles)]
    return [tiles[start:stop] for start, stop in itertools.pairwise(edges)]
