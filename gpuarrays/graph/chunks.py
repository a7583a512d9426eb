"""The choice of blocks for a level."""

import math
from collections.abc import Sequence
from typing import Any

from dask.array.core import normalize_chunks

from gpuarrays._util.settings import byte_size
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Chunks, Device, Level, TiledLevel, even_step, grid_shape
from gpuarrays.model.axes import MOST_SAMPLES, UNKNOWN
from gpuarrays.workers.target import block_size

_ASPECT = {"cuda": 8, "cpu": 16}
"""Width over height, in pixels. Each row of tiles costs a pread, and on the CPU a copy, which
favours wide blocks. Halos favour square ones."""
_LOWEST_BAND, _FEWEST_ROWS = 2048, 8
"""A block as wide as the level is one pread, and has halos on two sides only. That pays if it is
still this high, in pixels and in tiles."""
_MOST_CHANNELS_APART = 128
"""Up to this many planar channels have blocks of their own. dask reads a whole block to pick from
it with a list."""
_TYPICAL_HALO, _GOOD_ENOUGH, _DEEPEST = 16, 1.5, 512
"""A volume's blocks get deeper until a Gaussian of sigma 4 would read it 1.5 times."""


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
        native = enumerate(level.native_chunks if len(pair) == 2 else ())
        chunks = [edges.get(axis, edge) for axis, edge in native]
    try:
        explicit = normalize_chunks(tuple(chunks), level.shape, dtype=level.dtype)
        if len(chunks) != len(level.shape) or not all(n > 0 for axis in explicit for n in axis):
            raise ValueError("give a positive size, one for y and x, or one for every axis")
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise ArgumentError(f"chunks={request!r} does not suit {level.shape}: {error}") from None
    return tuple(explicit)


def _on_the_tile_grid(level: Level, size: int, aspect: int) -> tuple[int, ...]:
    """Blocks of whole tiles, as equal as may be, of at most `size` bytes or else one tile."""
    counts = [max(1, count) for count in grid_shape(level.shape, level.native_chunks)]
    tiles = max(1, size // (math.prod(level.native_chunks) * level.dtype.itemsize))
    c, z = level.axes.find("c", 0, level.y_axis), _depth_axis(level)
    apart = {c: 1} if c >= 0 and MOST_SAMPLES < level.shape[c] <= _MOST_CHANNELS_APART else {}
    best = _filled(level, counts, tiles, aspect, apart)
    if z is not None:
        most = min(counts[z], tiles)
        for depth in sorted({even_step(counts[z], n) for n in range(1, min(most, _DEEPEST) + 1)}):
            if _with_halo(level, best, z) <= _GOOD_ENOUGH:
                break
            deeper = _filled(level, counts, tiles // depth, aspect, apart | {z: depth})
            best = min(best, deeper, key=lambda block: _with_halo(level, block, z))
    return best


def _depth_axis(level: Level) -> int | None:
    """That of a volume whose tiles can be read in any order, unlike one compressed stream."""
    before = level.axes[: level.y_axis]
    axis = before.find("z") if "z" in before else before.rfind(UNKNOWN)
    if axis < 0 or not isinstance(level.as_stored, TiledLevel):
        return None
    # The few focal planes of a colour slide are mostly used one at a time.
    is_colour = level.x_axis < len(level.shape) - 1
    return None if is_colour and level.shape[axis] <= _TYPICAL_HALO else axis


def _with_halo(level: Level, block: Sequence[int], z: int) -> float:
    """How many times a volume is read, if each of these blocks is read with a typical halo."""
    times = 1.0
    for axis in (z, level.y_axis, level.x_axis):
        halo = -(-_TYPICAL_HALO // level.native_chunks[axis]) * level.native_chunks[axis]
        seams = -(-level.shape[axis] // block[axis]) - 1
        times *= min(1 + 2 * halo * seams / level.shape[axis], seams + 1)
    return times


def _filled(
    level: Level, counts: Sequence[int], tiles: int, aspect: int, given: dict[int, int]
) -> tuple[int, ...]:
    """A block of up to that many tiles, times the `given` count along some axes."""
    down, across = counts[level.y_axis], counts[level.x_axis]
    height, width = level.native_chunks[level.y_axis], level.native_chunks[level.x_axis]
    wanted = max(1, math.isqrt(tiles * aspect * height // width))
    if height == 1 and not isinstance(level.as_stored, TiledLevel):
        wanted = tiles  # These are pieces of the rows of one stream, which is read end to end.
    if tiles // across >= max(_FEWEST_ROWS, _LOWEST_BAND / height):
        wanted = across
    columns = even_step(across, min(tiles, max(wanted, tiles // down)))
    rows = even_step(down, tiles // columns)
    steps = given | {level.y_axis: rows, level.x_axis: columns}
    planes = tiles // (rows * columns) if (rows, columns) == (down, across) else 1
    for axis in reversed(range(len(counts))):
        if axis not in steps:
            steps[axis] = even_step(counts[axis], planes)
            planes = max(1, planes // counts[axis])
    return tuple(steps[axis] * edge for axis, edge in enumerate(level.native_chunks))


def without_empty(chunks: Chunks) -> Chunks:
    return tuple(tuple(filter(None, sizes)) for sizes in chunks)
