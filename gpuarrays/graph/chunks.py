"""The choice of blocks for a level."""

import math
from typing import Any

from dask.array.core import normalize_chunks

from gpuarrays._util.settings import byte_size
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Chunks, Device, Level, even_step, grid_shape
from gpuarrays.workers.target import block_size

_ASPECT = {"cuda": 8, "cpu": 16}
"""Width over height, in pixels. Each row of tiles costs a pread, and on the CPU a copy, which
favours wide blocks. Halos favour square ones."""
_LOWEST_BAND, _FEWEST_ROWS = 2048, 8
"""A block as wide as the level is one pread, and has halos on two sides only. That pays if it is
still this high, in pixels and in tiles."""


def choose_chunks(level: Level, device: Device, request: Any) -> Chunks:
    """Turn the ``chunks`` argument of `gpuarrays.open` into dask's explicit form."""
    size = block_size(device)
    if isinstance(request, str):
        size, request = size if request == "auto" else byte_size("chunks", request), None
    chunks: list[Any] = list(_on_the_tile_grid(level, size, _ASPECT[device]))
    if isinstance(request, tuple | list) and len(request) == len(chunks):
        chunks = list(request)
    elif request is not None:
        pair = request if isinstance(request, tuple | list) else (request, request)
        edges = dict(zip((level.y_axis, level.x_axis), pair, strict=False))
        grain = enumerate(level.grain if len(pair) == 2 else ())
        chunks = [edges.get(axis, edge) for axis, edge in grain]
    try:
        explicit = normalize_chunks(tuple(chunks), level.shape, dtype=level.dtype)
        if len(chunks) != len(level.shape) or not all(n > 0 for axis in explicit for n in axis):
            raise ValueError("give a positive size, one for y and x, or one for every axis")
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise ArgumentError(f"chunks={request!r} does not suit {level.shape}: {error}") from None
    return tuple(explicit)


def _on_the_tile_grid(level: Level, size: int, aspect: int) -> tuple[int, ...]:
    """Blocks of whole tiles, as equal as may be, of at most `size` bytes or else one tile."""
    counts = [max(1, count) for count in grid_shape(level.shape, level.grain)]
    down, across = counts[level.y_axis], counts[level.x_axis]
    tiles = max(1, size // (math.prod(level.grain) * level.dtype.itemsize))
    height, width = level.grain[level.y_axis], level.grain[level.x_axis]
    # Tiles of one row are pieces of a raw volume's rows, which are best read end to end.
    wanted = tiles if height == 1 else max(1, math.isqrt(tiles * aspect * height // width))
    if tiles // across >= max(_FEWEST_ROWS, _LOWEST_BAND / height):
        wanted = across
    columns = even_step(across, min(tiles, max(wanted, tiles // down)))
    rows = even_step(down, tiles // columns)
    steps = {level.y_axis: rows, level.x_axis: columns}
    planes = tiles // (rows * columns) if (rows, columns) == (down, across) else 1
    for axis in reversed(range(len(counts))):
        if axis not in steps:
            steps[axis] = even_step(counts[axis], planes)
            planes = max(1, planes // counts[axis])
    return tuple(steps[axis] * edge for axis, edge in enumerate(level.grain))


def without_empty(chunks: Chunks) -> Chunks:
    return tuple(tuple(filter(None, sizes)) for sizes in chunks)
