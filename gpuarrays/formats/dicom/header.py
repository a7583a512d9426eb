"""The attributes that precede the pixels. pydicom parses them, within limits."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
