"""What to read for a small picture of a slide: a level, cut into pieces on its tile grid."""

import math
from itertools import pairwise
from typing import NamedTuple

from dask.utils import format_bytes

from gpuarrays.model import Layout, Level, Region, grid_shape
from gpuarrays.slide.preview.colours import shown_of

Piece = tuple[int, int]
"""The row and column of a rectangle that is read in one go."""

EDGE = 384
_QUICK_BYTES, _MOST_BYTES = 64 << 20, 256 << 20
"""What a choice of levels should keep to, and what is ever decoded."""
_PIECE_EDGE, _FINE_PIECE_EDGE = 512, 128
"""The second is for a level that time may not suffice for."""
_ROW_BYTES = 4 << 20
_FEWEST_TILES, _FEWEST_STRIPS, _MOST_SAMPLES = 32, 8, 4096
"""A strip gives a whole row of the picture, where a tile gives one colour."""


class NoPictureError(Exception):
    """Its message is the reason."""


class Span(NamedTuple):
    """A piece along one axis: the pixels of the level that are read, and those of the picture."""

    read: range
    painted: range


class Plan(NamedTuple):
    level: Level
    plane: Region
    whole: bool
    """Whether pieces are read whole. Otherwise each takes the colour of one tile."""
    rows: list[Span]
    columns: list[Span]

    @property
    def fewest(self) -> float:
        """How many pieces make a picture that is worth showing."""
        fewest = _FEWEST_STRIPS if len(self.columns) == 1 else _FEWEST_TILES
        return min(fewest, len(self.rows) * len(self.columns) / 2)


def plan(layout: Layout) -> Plan:
    level = _cheapest(layout)
    plane, shape = _plane(level), _fitted(level)
    whole = _cost(level, plane) <= _MOST_BYTES
    rows, columns = _covering(level, shape) if whole else _sampling(level, plane, shape)
    return Plan(level, plane, whole, rows, columns)


def step_of(piece: Piece) -> int:
    """The step of the coarsest grid that has this piece: its lowest bit."""
    bits = piece[0] | piece[1]
    return bits & -bits or EDGE


def _cheapest(layout: Layout) -> Level:
    """The smallest image that fills the picture; or, if that is costly, the next below it."""
    base, levels = layout.levels[0], list(layout.levels)
    if (own := layout.associated.get("thumbnail")) and _is_like(own, base):
        levels.append(own)
    levels.sort(key=lambda level: level.width * level.height)
    edge = max(_fitted(base))
    best = next(n for n, level in enumerate(levels) if max(level.height, level.width) >= edge)
    costly = _cost(levels[best], _plane(levels[best])) > _QUICK_BYTES
    return levels[max(0, best - costly)]


def _is_like(image: Level, level: Level) -> bool:
    alike = (image.axes, image.dtype, image.shape[2:]) == ("yxc", level.dtype, level.shape[2:])
    aspects = (each.width / each.height for each in (image, level))
    return alike and level.axes == "yxc" and math.isclose(*aspects, rel_tol=0.02)


def _fitted(level: Level) -> tuple[int, int]:
    scale = min(1, EDGE / max(level.height, level.width))
    return max(1, round(level.height * scale)), max(1, round(level.width * scale))


def _plane(level: Level) -> Region:
    """The first channels, at the middle depth and at the start of every other axis."""
    spans = []
    for axis, n in zip(level.axes, level.shape, strict=True):
        chosen = {"y": range(n), "x": range(n), "c": range(shown_of(n))}
        spans.append(chosen.get(axis, range(n // 2, n // 2 + 1) if axis == "z" else range(1)))
    return Region(tuple(spans))


def _cost(level: Level, region: Region) -> int:
    """The bytes that are decoded for a region that starts on the grid."""
    tiles = math.prod(grid_shape(region.shape, level.native_chunks))
    return tiles * math.prod(map(min, level.native_chunks, level.shape)) * level.dtype.itemsize


def _covering(level: Level, shape: tuple[int, int]) -> list[list[Span]]:
    spans, quick = [], _cost(level, _plane(level)) <= _QUICK_BYTES
    for axis, painted in zip((level.y_axis, level.x_axis), shape, strict=True):
        length, tile = level.shape[axis], level.native_chunks[axis]
        step = tile * math.ceil(
            max(_PIECE_EDGE if quick else _FINE_PIECE_EDGE, length / painted) / tile
        )
        edges = [*range(0, length, step), length]
        found = (
            Span(range(low, high), range(*(round(at * painted / length) for at in (low, high))))
            for low, high in pairwise(edges)
        )
        spans.append([span for span in found if span.painted])
    return spans


def _sampling(level: Level, plane: Region, shape: tuple[int, int]) -> list[list[Span]]:
    row = plane.replace(level.y_axis, range(1))
    strips = _cost(level, row) <= _ROW_BYTES
    cost = _cost(level, row if strips else row.replace(level.x_axis, range(1)))
    most = min(_MOST_SAMPLES, _MOST_BYTES // cost)
    if most < _FEWEST_TILES:
        size = format_bytes(cost)
        raise NoPictureError(f"no level is small, and {level.name} is stored in pieces of {size}")
    lengths = level.height, level.width
    tiles = (
        level.native_chunks[level.y_axis],
        level.width if strips else level.native_chunks[level.x_axis],
    )
    counts = list(map(min, grid_shape(lengths, tiles), shape))
    while math.prod(counts) > most:
        counts[int(counts[1] / shape[1] > counts[0] / shape[0] and counts[1] > 1)] -= 1
    return list(map(_spread, lengths, tiles, counts, shape))


def _spread(length: int, tile: int, count: int, painted: int) -> list[Span]:
    """The tile in the middle of each of `count` equal pieces."""
    starts = (int((n + 0.5) * length / count) // tile * tile for n in range(count))
    edges = pairwise(n * painted // count for n in range(count + 1))
    return [
        Span(range(start, min(start + tile, length)), range(*pair))
        for start, pair in zip(starts, edges, strict=True)
    ]
