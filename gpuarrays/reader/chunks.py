"""Finds the bytes of a Zarr array's chunks, in files of their own or through the tables of shards.

On disk, a file's size and time are looked up first. At a URL that would cost a request, so it only
shows when the bytes are fetched that a chunk's own file is absent, or that a shard is cut short.
In a zip file, the chunks are ranges of that one file, unless it has deflated them.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import per_process
from gpuarrays.codecs import Refusal, checksums
from gpuarrays.errors import CorruptTileError, MissingFileError
from gpuarrays.model import FileKey, Raw, Reads, Shards, TiledLevel, Tiles, Wrapped
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import CHECKSUM_BYTES, CUT, ENTRY_BYTES, LOST
from gpuarrays.runtime.launch_lock import waiting
from gpuarrays.storage import host
from gpuarrays.storage.archive import DAMAGED, archive_of
from gpuarrays.storage.remote.members import WHOLE, Members
from gpuarrays.storage.remote.requests import concurrently

_LARGEST_FILE = 1 << 44
"""Stands for the size of a shard at a URL."""
_FRAMING, _JPEG_HEADERS = 1 << 14, 1 << 20


def locate(
    store: FileKey, level: TiledLevel, shards: Shards, tiles: Tiles
) -> tuple[list[FileKey], Tiles, list[Refusal]]:
    """The files, the tiles that lie in them, and those that should."""
    places, within = np.divmod(level.chunk_places(tiles.number), shards.counts)
    numbers = np.ravel_multi_index(tuple(places.T), tuple(places.max(axis=0) + 1))
    _, first, file_of = np.unique(numbers, return_index=True, return_inverse=True)
    keys, size = [shards.key(*p) for p in places[first].tolist()], level.depth * level.tile_bytes
    files: list[FileKey | None]
    if store.zipped:
        listed = zip(keys, map(archive_of(store).size, keys), strict=True)
        files = [None if n is None else FileKey(store.path, n, 0, k, store.url) for k, n in listed]
    elif store.url:
        bound = _LARGEST_FILE if shards.entries else size
        files = [FileKey(store.path, bound, 0, key, store.url) for key in keys]
    else:
        files = [host.chunk_file(f"{store.path}/{key}") for key in keys]
    tables = _tables(store, level, shards, files) if shards.entries else []
    if store.url and tables:
        files = [None if table is None else file for file, table in zip(files, tables, strict=True)]
    sizes = np.array([file.size if file else -1 for file in files])
    faults = _faults(store, level, shards, keys, sizes)

    offset, length = np.zeros_like(file_of), sizes[file_of]
    groups = np.split(np.argsort(file_of), np.bincount(file_of).cumsum()) if tables else []
    for number, (table, rows) in enumerate(zip(tables, groups, strict=False)):
        offset[rows] = length[rows] = -1
        if isinstance(table, str):
            faults[number] = f"the table of shard {keys[number]} {table}"
        elif table is not None:
            offset[rows], length[rows] = table[np.dot(within[rows], shards.steps)].T
    found = (offset >= 0) & (length > 0) & (offset <= sizes[file_of] - length)
    if store.url or not tables:
        found &= length <= _longest(level)
    tiles = replace(tiles, file=file_of, offset=offset, length=length)
    lost = _refusals(tiles, faults)
    for tile in tiles[~found & ((offset != -1) | (length != -1))] if tables else ():
        reason = f"shard {keys[tile.file]} {CUT}, or its table is wrong: it has no {tile.length}"
        lost.append(Refusal(tile.number, f"{reason} bytes at offset {tile.offset}", damaged=True))
    tiles = replace(tiles, file=(np.cumsum(sizes >= 0) - 1)[file_of])
    held, tiles = [file for file in files if file], tiles[found]
    return _as_ranges(store, held, tiles, lost) if store.zipped else (held, tiles, lost)


def are_members(files: Sequence[FileKey]) -> bool:
    """Whether located files are only keys in a store, which `download` or `inflate` has to get."""
    return bool(files and files[0].member)


def _as_ranges(
    store: FileKey, members: list[FileKey], tiles: Tiles, lost: list[Refusal]
) -> tuple[list[FileKey], Tiles, list[Refusal]]:
    """Tiles in the members of a zip file, as ranges of the file itself if none is deflated."""
    archive, keys = archive_of(store), [member.member for member in members]
    if any(map(archive.is_deflated, keys)):
        return members, tiles, lost
    with waiting():
        starts = archive.starts(keys)
    faults = {n: f"{keys[n]} {DAMAGED}" for n in np.flatnonzero(starts < 0).tolist()}
    ranges = replace(tiles, file=0 * tiles.file, offset=tiles.offset + starts[tiles.file])
    return [store], ranges[starts[tiles.file] >= 0], lost + _refusals(tiles, faults)


def inflate(
    store: FileKey, members: Sequence[FileKey], tiles: Tiles
) -> tuple[NDArray[np.uint8], Tiles, list[Refusal]]:
    """As `download`, for tiles in the members of a zip file."""
    archive, reads = archive_of(store), Reads.covering(members, tiles, gap=0)
    data, faults = np.empty(reads.size, np.uint8), {}

    def read(part: tuple[FileKey, Column], _: object) -> None:
        member, runs = part
        try:
            found = archive.read(member.member, runs[:, :2].tolist())
        except CorruptTileError as error:
            faults[members.index(member)] = str(error)
        else:
            data.data[runs[0, 2] : runs[-1, 1:].sum()] = b"".join(found)

    concurrently(read, reads.parts)
    tiles = replace(tiles, offset=reads.offsets)
    return data, tiles[~np.isin(tiles.file, list(faults))], _refusals(tiles, faults)


def download(
    store: FileKey, level: TiledLevel, shards: Shards, files: Sequence[FileKey], tiles: Tiles
) -> tuple[NDArray[np.uint8], Tiles, list[Refusal]]:
    """The bytes of tiles at a URL, the tiles that are among them, and those that should be."""
    if shards.entries:
        reads = Reads.covering(files, tiles, gap=0)
        data, unread = Members(store).read_runs(reads)
        tiles = replace(tiles, offset=reads.offsets)
        begun = unread[:, 0].searchsorted(tiles.offset + tiles.length)
        cut = begun > unread[:, 1].searchsorted(tiles.offset, side="right")
        faults = {n: f"shard {files[n].member} {CUT}" for n in set(tiles.file[cut].tolist())}
        return data, tiles[~cut], _refusals(tiles[cut], faults)
    used, file_of = np.unique(tiles.file, return_inverse=True)
    keys = [files[number].member for number in used.tolist()]
    contents = Members(store, _longest(level) + 1).get_each(WHOLE, keys)
    sizes = np.array([-1 if each is None else len(each) for each in contents])
    offsets = sizes.clip(0).cumsum() - sizes
    tiles = replace(tiles, file=file_of, offset=offsets[file_of], length=sizes[file_of])
    data = np.frombuffer(b"".join(filter(None, contents)), np.uint8)
    lost = _refusals(tiles, _faults(store, level, shards, keys, sizes))
    return data, tiles[(tiles.length > 0) & (tiles.length <= _longest(level))], lost


def _longest(level: TiledLevel) -> int:
    """A bound on a chunk's stored bytes, since no codec doubles them."""
    raw = isinstance(level.encoding, Wrapped) and isinstance(level.encoding.inner, Raw)
    return 2 * level.depth * level.tile_bytes + (_FRAMING if raw else _JPEG_HEADERS)


def _faults(
    store: FileKey, level: TiledLevel, shards: Shards, keys: list[str], sizes: Column
) -> dict[int, str]:
    """Of the files that are empty, too long, or absent with a size of -1.

    Other writers leave out a file that holds nothing but the fill value.
    """
    absent, document = np.flatnonzero(sizes < 0).tolist(), shards.document
    if absent and document and not _has(store, document):
        raise MissingFileError(f"{store.path} has gone, or has lost {document}")
    faults = {number: f"{keys[number]} {LOST}" for number in absent if shards.dense}
    for number in () if shards.entries else np.flatnonzero(sizes > _longest(level)).tolist():
        faults[number] = f"{keys[number]} has over {_longest(level)} bytes, too many for one chunk"
    return faults | {n: f"{keys[n]} {CUT}" for n in np.flatnonzero(sizes == 0).tolist()}


def _has(store: FileKey, key: str) -> bool:
    if store.zipped:
        return archive_of(store).size(key) is not None
    if not store.url:
        return Path(store.path, key).exists()
    with waiting():
        return Members(store).get(WHOLE, key) is not None


def _refusals(tiles: Tiles, faults: dict[int, str]) -> list[Refusal]:
    lost = tiles[np.isin(tiles.file, list(faults))] if faults else ()
    return [Refusal(tile.number, faults[tile.file], damaged=True) for tile in lost]


def _tables(
    store: FileKey, level: TiledLevel, shards: Shards, files: Sequence[FileKey | None]
) -> list[Column | str | None]:
    """For each shard: its table, what is wrong with that, or None if it is absent."""
    at_end, checksum = shards.table_at_end, shards.table_checksum
    size = shards.entries * ENTRY_BYTES + checksum * CHECKSUM_BYTES
    if store.zipped:
        return _zipped_tables(store, shards, files, size, size + shards.entries * _longest(level))
    if not store.url:
        return [_local_table(f, size, at_end, checksum) if f else None for f in files]
    part = slice(-size, None) if at_end else slice(0, size)
    with waiting():
        found = Members(store).get_each(part, [file.member for file in files if file])
    return [None if data is None else _table(data, size, checksum) for data in found]


def _zipped_tables(
    store: FileKey, shards: Shards, files: Sequence[FileKey | None], size: int, longest: int
) -> list[Column | str | None]:
    archive, kept = archive_of(store), {file: _kept(store, file.member) for file in files if file}

    def read(file: FileKey, _: object) -> None:
        count, key = min(size, file.size), file.member
        if file.size > longest and archive.is_deflated(key):
            kept[file].append(f"is not read: the shard would inflate to {file.size} bytes")
            return
        try:
            (data,) = archive.read(key, [((file.size - count) * shards.table_at_end, count)])
            kept[file].append(_table(data, size, shards.table_checksum))
        except CorruptTileError as error:
            kept[file].append(f"cannot be read: {error}")

    with waiting():
        concurrently(read, [file for file, table in kept.items() if not table])
    return [kept[file][0] if file else None for file in files]


@per_process(maxsize=256)
def _kept(store: FileKey, key: str) -> list[Column | str]:
    """It holds a shard's table once that has been read."""
    return []


@per_process(maxsize=256)
def _local_table(file: FileKey, size: int, at_end: bool, checksum: bool) -> Column | str:
    data = bytearray(count := min(size, file.size))
    with host.opened(file) as fd:
        offset = (file.size - count) * at_end
        host.check_count(file, host.read_into(fd, memoryview(data), offset), count)
    return _table(bytes(data), size, checksum)


def _table(data: bytes, size: int, checksum: bool) -> Column | str:
    """The offset and the length of each chunk. Both are -1 if it is absent."""
    if len(data) < size:
        return f"{CUT}: it needs {size} bytes, and the shard has {len(data)}"
    if checksum and not checksums.holds(data):
        return "does not match its checksum"
    return np.frombuffer(data, "<i8", size // ENTRY_BYTES * 2).reshape(-1, 2)
