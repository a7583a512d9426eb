"""Plain positional reads, of local files and of those at URLs."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.errors import FileChangedError, OpenError
from gpuarrays.model import FileKey, Reads, Runs
from gpuarrays.model.zarr import ROOT_FILES
from gpuarrays.storage import scattered
from gpuarrays.storage.remote import ranges

GAP = 256
"""Ranges this close are read as one: writers pad tiles, or put a few bytes between them."""
_MANY_RUNS = 16
_SHARE = 4 << 20
"""Bytes that are worth another thread."""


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
            try:
                _check(store, Path(store.path, store.member).stat())
            except FileNotFoundError as error:
                raise OpenError.wrap(error) from None


def _check(file: FileKey, status: os.stat_result) -> None:
    if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
        raise FileChangedError(file.changed)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Or a named pipe would hang here.
    except OSError as error:
        raise OpenError.wrap(error) from None
    try:
        os.set_blocking(fd, True)
        yield fd
    finally:
        os.close(fd)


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
    remote = []
    for file, runs, start in reads.parts:
        if file.url:
            remote.append((file, [(offset, length, start + at) for offset, length, at in runs]))
            continue
        with opened(file) as fd:
            into = out[start : start + runs.size]
            left = runs if len(runs) < _MANY_RUNS else _read_together(fd, runs, into, all_cores)
            for offset, length, position in left:
                check_count(file, read_into(fd, into[position:][:length].data, offset), length)
    if remote:
        ranges.read(remote, ranges.into(out.data))
    return out


def _read_together(fd: int, runs: Runs, out: NDArray[np.uint8], all_cores: bool) -> Any:
    """Returns the offset, length and position of each run that it did not read whole."""
    table = np.stack((runs.offset, runs.length, runs.position))
    shares = np.array_split(table, min(CPU_COUNT, 1 + runs.size // _SHARE) if all_cores else 1, 1)
    spread = map_on_all_cores if len(shares) > 1 else map
    counts = np.concatenate([*spread(lambda share: scattered.read(fd, out, *share), shares)])
    return table.T[counts != runs.length].tolist()


def check_count(file: FileKey, count: int, expected: int) -> None:
    if count != expected:
        raise FileChangedError(f"{file.path} gave {count} bytes where {expected} were expected")
