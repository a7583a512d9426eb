"""Joins staged files into one, after a head that says where they went."""

import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, cast

from gpuarrays.errors import StorageError
from gpuarrays.storage.location import explained
from gpuarrays.writing.store import Store

_PIECE_BYTES = 1 << 20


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
        done = 0
        while piece := os.pread(source.fileno(), _PIECE_BYTES, source.tell() + done):
            done += os.pwrite(self._target.fileno(), piece, start + done)
        return done


class _InMemory(_OnDisk):
    """tmpfs lets one thread at a time write to a file, at 2 GB/s, but all may fill a mapping."""

    def _transfer(self, source: BinaryIO, size: int, start: int) -> int:
        fd, before = self._target.fileno(), start % mmap.ALLOCATIONGRANULARITY
        os.posix_fallocate(fd, start, size)
        with (
            mmap.mmap(fd, before + size, offset=start - before) as mapped,
            memoryview(mapped)[before:] as place,
        ):
            return int(cast(BufferedReader, source).readinto(place))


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
