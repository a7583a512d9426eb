"""A remote file for the parsers, which read it a few bytes at a time."""

import io
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from gpuarrays._util.process import per_process
from gpuarrays.errors import GPUArraysError
from gpuarrays.model import FileKey
from gpuarrays.storage.remote.link import BLOCK, PIECE
from gpuarrays.storage.remote.ranges import GAP, Source, fetch, into

_MOST_BLOCKS = 4 * PIECE // BLOCK


@contextmanager
def opened(file: FileKey) -> Iterator[BinaryIO]:
    """A failure to read is raised at the end, even if a parser hid it or took it for damage."""
    raw = _Blocks(Source.of(file))
    try:
        with io.BufferedReader(raw) as stream:
            yield stream
    except Exception:
        raw.finish()
        raise
    raw.finish()


def keep_start(file: FileKey, start: bytes) -> None:
    """The first block comes with the answer that identifies a file, and every format needs it."""
    if len(start) == min(BLOCK, file.size):
        _start(file.path, file.size, file.mtime_ns)[:] = start


@per_process(maxsize=256)
def _start(path: str, size: int, version: int) -> bytearray:
    return bytearray()


class _Blocks(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        file = source.file
        self.name, self._source, self._size = file.path, source, file.size
        start = bytes(_start(file.path, file.size, file.mtime_ns))
        self._blocks = OrderedDict({0: start} if start else {})
        self._position = 0
        self._last = range(len(self._blocks))
        """The blocks of the last fetch."""
        self._has_fetched = False
        self._failure: GPUArraysError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(f"the offset {position} is negative")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        number, skip = divmod(self._position, BLOCK)
        if not out:
            return 0
        if number not in self._blocks and len(out) > PIECE:
            self._fetch(self._position, out)
            count = len(out)
        else:
            if number not in self._blocks:
                self._load(number, -(-(skip + len(out)) // BLOCK))
            self._blocks.move_to_end(number)
            data = self._blocks[number][skip : skip + len(out)]
            out[: (count := len(data))] = data
        self._position += count
        return count

    def finish(self) -> None:
        self._blocks.clear()
        if self._failure:
            raise self._failure from None
        if self._has_fetched:
            self._source.confirm()

    def _load(self, first: int, count: int) -> None:
        """A parser that works its way forward gets twice as much each time."""
        if 0 <= first - self._last.stop <= GAP // BLOCK:
            count = max(count, min(2 * len(self._last), PIECE // BLOCK))
        wanted = range(first, first + count)
        self._last = range(first, next((n for n in wanted if n in self._blocks), wanted.stop))
        data = memoryview(bytearray(min(self._last.stop * BLOCK, self._size) - first * BLOCK))
        self._fetch(first * BLOCK, data)
        for number, at in enumerate(range(0, len(data), BLOCK), first):
            self._blocks[number] = bytes(data[at : at + BLOCK])
        while len(self._blocks) > _MOST_BLOCKS:
            self._blocks.popitem(last=False)

    def _fetch(self, offset: int, out: memoryview) -> None:
        if self._failure:  # Or a parser that carries on would sit through the retries each time.
            raise self._failure
        try:
            fetch([(self._source, [(offset, len(out), 0)])], into(out))
        except GPUArraysError as error:
            self._failure = error
            raise
        self._has_fetched = True
