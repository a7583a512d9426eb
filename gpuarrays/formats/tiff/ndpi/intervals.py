"""A page's JPEG stream, and where its restart intervals lie: by McuStarts, or by its markers."""

import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, TiffPage

from gpuarrays.bitstreams.jpeg import (
    DRI,
    FRAMES,
    RESTART_MARKERS,
    RST0,
    START_OF_IMAGE,
    Header,
    segments,
)
from gpuarrays.formats.base import UnreadableError
from gpuarrays.model.tiles import Column

_HEADER_READS = (1 << 12, 1 << 22)
"""A scanner's header fits the first. One with a colour profile may need the second."""
_STARTS, _HIGH_WORDS = 65426, 65432
_MARKER_BYTES = 2
_PROBES = 4
"""Few, since each is a request if the file is at a URL."""
_SEARCH_BYTES = 1 << 22


@dataclass(frozen=True)
class Stream:
    page: TiffPage
    offset: int
    length: int

    @classmethod
    def of(cls, page: TiffPage) -> Self | None:
        """From the tags, since tifffile rewrites the page's attributes if it has McuStarts."""
        if page.compression != COMPRESSION.JPEG or page.jpegtables:
            return None
        match page.tags.valueof("StripOffsets"), page.tags.valueof("StripByteCounts"):
            case (int(offset),), (int(length),) if min(offset, length) > 0:
                return cls(page, offset, length)
        return None

    @property
    def held(self) -> int:
        """How many of its bytes lie in the file."""
        return max(0, min(self.length, int(self.page.parent.filehandle.size) - self.offset))

    def read(self, start: int, count: int) -> bytes:
        if start >= self.held:
            return b""
        file = self.page.parent.filehandle
        file.seek(self.offset + start)
        return bytes(file.read(min(count, self.held - start)))

    def header(self) -> Header | None:
        """None if it is damaged. It gives zero for a length that 16 bits cannot hold."""
        for count in _HEADER_READS:
            with suppress(ValueError):
                return Header.of(self.read(0, count))
        return None


def interval_shape(header: Header) -> tuple[int, int]:
    return header.mcu_shape[0], header.mcu_shape[1] * header.interval


def interval_header(header: Header) -> bytes:
    """The header under which one interval is an image."""
    parts = [START_OF_IMAGE]
    for marker, start, stop in segments(header.text):
        segment = header.text[start - 4 : stop]
        if marker in FRAMES:
            segment = segment[:5] + struct.pack(">HH", *interval_shape(header)) + segment[9:]
        if marker != DRI:
            parts.append(segment)
    return b"".join(parts)


def locate(name: str, stream: Stream, first: int, count: int) -> tuple[Column, Column]:
    """The offsets in the file and the lengths of `count` intervals, from byte `first` on."""
    if count * (_MARKER_BYTES + 1) > stream.held - first:
        raise UnreadableError(f"{name} needs {count} tiles, which {stream.held} bytes cannot hold")
    starts = _listed(stream, first, count)
    if starts is None or not _follow_markers(stream, starts):
        found, numbers = _search(stream, first, count)
        if len(found) == count - 1:
            starts = np.r_[first, found]
        elif starts is None:
            return _round_damage(name, stream, np.r_[first, found], numbers, count)
    return stream.offset + starts, np.diff(starts, append=stream.held)


def _listed(stream: Stream, first: int, count: int) -> Column | None:
    """What the tags give, if that is possible."""
    low, high = (stream.page.tags.valueof(tag) for tag in (_STARTS, _HIGH_WORDS))
    if not isinstance(low, np.ndarray) or low.shape != (count,):
        return None
    starts = low.astype(np.int64)
    if not (isinstance(high, np.ndarray) and high.shape == low.shape and high.any()):
        high = np.cumsum(np.diff(starts, prepend=0) < 0)  # Older scanners let the offsets wrap.
    starts += high.astype(np.int64) << 32
    ascending = (np.diff(starts) > 0).all() and starts.min() == first
    return starts if ascending and starts[-1] < stream.held else None


def _follow_markers(stream: Stream, starts: Column) -> bool:
    """Whether a few do, and each the one that is due. Any other wrong start fails to decode."""
    picks = {(len(starts) - 1) * n // _PROBES for n in range(1, _PROBES + 1)} - {0}
    return all(
        stream.read(int(starts[n]) - _MARKER_BYTES, _MARKER_BYTES)
        == bytes((0xFF, RST0 + (n - 1) % RESTART_MARKERS))
        for n in sorted(picks)
    )


def _search(stream: Stream, first: int, count: int) -> tuple[Column, Column]:
    """Where each restart marker ends, and its number. It gives up on far too many."""
    ends, numbers, total = [], [], 0
    for start in range(first, stream.held, _SEARCH_BYTES):
        data = np.frombuffer(stream.read(start, _SEARCH_BYTES + 1), np.uint8)
        at = np.flatnonzero(data[:-1] == 0xFF)
        at = at[data[at + 1] & 0xF8 == RST0]
        ends.append(start + at + _MARKER_BYTES)
        numbers.append(data[at + 1].astype(np.int64) - RST0)
        if (total := total + len(at)) > 2 * count:
            break
    return np.concatenate(ends), np.concatenate(numbers)


def _round_damage(
    name: str, stream: Stream, starts: Column, numbers: Column, count: int
) -> tuple[Column, Column]:
    """Count in from both ends while the markers are in order. Those between get no data."""
    found = len(numbers)
    turns = np.arange(found)
    head = _leading(numbers == turns % RESTART_MARKERS)
    tail = _leading(numbers[::-1] == (count - 2 - turns) % RESTART_MARKERS)
    # A marker that both counts reach could have either place.
    head, tail = min(head, found - tail), min(tail, found - head)
    if not 0 < head + tail < count or not count / 2 <= found <= 2 * count:
        raise UnreadableError(f"{name} needs {count} restart intervals, and has {found + 1}")
    lengths = np.diff(starts, append=stream.held)
    lost = count - head - tail
    kept = np.s_[:head], np.s_[len(starts) - tail :]
    # A marker alone is an interval that every decoder reports.
    marker = starts[max(head, 1)] - _MARKER_BYTES
    return (
        stream.offset + np.r_[starts[kept[0]], np.full(lost, marker), starts[kept[1]]],
        np.r_[lengths[kept[0]], np.full(lost, _MARKER_BYTES), lengths[kept[1]]],
    )


def _leading(flags: NDArray[np.bool_]) -> int:
    return int(np.argmin(np.r_[flags, False]))
