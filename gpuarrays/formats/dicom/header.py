"""The attributes that precede the pixels. pydicom parses them, within limits.

The exception is the Per-Frame Functional Groups Sequence, which says where each frame of a sparse
image lies. pydicom takes most of a minute over 100,000 frames. Each wanted attribute occurs once in
every frame's item, and its tag and length make eight telltale bytes, so those are searched for.
"""

import functools
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

from pydicom.dataset import Dataset, FileDataset
from pydicom.filereader import read_dataset, read_partial
from pydicom.tag import BaseTag

from gpuarrays.errors import GPUArraysError
from gpuarrays.formats.base import UnreadableError
from gpuarrays.model import FileKey

PER_FRAME_GROUPS = 0x52009230
PIXEL_DATA = 0x7FE00010
FLOAT_PIXEL_DATA = 0x7FE00008
UNDEFINED_LENGTH = 0xFFFFFFFF

_MOST_BYTES = 1 << 28
"""An ICC profile takes up to 13 MB, and an extended offset table 16 bytes a frame."""
_MOST_READS = 100_000
"""An attribute takes two or three. pydicom would see a file of zeros as millions of them."""
ROW, COLUMN, Z_OFFSET, OPTICAL_PATH = 0x0048021F, 0x0048021E, 0x0040074A, 0x00480106

_ITEM, _ITEM_END, _SEQUENCE_END = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
_LONGEST_VALUE = 64
_LONGEST_ITEM = 1 << 16
_LONGEST_SEQUENCE = 1 << 30
_WINDOW = 1 << 20


@dataclass(frozen=True)
class Element:
    """An attribute whose value has not been read."""

    tag: int
    vr: str | None
    length: int
    offset: int
    """Of the value."""


class Header:
    """Reads a file's attributes in order, up to those that pydicom is too slow for."""

    def __init__(self, stream: BinaryIO, file: FileKey) -> None:
        self._stream = _Bounded(stream, file.size)
        self.next: Element | None = None
        """The attribute at which reading stopped, unless the file ended first."""

    def start(self, until: int) -> FileDataset:
        """The attributes whose tags are below `until`."""
        self._stream.seek(0)
        with self._parsing(until) as stop:
            dataset = read_partial(cast(BinaryIO, self._stream), stop)
        self._encoding = dataset.original_encoding
        return dataset

    def resume(self, offset: int, until: int) -> Dataset:
        implicit, little = map(bool, self._encoding)
        self._stream.seek(offset)
        with self._parsing(until) as stop:
            return read_dataset(cast(BinaryIO, self._stream), implicit, little, stop_when=stop)

    @contextmanager
    def _parsing(self, until: int) -> Iterator[Any]:
        def stop(tag: BaseTag, vr: str | None, length: int) -> bool:
            reached = int(tag) >= until
            self.next = Element(int(tag), vr, length, self._stream.tell()) if reached else None
            return reached

        self.next = None
        try:
            yield stop
        except (GPUArraysError, UnreadableError):
            raise
        except Exception as error:  # Damage makes pydicom fail in many ways.
            if isinstance(error.__context__, GPUArraysError | UnreadableError):
                raise error.__context__ from None
            raise UnreadableError(f"its header is damaged or cut off: {error}") from None


class _Bounded:
    """A stream that keeps pydicom from spending time and memory on a damaged file's say-so."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size = stream, size
        self._at, self._bytes, self._reads = 0, 0, 0

    def read(self, count: int = -1) -> bytes:
        if count < 0:  # pydicom wants to inflate all the rest in memory.
            raise UnreadableError("it is deflated as a whole, so its frames cannot be located")
        count = min(count, max(0, self._size - self._at))
        self._bytes, self._reads = self._bytes + count, self._reads + 1
        if self._bytes > _MOST_BYTES or self._reads > _MOST_READS:
            raise UnreadableError("its header is too long to be true")
        self._at += count
        return self._stream.read(count)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = self._stream.seek(offset, whence)
        return self._at

    def tell(self) -> int:
        return self._at  # The stream's own is a system call.


@dataclass(frozen=True)
class Groups:
    values: dict[int, list[bytes]] = field(default_factory=dict)
    """For each tag, its values in the order of the frames."""
    end: int = 0
    """Where the next attribute starts."""


def read_groups(stream: BinaryIO, sequence: Element, frames: int, order: str) -> Groups:
    """`order` is the byte order, "<" or ">"."""
    found: dict[int, list[bytes]] = {tag: [] for tag in (ROW, COLUMN, Z_OFFSET, OPTICAL_PATH)}
    length = min(sequence.length, _WINDOW + frames * _LONGEST_ITEM, _LONGEST_SEQUENCE)
    stream.seek(end := sequence.offset)
    windows = _windows(stream, length, order)
    if undefined := sequence.length == UNDEFINED_LENGTH:
        windows = _until_delimiter(windows, order)
    for window in windows:
        end += len(window)
        for tag, values in found.items():
            values += [match[4:] for match in _attribute(tag, order).findall(window)]
    return Groups(found, end if undefined else sequence.offset + sequence.length)


def _windows(stream: BinaryIO, length: int, order: str) -> Iterator[bytes]:
    """Pieces that end where an item starts, so that no short attribute is split."""
    rest = b""
    while data := stream.read(min(length, _WINDOW)):
        length -= len(data)
        window = rest + data
        cut = window.rfind(_tag(_ITEM, order), len(rest) + 1)
        cut = cut if cut > 0 else max(0, len(window) - _LONGEST_ITEM)
        yield window[:cut]
        rest = window[cut:]
    yield rest


def _until_delimiter(windows: Iterator[bytes], order: str) -> Iterator[bytes]:
    """The sequence's own delimiter lies in no item, and a tag above its own follows it."""
    opening, closing = _tag(_ITEM, order) + b"\xff" * 4, _tag(_ITEM_END, order) + bytes(4)
    later_group = rb"(?=.[\x52-\x7f])" if order == "<" else rb"(?=[\x52-\x7f])"
    delimiter = re.compile(re.escape(_tag(_SEQUENCE_END, order) + bytes(4)) + later_group, re.S)
    depth = 0
    for window in windows:
        counted = 0
        for end in (*(match.end() for match in delimiter.finditer(window)), None):
            depth += window.count(opening, counted, end) - window.count(closing, counted, end)
            if end and depth <= 0:
                yield window[:end]
                return
            counted = end or 0
        yield window
    raise UnreadableError("it is damaged or cut off in the list of its frames")


@functools.cache
def _attribute(tag: int, order: str) -> re.Pattern[bytes]:
    """Captures the four bytes that give the length, with or without a VR, and then the value."""
    forms = []
    for length in range(_LONGEST_VALUE + 1):
        short, long = (re.escape(struct.pack(order + code, length)) for code in "HI")
        forms.append(b"(?:[A-Z]{2}%b|%b).{%d}" % (short, long, length))
    return re.compile(b"%b(%b)" % (re.escape(_tag(tag, order)), b"|".join(forms)), re.S)


def _tag(tag: int, order: str) -> bytes:
    return struct.pack(f"{order}HH", *divmod(tag, 1 << 16))
