"""Joins staged files into one, after a head that says where they went."""

import mmap
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from gpuarrays.errors import StorageError
from gpuarrays.storage.location import explained
from gpuarrays.writing.store import Store

_PIECE_BYTES, _BUFFER_BYTES = 8 << 20, 1 << 20
_PIECES_AT_ONCE = 8
"""More threads only fight over the file's pages, and take cores from the conversion."""


class Joined:
    """A file that is written from start to end, so its parts wait for the head."""

    adds_early = False
    """Whether to add each part as soon as it is there, and not once no task can write it again."""

    def __init__(self, file: Store, target: BinaryIO, head_size: int) -> None:
        self.size = head_size
        self._place, self._target, self._lock = file.place, target, threading.Lock()
        self._waiting: dict[int, tuple[Store, int, int]] = {}

    def add(self, part: Store, skip: int) -> tuple[bytes, int]:
        """Returns the first `skip` bytes, and where the rest goes. Threads may call it at once."""
        with part.opened() as source:
            skipped = source.read(skip)
            size = source.seek(0, os.SEEK_END) - skip
            with self._lock:
                start, self.size = self.size, self.size + size
            if self.adds_early:
                self._copy(source, skip, size, start)
            else:
                self._waiting[start] = part, skip, size
        return skipped, start

    def finish(self, head: bytes) -> None:
        with explained(self._place, "write to"):
            self._target.write(head)
        for start, (part, skip, size) in sorted(self._waiting.items()):
            with part.opened() as source:
                self._copy(source, skip, size, start)

    def _copy(self, source: BinaryIO, skip: int, size: int, start: int) -> None:
        with explained(self._place, "write to"):
            source.seek(skip)
            if self._transfer(source, size, start) != size:
                raise StorageError(f"a finished shard changed while it was copied to {self._place}")

    def _transfer(self, source: BinaryIO, size: int, start: int) -> int:
        pieces = iter(partial(source.read, _PIECE_BYTES), b"")
        return sum(map(self._target.write, pieces))


class _OnDisk(Joined):
    """The head goes in last, so that not even the draft opens until it is whole."""

    adds_early = True

    def __init__(self, file: Store, target: BinaryIO, head_size: int, pool: Executor) -> None:
        super().__init__(file, target, head_size)
        self._pool, self._writing = pool, threading.Lock()

    def _transfer(self, source: BinaryIO, size: int, start: int) -> int:
        copy, first = partial(self._piece, source.fileno()), source.tell()
        pieces = [
            self._pool.submit(copy, first + at, min(_PIECE_BYTES, size - at), start + at)
            for at in range(0, size, _PIECE_BYTES)
        ]
        wait(pieces)  # Even after a failure, since the source is about to be closed.
        return sum(piece.result() for piece in pieces)

    def _piece(self, source: int, offset: int, length: int, start: int) -> int:
        done = 0
        while data := os.pread(source, min(length - done, _BUFFER_BYTES), offset + done):
            done += os.pwrite(self._target.fileno(), data, start + done)
        return done


class _InMemory(_OnDisk):
    """tmpfs lets only one thread write to a file, at 2 GB/s, so the others fill mappings of it."""

    def _transfer(self, source: BinaryIO, size: int, start: int) -> int:
        with self._lock:
            os.ftruncate(self._target.fileno(), self.size)
        return super()._transfer(source, size, start)

    def _piece(self, source: int, offset: int, length: int, start: int) -> int:
        target, writes, done = self._target.fileno(), self._writing.acquire(blocking=False), 0
        with suppress(OSError):
            if writes:
                with _mapped(source, offset, length, mmap.ACCESS_READ) as data:
                    done = os.pwrite(target, data, start)
            else:
                with _mapped(target, start, length, mmap.ACCESS_WRITE) as place:
                    done = os.preadv(source, [place], offset)
        if writes:
            self._writing.release()
        # A mapping cannot say that the room has run out.
        return done + super()._piece(source, offset + done, length - done, start + done)


@contextmanager
def joined(file: Store, head_size: int) -> Iterator[Joined]:
    with file.created() as target, ThreadPoolExecutor(_PIECES_AT_ONCE) as pool:
        if isinstance(file.place, Path):
            kind = _InMemory if _is_in_memory(file.place.parent) else _OnDisk
            yield kind(file, target, head_size, pool)
        else:
            yield Joined(file, target, head_size)


@contextmanager
def _mapped(fd: int, start: int, length: int, access: int) -> Iterator[memoryview]:
    before = start % mmap.ALLOCATIONGRANULARITY
    with (
        mmap.mmap(fd, before + length, access=access, offset=start - before) as mapping,
        memoryview(mapping)[before:] as view,
    ):
        yield view


def _is_in_memory(folder: Path) -> bool:
    import psutil

    above = [
        each for each in psutil.disk_partitions(True) if folder.is_relative_to(each.mountpoint)
    ]
    return bool(above) and max(above, key=lambda each: len(each.mountpoint)).fstype == "tmpfs"
