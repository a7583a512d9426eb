"""From a mosaic of frames to a level."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import CorruptTileError
from gpuarrays.formats import limits
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.dicom import encoding
from gpuarrays.formats.dicom.frames import ITEM_HEADER
from gpuarrays.formats.dicom.mosaic import Mosaic
from gpuarrays.model import (
    Delegated,
    DelegatedLevel,
    Level,
    Raw,
    Region,
    TiledLevel,
    TileTable,
    TransposedLevel,
    grid_shape,
)
from gpuarrays.model.tiles import Column

_WHITE = 255


def level_of(files: Files, name: str, mosaic: Mosaic, *, stack: bool = False) -> Level:
    """With `stack`, it has a z axis even if there is one focal plane."""
    pixels, (height, width) = mosaic.pixels, mosaic.size
    paths, planes, tile = len(mosaic.paths), len(mosaic.heights), pixels.shape[:2]
    # The frames of an image that is no slide may be times as well as heights.
    leading = {"c": paths} if paths > 1 else {}
    leading |= {"z" if mosaic.instances[0].tiled else "q": planes} if stack or planes > 1 else {}
    samples = {"s" if paths > 1 else "c": pixels.samples} if pixels.samples > 1 else {}
    lengths = {**leading, "y": height, "x": width, **samples}
    limits.check_shape(name, shape := tuple(lengths.values()))
    limits.check_tiles(name, mosaic.size, tile, pixels.size // math.prod(tile), paths * planes)
    background = _WHITE if pixels.rgb and pixels.dtype == np.uint8 else 0
    common = name, "".join(lengths), shape, pixels.dtype, background

    on_host = encoding.on_host(pixels)
    if (mosaic.top % tile[0]).any() or (mosaic.left % tile[1]).any():
        chunk = (*(1,) * len(leading), *tile, *samples.values())
        stitcher = _Stitcher(files, mosaic, on_host, tuple(leading.values()), background)
        return DelegatedLevel(*common, chunk, on_host.name, "the DICOM stitcher", stitcher.read)

    own = None if mosaic.frames.fragmented else encoding.for_reader(pixels, paths * planes)
    table = _table(name, mosaic, skip=ITEM_HEADER if own and pixels.syntax else 0)
    level = TiledLevel(*common, tile, table, own or on_host)
    return _planar(level, table) if isinstance(own, Raw) and pixels.planar else level


def _table(name: str, mosaic: Mosaic, skip: int) -> TileTable:
    height, width, _ = mosaic.pixels.shape
    grid = (len(mosaic.paths) * len(mosaic.heights), *grid_shape(mosaic.size, (height, width)))
    row, column = mosaic.top // height, mosaic.left // width
    inside = np.flatnonzero((row >= 0) & (row < grid[1]) & (column >= 0) & (column < grid[2]))
    if not len(inside):
        raise UnreadableError(f"all the frames of {name} lie outside it")
    numbers = np.ravel_multi_index((mosaic.plane[inside], row[inside], column[inside]), grid)
    numbers, first = np.unique(numbers, return_index=True)

    def spread(values: Column) -> Column:
        tiles = np.zeros(grid, np.int64)
        tiles.put(numbers, values[inside[first]])
        return tiles

    # A frame without bytes is damaged, where a length of zero would make it background.
    lengths = np.maximum(mosaic.frames.lengths - skip, 1)
    keys = tuple(instance.file for instance in mosaic.instances)
    file = spread(mosaic.file) if len(keys) > 1 else 0
    return TileTable(keys, spread(mosaic.frames.offsets + skip), spread(lengths), file)


def _planar(level: TiledLevel, table: TileTable) -> Level:
    """Each sample of a frame is a tile. Samples still come last, as in the series' other files."""
    samples, last, y = level.samples, len(level.shape) - 1, level.y_axis
    limits.check_tile_count(level.name, samples * table.offsets.size)
    order = (*range(y), last, y, y + 1)
    lengths = table.lengths.repeat(samples, axis=0) // samples
    sample = np.arange(len(lengths)).reshape(-1, 1, 1) % samples
    offsets = table.offsets.repeat(samples, axis=0) + sample * lengths
    file = table.file if isinstance(table.file, int) else table.file.repeat(samples, axis=0)
    stored = replace(
        level,
        axes="".join(level.axes[axis] for axis in order),
        shape=tuple(level.shape[axis] for axis in order),
        index=TileTable(table.files, offsets, lengths, file),
    )
    return TransposedLevel(
        level.name, level.axes, level.shape, level.dtype, level.background, stored, order
    )


@dataclass(frozen=True, eq=False)
class _Stitcher:
    """Pastes frames that lie off the tile grid where they say. Later ones cover earlier ones."""

    files: Files
    mosaic: Mosaic
    encoding: Delegated
    leading: tuple[int, ...]
    """The lengths of the axes before y."""
    background: float

    def read(self, region: Region) -> NDArray[Any]:
        mosaic, y_axis = self.mosaic, len(self.leading)
        (height, width, _), (ys, xs, *samples) = mosaic.pixels.shape, region.spans[y_axis:]
        planes = np.arange(np.prod(self.leading, dtype=int)).reshape(self.leading)
        planes = planes[region.key[:y_axis]].ravel()
        shape = len(planes), len(ys), len(xs), mosaic.pixels.samples
        out = np.full(shape, self.background, mosaic.pixels.dtype)
        tops, lefts = mosaic.top - ys.start, mosaic.left - xs.start
        touches = (-height < tops) & (tops < len(ys)) & (-width < lefts) & (lefts < len(xs))
        for number in np.flatnonzero(touches & np.isin(mosaic.plane, planes)).tolist():
            top, left = tops[number], lefts[number]
            target = out[planes.searchsorted(mosaic.plane[number])]
            target = target[max(top, 0) : top + height, max(left, 0) : left + width]
            frame = self._decode(number)[max(-top, 0) :, max(-left, 0) :]
            target[...] = frame[: target.shape[0], : target.shape[1]]
        if samples:
            out = out[..., samples[0].start : samples[0].stop]
        return np.ascontiguousarray(out).reshape(region.shape)

    def _decode(self, number: int) -> NDArray[Any]:
        mosaic = self.mosaic
        with self.files.open(mosaic.instances[mosaic.file[number]].file) as stream:
            stream.seek(int(mosaic.frames.offsets[number]))
            data = stream.read(int(mosaic.frames.lengths[number]))
        try:
            height, width, _ = shape = mosaic.pixels.shape
            return self.encoding.decode(data, number)[:height, :width].reshape(shape)
        except Exception as error:  # Each codec library has exception classes of its own.
            raise CorruptTileError(f"in frame {number + 1}, {error}") from error
