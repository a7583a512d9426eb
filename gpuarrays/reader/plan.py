"""Which tiles a region needs, and in which batches. Pure arithmetic."""

from collections.abc import Iterator

import numpy as np

from gpuarrays.model import Level, Region, Tiles


def tiles_of(level: Level, region: Region) -> Tiles:
    """The tiles under a region that lies in the level and is not empty."""
    *leading, ys, xs = region.spans[: level.y_axis + 2]
    height, width = level.tile_shape
    planes = np.arange(len(level.offsets)).reshape(level.shape[: level.y_axis])
    planes = planes[tuple(slice(span.start, span.stop) for span in leading)].ravel()
    grid = np.mgrid[
        : len(planes),
        ys.start // height : (ys.stop - 1) // height + 1,
        xs.start // width : (xs.stop - 1) // width + 1,
    ]
    plane, row, column = grid.reshape(3, -1)
    _, down, across = level.offsets.shape
    number = (planes[plane] * down + row) * across + column
    return Tiles(
        number=number,
        offset=level.offsets.ravel()[number],
        length=level.lengths.ravel()[number],
        plane=plane,
        top=row * height - ys.start,
        left=column * width - xs.start,
        rows=np.minimum(height, level.height - row * height),
        columns=np.minimum(width, level.width - column * width),
    )


def batches(level: Level, tiles: Tiles, size: int) -> Iterator[Tiles]:
    """Split tiles into equal batches of at most about `size` bytes, stored and decoded together."""
    if not tiles:
        return
    cost = tiles.length + level.tile_bytes
    before, total = np.cumsum(cost) - cost, int(cost.sum())
    batch = before // -(-total // -(-total // size))
    for rows in np.split(np.arange(len(tiles)), np.flatnonzero(np.diff(batch)) + 1):
        yield tiles[rows]
