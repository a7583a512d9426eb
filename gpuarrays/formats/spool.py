"""Pixels that can only be decoded all at once, kept on disk for the process that decoded them."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.faults import outside_cause
from gpuarrays.errors import CorruptTileError, StorageError

T = TypeVar("T")


class Once(Generic[T]):
    """A value that each process makes at its first use. Damage is remembered like a value."""

    def __init__(self) -> None:
        # By process, since a fork copies a lock that is held, and shares the temporary file.
        self._locks: dict[int, threading.Lock] = {}
        self._values: dict[int, T] = {}
        self._damage: str | None = None

    def get(self, make: Callable[[], T]) -> T:
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if process not in self._values and self._damage is None:
                try:
                    self._values[process] = make()
                except CorruptTileError as error:
                    if cause := outside_cause(error):  # It may pass, so it is not remembered.
                        raise cause from None
                    self._damage = str(error)
            if self._damage is not None:
                raise CorruptTileError(self._damage)
            return self._values[process]


class _Spool:
    """One unlinked file for all of a process's extents, so that they share a descriptor."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile(prefix="gpuarrays-") as file:
            self.fd = os.dup(file.fileno())
        self._process, self._end, self._lock = os.getpid(), 0, threading.Lock()

    def reserve(self, size: int) -> int:
        with self._lock:
            start = self._end
            end = start + size + -size % mmap.ALLOCATIONGRANULARITY
            os.ftruncate(self.fd, end)
            self._end = end
        return start

    def release(self, start: int, size: int) -> None:
        if os.getpid() == self._process and hasattr(mmap, "MADV_REMOVE"):
            with suppress(OSError), mmap.mmap(self.fd, size, offset=start) as pages:
                pages.madvise(mmap.MADV_REMOVE)


_spool: Once[_Spool] = Once()


class Extent:
    """Bytes in the temporary file. They take space once written, and until this is collected."""

    def __init__(self, size: int) -> None:
        self.size = size
        with self._writing():
            spool = _spool.get(_Spool)
            self._fd, self._start = spool.fd, spool.reserve(size)
        weakref.finalize(self, spool.release, self._start, size).atexit = False

    def write(self, start: int, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B")
        with self._writing():
            while rest:
                count = os.pwrite(self._fd, rest, self._start + start)
                rest, start = rest[count:], start + count

    def mapped(self) -> NDArray[np.uint8]:
        """For a decoder that needs all of its input or output as one array."""
        with self._writing():
            # A full disk would otherwise kill the process when it touches a page.
            os.posix_fallocate(self._fd, self._start, self.size)
            return np.frombuffer(mmap.mmap(self._fd, self.size, offset=self._start), np.uint8)

    def read(self, start: int, count: int) -> NDArray[np.uint8]:
        out, done = np.empty(count, np.uint8), 0
        while done < count:
            done += os.preadv(self._fd, [out[done:].data], self._start + start + done)
        return out

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"{self.size} decoded bytes cannot be kept in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with room for them."
            ) from None
