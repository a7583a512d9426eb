"""The handle that `gpuarrays.filesystem.open` returns."""

import operator
import os
import stat
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np

from gpuarrays.errors import HandleError, InvalidBufferError, OpenError
from gpuarrays.filesystem.buffers import byte_view
from gpuarrays.filesystem.descriptor import Descriptor
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import device_of
from gpuarrays.storage import gds
from gpuarrays.workers.warn import fall_back

_STAGE = 16 << 20
_LARGEST_OFFSET = (1 << 63) - 1


class CuFileDriver:
    """Reads and writes an open file at given offsets. Threads may share one.

    Parameters
    ----------
    fd
        A descriptor, which is borrowed: it has to stay open while the driver is used, and the
        driver never closes it or moves its position.
    no_gds
        Copy GPU buffers through pinned host memory even where GPUDirect Storage works.
    use_mmap
        Read through a memory map. The driver then refuses to write.
    file_path
        The name of the file in error messages.
    """

    def __init__(
        self, fd: int, no_gds: bool = False, use_mmap: bool = False, file_path: str = ""
    ) -> None:
        self._name = file_path or f"descriptor {fd}"
        try:
            regular = stat.S_ISREG(os.fstat(fd).st_mode)
        except OSError as error:
            raise HandleError(f"{self._name} is not open") from error
        if not regular:
            raise OpenError(f"{self._name} is not a regular file")
        self._file = Descriptor(fd)
        self._release = weakref.finalize(self, self._file.close)
        self._mapped = use_mmap
        self._kvikio_allowed = not (no_gds or use_mmap)
        self._kvikio_handles: dict[bool, Any] = {}
        self._transfers = 0
        self._closed = False
        self._idle = threading.Condition()

    def pread(self, buf: Any, count: int, file_offset: int, buf_offset: int = 0) -> int:
        """Read bytes from the file into a buffer.

        Work that is queued on the buffer's GPU finishes first, and the bytes are in place when
        this returns.

        Parameters
        ----------
        buf
            A contiguous NumPy, CuPy or PyTorch array, any other object with the buffer protocol
            or an array interface, or an address on the host or the device.
        count
            The number of bytes to read.
        file_offset, buf_offset
            Where to start in the file and in the buffer, in bytes. Neither has to be aligned.

        Returns
        -------
        int
            The number of bytes read, which is less than `count` at the end of the file.
        """
        with self._transfer(buf, count, file_offset, buf_offset, reading=True) as view:
            view = view[: max(0, self._file.size() - file_offset)]
            read = self._file.read_mapped if self._mapped else self._file.read
            if device_of(view) == "cpu" or not view.size:
                return read(view, file_offset) if view.size else 0
            if handle := self._kvikio_handle():
                return int(handle.pread(view, view.size, file_offset).get())
            done = 0
            for part, pinned in _stages(view):
                got = read(pinned, file_offset + done)
                part[:got].set(pinned[:got])
                part.device.synchronize()
                done += got
            return done

    def pwrite(self, buf: Any, count: int, file_offset: int, buf_offset: int = 0) -> int:
        """Write bytes from a buffer to the file, which grows as needed.

        Parameters
        ----------
        buf
            Any buffer that `pread` accepts. It may be read-only.
        count
            The number of bytes to write.
        file_offset, buf_offset
            Where to start in the file and in the buffer, in bytes. Neither has to be aligned.

        Returns
        -------
        int
            The number of bytes written, which is `count`.
        """
        with self._transfer(buf, count, file_offset, buf_offset, reading=False) as view:
            if device_of(view) == "cpu":
                return self._file.write(view, file_offset)
            if handle := self._kvikio_handle():
                return int(handle.pwrite(view, view.size, file_offset).get())
            done = 0
            for part, pinned in _stages(view):
                done += self._file.write(part.get(out=pinned), file_offset + done)
            return done

    def close(self) -> bool:
        """Wait for running transfers, and release the file. Returns True, however often called."""
        with self._idle:
            self._closed = True
            self._idle.wait_for(lambda: not self._transfers)
            while self._kvikio_handles:
                self._kvikio_handles.popitem()[1].close()
            self._release()
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<CuFileDriver {self._name!r}{' (closed)' if self._closed else ''}>"

    def _adopt(self, *, direct: bool) -> None:
        self._file.adopt(direct=direct)

    @contextmanager
    def _transfer(
        self, buf: Any, count: int, file_offset: int, buf_offset: int, *, reading: bool
    ) -> Iterator[Block]:
        """Check a request, and keep the file open while the body moves the bytes of this view."""
        with self._idle:
            if self._closed:
                raise HandleError(f"{self._name} is closed")
            self._transfers += 1
        try:
            self._check_access(reading)
            count, file_offset, buf_offset = map(operator.index, (count, file_offset, buf_offset))
            if min(count, file_offset, buf_offset) < 0 or file_offset + count > _LARGEST_OFFSET:
                raise InvalidBufferError(
                    f"count {count}, file_offset {file_offset} or buf_offset {buf_offset} "
                    "is negative or too large"
                )
            view = byte_view(buf, count, buf_offset, writable=reading)
            if device_of(view) == "cpu":
                yield view
                return
            with view.device:
                view.device.synchronize()  # File I/O is not ordered with any stream.
                yield view
        finally:
            with self._idle:
                self._transfers -= 1
                self._idle.notify_all()

    def _check_access(self, reading: bool) -> None:
        access = self._file.flags & os.O_ACCMODE
        if reading and access == os.O_WRONLY:
            raise HandleError(f"{self._name} is not open for reading")
        if not reading and (access == os.O_RDONLY or self._mapped):
            raise HandleError(f"{self._name} is not open for writing")
        if not reading and self._file.flags & os.O_APPEND:
            raise HandleError(f"{self._name} has O_APPEND, under which Linux ignores file_offset")

    def _kvikio_handle(self) -> Any:
        """The handle for GPU buffers, or None if they have to be staged here."""
        if not self._kvikio_allowed:
            return None
        # A file that has just been created has nothing in it to try a read on.
        if reason := gds.why_off(self._file.path if self._file.size() >= gds.ALIGNMENT else None):
            fall_back("transport", f"{self._name} is staged through pinned memory: {reason}")
        direct = not reason
        flags = "r" if self._file.flags & os.O_ACCMODE == os.O_RDONLY else "r+"
        with self._idle:
            if direct not in self._kvikio_handles and gds.has_kvikio():
                # KvikIO opens the file anew, which its permissions may no longer allow.
                with suppress(RuntimeError, OSError):
                    handle = gds.open_handle(self._file.path, flags, direct=direct)
                    self._kvikio_handles[direct] = handle
            return self._kvikio_handles.get(direct)


def _stages(view: Block) -> Iterator[tuple[Block, Any]]:
    """Consecutive parts of a device view, each with pinned memory of its size."""
    import cupyx

    pinned = cupyx.empty_pinned(min(view.size, _STAGE), np.uint8)
    for start in range(0, view.size, _STAGE):
        part = view[start : start + _STAGE]
        yield part, pinned[: part.size]
