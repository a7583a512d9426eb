"""Level 0 as the source's own JPEG or JPEG 2000 tiles, for any container."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gpuarrays import reader
from gpuarrays.bitstreams.jpeg import START_OF_IMAGE, table_segments
from gpuarrays.codecs.encode import Packed
from gpuarrays.codecs.splice import Splice
from gpuarrays.errors import ArgumentError, FileChangedError
from gpuarrays.graph import LevelSource
from gpuarrays.model import (
    Block,
    Jpeg,
    Jpeg2000,
    Region,
    TiledLevel,
    TransposedLevel,
    Wrapped,
)
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import module_of, to_host
from gpuarrays.writing import comments, intervals
from gpuarrays.writing.image import Image
from gpuarrays.writing.pyramid import Resolution, Tiling, stored_axes


class CannotCopyError(ArgumentError):
    """Its arguments are the reason, and perhaps the name of a codec to suggest."""

    def __str__(self) -> str:
        such_as = "".join(f", such as {name!r}" for name in self.args[1:])
        return f"tiles cannot be copied, since {self.args[0]}; use another codec{such_as}"


@dataclass(frozen=True)
class Copied:
    """A codec that takes a shard's chunks from the source. A missing tile is an absent chunk."""

    source: LevelSource
    order: tuple[int, ...]
    """For each axis of the output, which of the tiled level's it is."""
    tables: bytes
    """The JPEG tables that the container holds for all tiles. Without them, each gets its own."""
    checksum: ClassVar[bool] = False

    @staticmethod
    def of(image: Image, like: str = "") -> "Copied":
        """For a multiscale that also gets the axes in `like`."""
        if (source := image.source) is None:
            raise CannotCopyError("this is an array or a derived slide")
        level, tiled, name = source.level, source.level.as_stored, source.file.path
        if not (isinstance(tiled, TiledLevel) and isinstance(_inner(tiled), Jpeg | Jpeg2000)):
            raise CannotCopyError(f"{name} has {tiled.codec} of {tiled.dtype}")
        if tiled.holes:
            raise CannotCopyError(f"{tiled.name} of {name} has lost tiles")
        axes, places = stored_axes(image, like)
        order, y = tuple(axis or 0 for axis in places), tiled.y_axis
        if isinstance(level, TransposedLevel):
            kept = {*level.order} == {*range(len(level.shape))}
            order = tuple(level.order.index(axis) for axis in order) if kept else ()
        if order[-2:] != (y, y + 1) or (y + 2 in order and axes[order.index(y + 2)] != "c"):
            raise CannotCopyError(f"{name} holds {tiled.axes!r}, which would become {axes!r}")
        encoding, tables = _inner(tiled), b""
        if isinstance(encoding, Jpeg) and encoding.bare:
            if not all(intervals.blank(tiled, plane) for plane in range(tiled.grid[0])):
                raise CannotCopyError(f"the JPEG tables of {name} have no codes for background")
        elif isinstance(encoding, Jpeg) and len({*encoding.tables}) == 1:
            tables = table_segments(encoding.tables[0])
        return Copied(source, order, tables)

    @property
    def tiled(self) -> TiledLevel:
        level = self.source.level.as_stored
        assert isinstance(level, TiledLevel)
        return level

    @property
    def encoding(self) -> Any:
        return _inner(self.tiled)

    @property
    def stacks_intervals(self) -> bool:
        return isinstance(self.encoding, Jpeg) and self.encoding.bare

    @property
    def tile_shape(self) -> tuple[int, int]:
        return intervals.tile_shape(self.tiled) if self.stacks_intervals else self.tiled.tile_shape

    @property
    def tiling(self) -> Tiling:
        return Tiling(samples=self.tiled.samples > 1, copied=self.tile_shape)

    def working_bytes(self, level: Resolution, size: int) -> int:
        """The stored bytes twice, which noise can make larger than their pixels."""
        return 4 * size

    def encode(self, level: Resolution, region: Region, block: Block) -> Packed:
        """The tiles have been decoded into `block`, so each is sound or has been filled."""
        tiled, file, as_tiled = self.tiled, self.source.file, np.argsort(self.order).tolist()
        region = Region(tuple(region.spans[axis] for axis in as_tiled))
        leading = region.spans[: tiled.y_axis]
        planes = np.ravel(np.ravel_multi_index(np.ix_(*leading), tiled.shape[: len(leading)]))
        data, spans = reader.stored_tiles(file, tiled, region)
        splice, missing = Splice(data), spans[..., 1] == 0

        def pieces() -> Column:
            cut = intervals.stack if self.stacks_intervals else self._whole_tiles
            pairs = zip(planes.tolist(), spans, strict=True)
            found = [cut(tiled, splice, *pair) for pair in pairs]
            most = max(each.shape[1] for each in found)
            return np.stack([np.pad(p, ((0, 0), (0, most - p.shape[1]), (0, 0))) for p in found])

        def blank() -> NDArray[np.bool_]:
            return _blank_tiles(tiled, block.transpose(as_tiled), missing.shape)

        # A store's shard can go missing between the read of its pixels and that of its bytes.
        if isinstance(tiled.encoding, Wrapped) and missing.any() and not blank()[missing].all():
            raise FileChangedError(file.changed)
        if self.source.options.on_error == "fill":
            spans[blank()] = 0
        try:
            found = pieces()
        except CannotCopyError:  # A converter may have filled gaps with tiles of another kind.
            spans[blank()] = 0
            found = pieces()
        found = found.reshape(*map(len, leading), -1, *found.shape[-2:])
        outer = [axis for axis in self.order if axis < len(leading)]
        found = np.moveaxis(found, outer, range(len(outer))).reshape(-1, *found.shape[-2:])
        return splice.packed(found, block, checksum=self.checksum)

    def start(self, stream: memoryview, plane: int) -> tuple[bytes, int]:
        """What takes the place of so many of a tile's first bytes, and depends on no others."""
        tables = b"" if self.tables else table_segments(self.encoding.tables[plane])
        return START_OF_IMAGE + tables, len(START_OF_IMAGE)

    def _whole_tiles(self, tiled: TiledLevel, splice: Splice, plane: int, spans: Column) -> Column:
        """For each tile of a plane, its new start and the pieces of the rest."""
        data, spans = splice.stored, spans.reshape(-1, 2)
        pieces = np.stack((np.zeros_like(spans), spans), axis=1)

        def replace_start(first: int, rows: Column | None = None) -> Column:
            """In one tile, and those of `rows` that start alike. Returns the others."""
            offset, length = spans[first]
            text, count = self.start(data.data[offset : offset + length], plane)
            rows = np.array([first]) if rows is None else rows
            starts = sliding_window_view(data, count)[spans[rows, 0].clip(max=len(data) - count)]
            alike = (starts == data[offset : offset + count]).all(axis=1)
            pieces[rows[alike]] += splice.add(text), (count, -count)
            return rows.compress(~alike)

        if len(present := np.flatnonzero(spans[:, 1])):
            for other in replace_start(present[0], present):
                replace_start(other)
        return np.hstack((pieces[:, :1], comments.without_text(data, pieces[:, 1])))


def _inner(level: TiledLevel) -> Any:
    return level.encoding.inner if isinstance(level.encoding, Wrapped) else level.encoding


def _blank_tiles(level: TiledLevel, pixels: Block, grid: tuple[int, ...]) -> NDArray[np.bool_]:
    """Which of (planes, rows, columns) of tiles are all background."""
    (planes, down, across), (height, width) = grid, level.tile_shape
    rows = pixels.reshape(planes, pixels.shape[level.y_axis], -1)
    differs = module_of(pixels).zeros((planes, down * height, across * width * level.samples), bool)
    differs[:, : rows.shape[1], : rows.shape[2]] = rows != level.dtype.type(level.background)
    return ~to_host(differs.reshape(planes, down, height, across, -1).any(axis=2).any(axis=3))
