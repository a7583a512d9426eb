"""An array that is stored in C order, in one or more files, as a level."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.formats import limits
from gpuarrays.formats.streams import Stream
from gpuarrays.formats.volumes.parts import Part, Plain
from gpuarrays.model import (
    DelegatedLevel,
    Description,
    Layout,
    Level,
    Raw,
    Region,
    TiledLevel,
    TileTable,
    TransposedLevel,
    even_step,
    grid_shape,
)
from gpuarrays.model.axes import guess_axes

NAME = "level 0"

_STRIP_BYTES = 1 << 20
_THIN_STRIP_BYTES, _MOST_THIN_STRIPS = 1 << 16, 1 << 18
"""A volume's blocks are deep and have few rows, so its strips are thin."""
_LONGEST_ROW = 4 * _STRIP_BYTES
_SMALL_TILE, _MOST_SMALL_TILES, _MOST_TILES = 1 << 12, 1 << 18, 1 << 22
"""Beyond these, a table of the tiles costs more than it saves."""
_LONGEST_READ = 1 << 26


@dataclass(frozen=True)
class Volume:
    parts: Sequence[Part]
    """Each holds an equal share of the values."""
    shape: tuple[int, ...]
    """As stored, so the last axis varies fastest."""
    dtype: np.dtype[Any]
    """In the file's byte order."""

    def layout(
        self,
        format: str,
        axes: str,
        description: Description | None = None,
        *,
        fortran: bool = False,
        unread: tuple[str, ...] = (),
    ) -> Layout:
        """With `fortran`, the level has the stored axes in reverse. A line becomes one row."""
        if "y" in axes:
            level = self._level(axes, fortran)
        else:
            level = Volume(self.parts, (1, *self.shape), self.dtype)._level(f"y{axes}", False)
        companions = tuple(dict.fromkeys(part.file for part in self.parts))
        return Layout(
            format, (level,), description or Description(), companions=companions, unread=unread
        )

    def _level(self, axes: str, fortran: bool) -> Level:
        order = slice(None, None, -1 if fortran else 1)
        as_tiles = not fortran and re.search("yx.?$", axes)
        tiled = self._tiled(axes if as_tiles else guess_axes(self.shape))
        if tiled and as_tiles:
            return tiled
        common = NAME, axes, self.shape[order], self.dtype.newbyteorder("="), 0
        if tiled:
            return TransposedLevel(*common, tiled, tuple(range(len(axes)))[order])

        def read(region: Region) -> NDArray[Any]:
            pixels = self._read(Region(region.spans[order]))
            return np.ascontiguousarray(pixels.T) if fortran else pixels

        return DelegatedLevel(
            *common, self._native_chunks[order], self.parts[0].codec, "NumPy", read
        )

    @property
    def _share(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize // len(self.parts)

    @property
    def _strides(self) -> list[int]:
        itemsize = self.dtype.itemsize
        return [math.prod(self.shape[axis + 1 :]) * itemsize for axis in range(len(self.shape))]

    def _tiled(self, axes: str) -> TiledLevel | None:
        """Uncompressed planes as strips that follow one another, or as pieces of long rows."""
        parts, y = [part for part in self.parts if isinstance(part, Plain)], axes.index("y")
        plane, (row_bytes, pixel_bytes) = self.shape[y : y + 2], self._strides[y : y + 2]
        plane_bytes, planes = plane[0] * row_bytes, math.prod(self.shape[:y])
        thin = max(_THIN_STRIP_BYTES, planes * plane_bytes // _MOST_THIN_STRIPS)
        strip_bytes = min(thin, _STRIP_BYTES) if planes > 1 else _STRIP_BYTES
        rows = even_step(plane[0], strip_bytes // row_bytes)
        whole_rows = row_bytes <= _LONGEST_ROW
        tile = rows, plane[1] if whole_rows else even_step(plane[1], _STRIP_BYTES // pixel_bytes)
        grid, tile_bytes = grid_shape(plane, tile), math.prod(tile) * pixel_bytes
        most = _MOST_SMALL_TILES if tile_bytes < _SMALL_TILE else _MOST_TILES
        indexable = planes * math.prod(grid) <= most and tile_bytes <= limits.LARGEST_TILE
        if not parts or self._share % plane_bytes or not indexable:
            return None

        in_plane = np.add.outer(
            np.arange(grid[0]) * rows * row_bytes, np.arange(grid[1]) * tile[1] * pixel_bytes
        )
        lengths = np.diff(in_plane.ravel(), append=plane_bytes).reshape(grid)
        each = planes // len(parts)
        starts = np.add.outer([part.offset for part in parts], np.arange(each) * plane_bytes)
        numbers = {file: n for n, file in enumerate(dict.fromkeys(part.file for part in parts))}
        table = TileTable(
            files=tuple(numbers),
            offsets=np.add.outer(starts.ravel(), in_plane),
            lengths=np.tile(lengths, (planes, 1, 1)),
            file=np.repeat([numbers[part.file] for part in parts], each).reshape(-1, 1, 1)
            if len(numbers) > 1
            else 0,
        )
        dtype, encoding = self.dtype.newbyteorder("="), Raw(swapped=not self.dtype.isnative)
        return TiledLevel(NAME, axes, self.shape, dtype, 0, tile, table, encoding)

    @property
    def _native_chunks(self) -> tuple[int, ...]:
        """A box whose values follow one another, of about one strip's size.

        A read of a long stream starts at the checkpoint before it, so the box spans two of those.
        """
        size, steps = _STRIP_BYTES, zip(self.shape, self._strides, strict=True)
        if isinstance(self.parts[0], Stream):
            size = max(size, 2 * self.parts[0].checkpoint_spacing)
        return tuple(even_step(length, size // stride) for length, stride in steps)

    def _read(self, region: Region) -> NDArray[Any]:
        """Reads run along one axis, and take in whole the axes after it, if those are short."""
        out, strides = np.empty(region.shape, self.dtype.newbyteorder("=")), self._strides
        axis = next(
            axis
            for axis, stride in enumerate(strides)
            if stride <= _STRIP_BYTES
            or (stride <= _LONGEST_READ and region.shape[axis + 1 :] == self.shape[axis + 1 :])
        )
        span, step = region.spans[axis], _LONGEST_READ // strides[axis]
        for place in itertools.product(*map(range, region.shape[:axis]), range(0, len(span), step)):
            steps = zip(region.start, place, strides, strict=False)
            start = sum((first + n) * stride for first, n, stride in steps)
            target = out[place[:-1]][place[-1] : place[-1] + step]
            values = self._bytes(start, len(target) * strides[axis]).view(self.dtype)
            target[...] = values.reshape(-1, *self.shape[axis + 1 :])[:, *region.key[axis + 1 :]]
        return out

    def _bytes(self, start: int, count: int) -> NDArray[np.uint8]:
        share, pieces = self._share, []
        while count:
            number, within = divmod(start, share)
            part, length = self.parts[number], min(count, share - within)
            pieces.append(part.read(part.size - share + within, length))
            start, count = start + length, count - length
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
