"""Plain positional reads."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import FileChangedError, OpenError
from gpuarrays.model import FileKey, Runs

GAP = 256
"""Ranges this close are read as one: writers pad tiles, or put a few bytes between them."""


def identify(path: str | os.PathLike[str]) -> FileKey:
    """The key of a file as it is now."""
    path = os.fsdecode(path)
    if "://" in path:
        raise OpenError("only local files can be opened, not URLs")
    absolute = str(Path(path).expanduser().resolve())
    with _opened(absolute) as fd:
        status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        raise OpenError(f"{absolute} is not a regular file")
    return FileKey.of(absolute, status)


@contextmanager
def opened(file: FileKey) -> Iterator[int]:
    """A descriptor of the file. Raises if the file changes before or while it is used."""

    def check(fd: int) -> None:
        if FileKey.of(file.path, os.fstat(fd)) != file:
            raise FileChangedError(f"{file.path} has changed since it was opened; open it again")

    with _opened(file.path) as fd:
        check(fd)
        try:
            yield fd
        finally:
            check(fd)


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


def read_runs(file: FileKey, runs: Runs, out: NDArray[Any] | None = None) -> NDArray[np.uint8]:
    """Read each run to its position in `out`, or in a new array."""
    out = np.empty(runs.size, np.uint8) if out is None else out
    with opened(file) as fd:
        for offset, length, position in runs:
            check_count(file, read_into(fd, out[position : position + length].data, offset), length)
    return out


def check_count(file: FileKey, count: int, expected: int) -> None:
    if count != expected:
        raise FileChangedError(f"{file.path} gave {count} bytes where {expected} were expected")
