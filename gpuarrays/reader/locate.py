"""Finds the bytes of tiles: in a file's tile index, or among the files of a Zarr store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gpuarrays.codecs import Refusal
from gpuarrays.model import FileKey, Reads, Region, Shards, TiledLevel, Tiles, TileTable, Wrapped
from gpuarrays.model.tiles import Column, Tile
from gpuarrays.model.zarr import CHECKSUM_BYTES
from gpuarrays.reader import chunks, plan
from gpuarrays.storage import host


@dataclass(frozen=True)
class Located:
    files: Sequence[FileKey]
    tiles: Tiles
    """Those whose bytes lie in one of the files."""
    lost: list[Refusal]
    """Those that should. The rest were never written."""


def locate(file: FileKey, level: TiledLevel, tiles: Tiles) -> Located:
    if isinstance(level.index, TileTable):
        return _in_table(level.index, tiles)
    return Located(*chunks.locate(file, level, level.index, tiles))


def fetch(
    file: FileKey, level: TiledLevel, files: Sequence[FileKey], tiles: Tiles
) -> tuple[NDArray[np.uint8], Tiles, list[Refusal]]:
    """The bytes of located tiles on the host, and the tiles with their offsets there.

    Of a store at a URL, some may prove to be absent. Those that should not be are refused, as are
    those that cannot be inflated from a zip file.
    """
    if file.zipped and chunks.are_members(files):
        return chunks.inflate(file, files, tiles)
    if chunks.are_members(files) and isinstance(level.index, Shards):
        return chunks.download(file, level, level.index, files, tiles)
    reads = Reads.covering(files, tiles, gap=host.GAP)
    return host.read_runs(reads), replace(tiles, offset=reads.offsets), []


def _in_table(table: TileTable, tiles: Tiles) -> Located:
    offset, length = table.offsets.take(tiles.number), table.lengths.take(tiles.number)
    tiles, files = replace(tiles, offset=offset, length=length), table.files
    sizes: Column | int = files[0].size
    if len(files) > 1:
        numbers = np.broadcast_to(table.file, table.offsets.shape).flat[tiles.number]
        used, numbers = np.unique(numbers, return_inverse=True)
        tiles, files = replace(tiles, file=numbers), tuple(files[n] for n in used)
        sizes = np.array([file.size for file in files])[tiles.file]
    inside = (offset >= 0) & (length > 0) & (offset <= sizes - length)
    if inside.all():
        return Located(files, tiles, [])
    outside = tiles[~inside & (length != 0)]
    lost = [_outside(t, files[t.file]) for t in outside]
    return Located(files, tiles[inside], lost)


def _outside(tile: Tile, file: FileKey) -> Refusal:
    part = f"its {tile.length} bytes" + f" at offset {tile.offset}" * (tile.offset >= 0)
    reason = f"{part} are not in {file.path}, which has {file.size}"
    return Refusal(tile.number, reason, damaged=True)


def tile_lengths(file: FileKey, level: TiledLevel) -> tuple[Column, Column]:
    """The numbers of all the tiles that have bytes, and how many each has."""
    tiles = locate(file, level, plan.tiles_of(level, Region.whole(level.shape))).tiles
    return tiles.number, tiles.length


def stored_tiles(
    file: FileKey, level: TiledLevel, region: Region
) -> tuple[NDArray[np.uint8], Column]:
    """The undecoded bytes of the tiles under a region, and the offset and length of each there.

    Those are an array of (planes, rows, columns, 2). An empty or lost tile has a length of 0.
    """
    wanted = plan.tiles_of(level, region)
    with host.unchanged(file):
        found = locate(file, level, wanted)
        data, tiles, _ = fetch(file, level, found.files, found.tiles)
    suffix = CHECKSUM_BYTES * (isinstance(level.encoding, Wrapped) and level.encoding.checksum)
    spans = np.zeros((len(wanted), 2), np.int64)
    spans[wanted.number.searchsorted(tiles.number)] = np.column_stack(
        (tiles.offset, (tiles.length - suffix).clip(0))
    )
    across = 1 + (wanted.left[-1] - wanted.left[0]) // level.tile_shape[1]
    return data, spans.reshape(wanted.plane[-1] + 1, -1, across, 2)
