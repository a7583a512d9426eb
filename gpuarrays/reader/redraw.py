"""Draws the tiles that a coarse level has lost, from the level above it.

The arithmetic is in integers, so the pixels are the same on both devices and for any region.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from gpuarrays.model import Block, Region, TiledLevel, Tiles
from gpuarrays.model.level import Holes
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import finish, module_of

_Read: TypeAlias = Callable[[Region], Block]
"""Reads the finer level."""

_PARTS = 256
"""Edges are placed to this fraction of a finer pixel."""
_EDGE = 1024
"""The most finer pixels that are read at once, along each axis."""
_BYTES_PER_SAMPLE = 16


def fill(level: TiledLevel, holes: Holes, pieces: Tiles, out: Block, read: _Read) -> None:
    """Draw those of `pieces` that are holes, into (planes, height, width, samples)."""
    pieces = pieces[holes.tiles.take(pieces.number)]
    for number, group in itertools.groupby(sorted(pieces), lambda piece: piece.number):
        targets, parts = zip(*(piece.overlap(out.shape) for piece in group), strict=True)
        tile = module_of(out).empty((*level.extent(number), level.samples), level.dtype)
        *plane, row, column = map(int, level.places(np.array(number)))
        corner = row * level.tile_shape[0], column * level.tile_shape[1]
        for box in itertools.product(*map(_cuts, zip(*parts, strict=True), holes.steps)):
            rows, columns = (
                np.arange(cut.start, cut.stop + 1) + at for cut, at in zip(box, corner, strict=True)
            )
            tile[box] = _drawn(holes, plane, (rows, columns), read)
        for target, part in zip(targets, parts, strict=True):
            out[target] = tile[part]
    finish(out)


def working_bytes(level: TiledLevel) -> int:
    return _BYTES_PER_SAMPLE * _EDGE**2 * level.samples if level.holes else 0


def _cuts(parts: tuple[slice, ...], step: float) -> Iterator[slice]:
    """Along one axis of a tile, what the parts need of it."""
    start, stop = min(part.start for part in parts), max(part.stop for part in parts)
    most = math.ceil(_EDGE / step)
    return (slice(at, min(at + most, stop)) for at in range(start, stop, most))


def _drawn(holes: Holes, plane: list[int], edges: tuple[Column, Column], read: _Read) -> Block:
    """The pixels between these edges, which count the coarse level's rows and columns."""
    finer, spans, bounds = holes.finer, [], []
    for at, step, length in zip(edges, holes.steps, (finer.height, finer.width), strict=True):
        at = np.rint(at * step * _PARTS).astype(np.int64)
        # A level whose size was rounded up reaches past the finer one.
        low, high = at[:-1].clip(0, length * _PARTS - 1), at[1:].clip(0, length * _PARTS)
        spans.append(range(int(low[0]) // _PARTS, -(-int(high[-1]) // _PARTS)))
        bounds.append(np.stack((low, high)) - spans[-1].start * _PARTS)
    samples = map(range, finer.shape[finer.x_axis + 1 :])
    region = Region((*(range(n, n + 1) for n in plane), *spans, *samples))
    pixels = read(region).reshape(*map(len, spans), finer.samples)
    xp = module_of(pixels)
    if not holes.averaged:
        rows, columns = (xp.asarray(each.sum(axis=0) // (2 * _PARTS)) for each in bounds)
        return pixels.take(rows, 0).take(columns, 1)
    for low, high in bounds:
        pixels = _sums(pixels, low, high).swapaxes(0, 1)
    areas = xp.asarray(np.outer(*(high - low for low, high in bounds))[..., None])
    return (pixels + areas // 2) // areas


def _sums(pixels: Block, low: Column, high: Column) -> Block:
    """Of the rows between each pair of bounds. A row counts by its share in them."""
    xp = module_of(pixels)
    rows = low // _PARTS + np.arange(((high - 1) // _PARTS - low // _PARTS).max() + 1)[:, None]
    shares = (np.minimum((rows + 1) * _PARTS, high) - np.maximum(rows * _PARTS, low)).clip(0)
    taps = zip(xp.asarray(rows.clip(0, len(pixels) - 1)), xp.asarray(shares), strict=True)
    return sum(pixels.take(row, 0) * share[:, None, None] for row, share in taps)
