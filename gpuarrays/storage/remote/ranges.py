"""Byte ranges of remote files, in merged and concurrent requests."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpuarrays.model import FileKey
from gpuarrays.storage.remote.link import PIECE, Link
from gpuarrays.storage.remote.requests import concurrently, link_to, retried

GAP = 256 << 10
"""Reading over a gap this long takes less time than another request."""

Write = Callable[[int, memoryview], object]
"""Takes a position, and the bytes that belong there."""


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
