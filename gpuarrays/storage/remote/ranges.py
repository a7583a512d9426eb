"""Reads remote files in merged and concurrent requests: byte ranges, or as a stream."""

import io
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from gpuarrays._util.process import per_process
from gpuarrays.errors import GPUArraysError
from gpuarrays.model import FileKey
from gpuarrays.storage.remote.link import BLOCK, PIECE, Link
from gpuarrays.storage.remote.requests import concurrently, link_to, retried

GAP = 256 << 10
"""Reading over a gap this long takes less time than another request."""

Write = Callable[[int, memoryview], object]
"""Takes a position, and the bytes that belong there."""
_MOST_BLOCKS = 4 * PIECE // BLOCK


class Run(NamedTuple):
    offset: int
    length: int
    position: int

    @property
    def stop(self) -> int:
        return self.offset + self.length


@dataclass(frozen=True)
class Source:
    """One version of a file, and the way to it."""

    file: FileKey
    link: Link

    @classmethod
    def of(cls, file: FileKey) -> "Source":
        assert file.url
        return cls(file, link_to(file.url))

    def confirm(self, ended: threading.Event | None = None) -> None:
        retried(self.link, partial(self.link.confirm, self.file), ended)


def read(parts: Sequence[tuple[FileKey, Iterable[tuple[int, int, int]]]], write: Write) -> None:
    """Hand each run of each file to `write`, and raise if one of the files has changed."""
    sources = {file: Source.of(file) for file in dict(parts)}
    fetch([(sources[file], runs) for file, runs in parts], write)
    concurrently(Source.confirm, list(sources.values()))


def fetch(parts: Sequence[tuple[Source, Iterable[tuple[int, int, int]]]], write: Write) -> None:
    """`write` is called by one thread at a time, and never after this has returned or raised."""
    gate, is_open = threading.Lock(), True

    def request(piece: tuple[Source, list[Run]], ended: threading.Event) -> None:
        source, runs = piece
        start, stop = runs[0].offset, runs[-1].stop
        get = partial(source.link.read, source.file, start, stop)
        data = memoryview(retried(source.link, get, ended))
        with gate:
            for run in runs if is_open else ():
                write(run.position, data[run.offset - start : run.stop - start])

    try:
        concurrently(request, [(source, piece) for source, runs in parts for piece in pieces(runs)])
    finally:
        with gate:
            is_open = False


def into(buffer: memoryview) -> Write:
    def write(position: int, data: memoryview) -> None:
        buffer[position : position + len(data)] = data

    return write


def pieces(runs: Iterable[tuple[int, int, int]]) -> Iterator[list[Run]]:
    """Group disjoint runs in ascending order by the request that gets them, cutting long ones."""
    piece: list[Run] = []
    for offset, length, position in runs:
        for skip in range(0, length, PIECE):
            run = Run(offset + skip, min(PIECE, length - skip), position + skip)
            if piece and (run.offset - piece[-1].stop > GAP or run.stop - piece[0].offset > PIECE):
                yield piece
                piece = []
            piece.append(run)
    if piece:
        yield piece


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
    """A remote file for the parsers, which read it a few bytes at a time."""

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
