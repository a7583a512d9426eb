"""Transfers between a file and host memory, at any alignment."""

import errno
import fcntl
import mmap
import os
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import OpenError

Bytes = NDArray[np.uint8]
Transfer = Callable[[int, Bytes, int], int]

_PAGE = 4096
_BOUNCE = 8 << 20
_O_DIRECT = getattr(os, "O_DIRECT", 0)


class Descriptor:
    """A file seen through up to two descriptors: one with O_DIRECT and one without.

    Whole pages use the first, and the ragged ends of a transfer the second. Padding a write to
    whole pages instead would rewrite bytes that belong to other writers.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        self._owned: list[int] = []
        self._buffered: int = fd
        self._direct: int | None = None
        if self.flags & _O_DIRECT:
            try:
                self._buffered, self._direct = self._reopen(0), fd
            except OSError as error:
                raise OpenError.wrap(error) from None

    @property
    def path(self) -> str:
        """A name for this very file, even if it has been renamed or deleted."""
        return f"/proc/self/fd/{self.fd}"

    def adopt(self, *, direct: bool) -> None:
        """Take over the descriptor, and add O_DIRECT if asked and the file system allows it."""
        self._owned.append(self.fd)
        if direct:
            with suppress(OSError):
                self._direct = self._reopen(_O_DIRECT)

    def close(self) -> None:
        while self._owned:
            os.close(self._owned.pop())

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, out: Bytes, offset: int) -> int:
        """Returns the count, which is short only at the end of the file."""
        return self._transfer(out, offset, _read, _read_pages)

    def write(self, data: Bytes, offset: int) -> int:
        return self._transfer(data, offset, _write, _write_pages)

    def read_mapped(self, out: Bytes, offset: int) -> int:
        count = max(0, min(len(out), self.size() - offset))  # Beyond the end lies a bus error.
        if count:
            skip = offset % mmap.ALLOCATIONGRANULARITY
            with mmap.mmap(
                self.fd, skip + count, prot=mmap.PROT_READ, offset=offset - skip
            ) as pages:
                out[:count] = np.frombuffer(pages, np.uint8, count, skip)
        return count

    def _reopen(self, extra_flags: int) -> int:
        kept = self.flags & (os.O_ACCMODE | os.O_SYNC | os.O_DSYNC)
        self._owned.append(os.open(self.path, kept | extra_flags))
        return self._owned[-1]

    def _transfer(self, data: Bytes, offset: int, buffered: Transfer, direct: Transfer) -> int:
        done = 0
        while done < len(data):
            at, rest = offset + done, data[done:]
            if self._direct is None:
                count = buffered(self._buffered, rest, at)
            elif at % _PAGE or len(rest) < _PAGE:
                count = buffered(self._buffered, rest[: _PAGE - at % _PAGE], at)
            else:
                try:
                    count = direct(self._direct, rest[: min(_BOUNCE, len(rest) & -_PAGE)], at)
                except OSError as error:
                    if error.errno != errno.EINVAL:
                        raise
                    # The file system takes the flag, but wants another alignment or none at all.
                    count = buffered(self._buffered, rest, at)
            if not count:
                break
            done += count
        return done


def _read(fd: int, out: Bytes, offset: int) -> int:
    return os.preadv(fd, [out.data], offset)


def _write(fd: int, data: Bytes, offset: int) -> int:
    return os.pwrite(fd, data.data, offset)


def _read_pages(fd: int, out: Bytes, offset: int) -> int:
    if out.ctypes.data % _PAGE == 0:
        return _read(fd, out, offset)
    bounce = _aligned(len(out))
    count = _read(fd, bounce, offset)
    out[:count] = bounce[:count]
    return count


def _write_pages(fd: int, data: Bytes, offset: int) -> int:
    if data.ctypes.data % _PAGE == 0:
        return _write(fd, data, offset)
    bounce = _aligned(len(data))
    bounce[:] = data
    return _write(fd, bounce, offset)


def _aligned(size: int) -> Bytes:
    padded = np.empty(size + _PAGE, np.uint8)
    return padded[-padded.ctypes.data % _PAGE :][:size]
