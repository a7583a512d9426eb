"""Finds the bytes of tiles: in a file's tile index, or in the tables of Zarr's shards."""

import math
import stat
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.codecs import Refusal, checksums
from gpuarrays.codecs.batch import DamagedError
from gpuarrays.errors import ArgumentError, MissingFileError, OpenError
from gpuarrays.model import FileKey, Reads, Region, Shards, TiledLevel, Tiles, TileTable
from gpuarrays.model.tiles import Column, Tile
from gpuarrays.model.zarr import CHECKSUM_BYTES, ENTRY_BYTES, LOST
from gpuarrays.reader import plan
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
    return _in_shards(file, level, level.index, tiles)


def _in_table(table: TileTable, tiles: Tiles) -> Located:
    offset, length = table.offsets.take(tiles.number), table.lengths.take(tiles.number)
    tiles, files = replace(tiles, offset=offset, length=length), table.files
    if len(files) > 1:
        numbers = np.broadcast_to(table.file, table.offsets.shape).flat[tiles.number]
        used, numbers = np.unique(numbers, return_inverse=True)
        tiles, files = replace(tiles, file=numbers), tuple(files[n] for n in used)
    sizes = np.array([file.size for file in files])[tiles.file]
    inside = (offset >= 0) & (length > 0) & (offset <= sizes - length)
    if inside.all():
        return Located(files, tiles, [])
    outside = tiles[~inside & (length != 0)]
    lost = [_outside(t, files[t.file], files[t.file].path) for t in outside]
    return Located(files, tiles[inside], lost)


def _in_shards(store: FileKey, level: TiledLevel, shards: Shards, tiles: Tiles) -> Located:
    axes = level.y_axis + 2
    chunks = np.stack(level.places(tiles.number), axis=1) // (
        *level.native_chunks[: axes - 2],
        1,
        1,
    )
    per_shard = np.floor_divide(shards.shape[:axes], level.native_chunks[:axes])
    places, within = np.divmod(chunks, per_shard)
    entry = np.ravel_multi_index(tuple(within.T), tuple(per_shard))
    shard_of = np.ravel_multi_index(tuple(places.T), tuple(places.max(axis=0) + 1))

    files: list[FileKey] = []
    lost: list[Refusal] = []
    found = np.zeros(len(tiles), bool)
    order = np.argsort(shard_of, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(shard_of[order])) + 1):
        key = shards.key((*places[rows[0]].tolist(), *(0,) * (len(level.shape) - axes)))
        if (file := _shard(Path(store.path, key))) is None:
            if shards.document and not Path(store.path, shards.document).exists():
                raise MissingFileError(f"{store.path} has gone, or has lost {shards.document}")
            numbers = tiles.number[rows].tolist() if shards.dense else []
            lost += [Refusal(n, f"shard {key} {LOST}", damaged=True) for n in numbers]
            continue
        try:
            table = _table(file, math.prod(per_shard), shards.table_at_end, shards.table_checksum)
        except DamagedError as error:
            reason = f"the table of shard {key} {error}"
            lost += [Refusal(n, reason, damaged=True) for n in tiles.number[rows].tolist()]
            continue
        offset, length = table[entry[rows]].T
        tiles.file[rows], tiles.offset[rows], tiles.length[rows] = len(files), offset, length
        found[rows] = (offset >= 0) & (length > 0) & (offset <= file.size - length)
        absent = (offset == -1) & (length == -1)
        lost += [_outside(t, file, f"shard {key}") for t in tiles[rows[~found[rows] & ~absent]]]
        files.append(file)
    return Located(files, tiles[found], lost)


def _shard(path: Path) -> FileKey | None:
    """Other writers leave out a shard that holds nothing but the fill value."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise OpenError.wrap(error) from None
    if not stat.S_ISREG(status.st_mode):
        raise OpenError(f"{path} should be a shard, and is not a regular file")
    return FileKey.of(str(path), status)


@per_process(maxsize=256)
def _table(file: FileKey, count: int, at_end: bool, checksum: bool) -> Column:
    """The offset and the length of each chunk. Both are -1 if it is absent."""
    size = count * ENTRY_BYTES + checksum * CHECKSUM_BYTES
    if file.size < size:
        raise DamagedError(f"needs {size} bytes, and the shard has {file.size}")
    data = np.empty(size, np.uint8)
    with host.opened(file) as fd:
        host.check_count(file, host.read_into(fd, data.data, (file.size - size) * at_end), size)
    if checksum and not checksums.holds(data):
        raise DamagedError("does not match its checksum")
    return data[: count * ENTRY_BYTES].view("<i8").reshape(count, 2)


def _outside(tile: Tile, file: FileKey, name: str) -> Refusal:
    part = f"its {tile.length} bytes" + f" at offset {tile.offset}" * (tile.offset >= 0)
    return Refusal(tile.number, f"{part} are not in {name}, which has {file.size}", damaged=True)


def tile_lengths(file: FileKey, level: TiledLevel) -> tuple[Column, Column]:
    """The numbers of all the tiles that have bytes, and how many each has."""
    tiles = locate(file, level, plan.tiles_of(level, Region.whole(level.shape))).tiles
    return tiles.number, tiles.length


def stored_tiles(file: FileKey, level: TiledLevel, region: Region) -> dict[int, memoryview]:
    """The undecoded bytes of the tiles under a region, by number, without the empty tiles."""
    if level.holes:
        raise ArgumentError(
            f"{level.name} of {file.path} has lost tiles, and cannot be copied; use another codec"
        )
    with host.unchanged(file):
        found = locate(file, level, plan.tiles_of(level, region))
        reads = Reads.covering(found.files, found.tiles, gap=host.GAP)
        data = host.read_runs(reads).data
    tiles = replace(found.tiles, offset=reads.offsets)
    return {tile.number: data[tile.offset : tile.offset + tile.length] for tile in tiles}
