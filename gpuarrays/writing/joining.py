"""Joins staged files into one, after a head that says where they went."""

import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.errors import StorageError
from gpuarrays.storage.location import explained
from gpuarrays.writing.store import Store

_PIECE_BYTES = 4 << 20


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

    def _transfer(self, source: BinaryIO, size: int, start: int) -> int:
        def copy(at: int) -> int:
            length = min(_PIECE_BYTES, size - at)
            return self._piece(source.fileno(), first + at, length, start + at)

        first = source.tell()
        return sum(map_on_all_cores(copy, range(0, size, _PIECE_BYTES)))

    def _piece(self, source: int, offset: int, length: int, start: int) -> int:
        done = 0
        while done < length and (data := os.pread(source, length - done, offset + done)):
            done += os.pwrite(self._target.fileno(), data, start + done)
        return done


class _InMemory(_OnDisk):
    """tmpfs lets one thread at a time write to a file, at 2 GB/s, but all may fill a mapping."""

    def _transfer(self, source: BinaryIO, size: int, start: int) -> int:
        with self._lock:
            os.ftruncate(self._target.fileno(), self.size)
        return super()._transfer(source, size, start)

    def _piece(self, source: int, offset: int, length: int, start: int) -> int:
        before = start % mmap.ALLOCATIONGRANULARITY
        with (
            suppress(OSError),
            mmap.mmap(self._target.fileno(), before + length, offset=start - before) as mapped,
            memoryview(mapped)[before:] as place,
        ):
            if os.preadv(source, [place], offset) == length:
                return length
        return super()._piece(source, offset, length, start)  # It says what is wrong.


@contextmanager
def joined(file: Store, head_size: int) -> Iterator[Joined]:
    kind = Joined
    if isinstance(file.place, Path):
        kind = _InMemory if _is_in_memory(file.place.parent) else _OnDisk
    with file.created() as target:
        yield kind(file, target, head_size)


def _is_in_memory(folder: Path) -> bool:
    import psutil

    above = [
        each for each in psutil.disk_partitions(True) if folder.is_relative_to(each.mountpoint)
    ]
    return bool(above) and max(above, key=lambda each: len(each.mountpoint)).fstype == "tmpfs"
