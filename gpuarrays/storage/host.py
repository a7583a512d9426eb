"""Plain positional reads, of local files and of those at URLs."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.errors import FileChangedError, OpenError
from gpuarrays.model import FileKey, Reads
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import ROOT_FILES
from gpuarrays.storage import scattered
from gpuarrays.storage.remote import ranges

GAP = 256
"""Ranges this close are read as one: writers pad tiles, or put a few bytes between them."""
_MANY_RUNS = 16
_SHARE = 4 << 20
"""Bytes that are worth another thread."""
_FILES_IN_A_SHARE, _MOST_SHARES = 16, 8
"""Each file takes the GIL four times, so more threads would only queue for it."""


def identify(path: str | os.PathLike[str]) -> FileKey:
    """The key of a file, a Zarr store or another folder, as it is now."""
    absolute = Path(os.path.realpath(path))
    if absolute.name in ROOT_FILES:
        absolute = absolute.parent
    if not (member := root_file(absolute)) and absolute.is_dir():
        return FileKey(str(absolute), 0, 0, folder=True)
    with _opened(str(absolute / member)) as fd:
        status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        raise OpenError(f"{absolute} is not a regular file")
    return FileKey.of(str(absolute), status, member)


def root_file(folder: Path) -> str:
    """The file that makes a folder a Zarr store, if it has one."""
    try:
        return next((name for name in ROOT_FILES if (folder / name).is_file()), "")
    except OSError as error:
        raise OpenError.wrap(error) from None


def chunk_file(path: str) -> FileKey | None:
    """The key of a Zarr store's chunk or shard, unless it is absent."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except FileNotFoundError:
        return None
    except OSError as error:
        raise OpenError.wrap(error) from None
    if not stat.S_ISREG(status.st_mode):
        raise OpenError(f"{path} should hold chunks, and is not a regular file")
    return FileKey.of(path, status)


@contextmanager
def opened(file: FileKey) -> Iterator[int]:
    """A descriptor of the file. Raises if the file changes before or while it is used."""
    with _opened(file.path) as fd:
        _check(file, os.fstat(fd))
        try:
            yield fd
        finally:
            _check(file, os.fstat(fd))


@contextmanager
def unchanged(store: FileKey) -> Iterator[None]:
    """Raises if a local store is replaced or removed, which would look like absent chunks."""
    try:
        yield
    finally:
        if store.member and not store.url:
            confirm(store)


def confirm(file: FileKey) -> None:
    """Raises unless the path still leads to this version of the file."""
    try:
        status = os.stat(f"{file.path}/{file.member}".removesuffix("/"))  # noqa: PTH116
    except OSError as error:
        raise OpenError.wrap(error) from None
    _check(file, status)


def _check(file: FileKey, status: os.stat_result) -> None:
    if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
        raise FileChangedError(file.changed)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    fd = _open(path)
    try:
        os.set_blocking(fd, True)
        yield fd
    finally:
        os.close(fd)


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Or a named pipe would hang here.
    except OSError as error:
        raise OpenError.wrap(error) from None


def read_into(fd: int, buffer: memoryview, offset: int) -> int:
    """Fill `buffer` from `offset` on, and return the count: less only at the end of the file."""
    done = 0
    while done < len(buffer) and (count := os.preadv(fd, [buffer[done:]], offset + done)):
        done += count
    return done


def read_runs(
    reads: Reads, out: NDArray[Any] | None = None, *, all_cores: bool = False
) -> NDArray[np.uint8]:
    """Read each run to its position in `out`, or in a new array."""
    out = np.empty(reads.size, np.uint8) if out is None else out
    local = [part for part in reads.parts if not part[0].url]
    count = min(CPU_COUNT, _MOST_SHARES, len(local) // _FILES_IN_A_SHARE) if all_cores else 1
    if count > 1:
        map_on_all_cores(partial(_read_files, out, False), (local[n::count] for n in range(count)))
    else:
        _read_files(out, all_cores, local)
    if remote := [(file, runs.tolist()) for file, runs in reads.parts if file.url]:
        ranges.read(remote, ranges.into(out.data))
    return out


def _read_files(out: NDArray[Any], all_cores: bool, parts: list[tuple[FileKey, Column]]) -> None:
    """With the fewest system calls, since a store may have a file for every few kilobytes."""
    buffer = out.data
    for file, runs in parts:
        fd = _open(file.path)
        try:
            left = runs if len(runs) < _MANY_RUNS else _read_together(fd, runs, out, all_cores)
            for offset, length, at in left.tolist():
                check_count(file, read_into(fd, buffer[at : at + length], offset), length)
        finally:
            try:
                _check(file, os.fstat(fd))
            finally:
                os.close(fd)


def _read_together(fd: int, runs: Column, out: NDArray[np.uint8], all_cores: bool) -> Column:
    """Returns the runs that it did not read whole."""
    count = min(CPU_COUNT, 1 + runs[:, 1].sum() // _SHARE) if all_cores else 1
    spread, shares = map_on_all_cores if count > 1 else map, np.array_split(runs, count)
    counts = np.concatenate([*spread(lambda share: scattered.read(fd, out, *share.T), shares)])
    return runs.compress(counts != runs[:, 1], axis=0)


def check_count(file: FileKey, count: int, expected: int) -> None:
    if count != expected:
        raise FileChangedError(f"{file.path} gave {count} bytes where {expected} were expected")
