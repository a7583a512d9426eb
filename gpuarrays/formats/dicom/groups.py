"""The Per-Frame Functional Groups Sequence, which says where each frame of a sparse image lies.

pydicom takes most of a minute over 100,000 frames. Each wanted attribute occurs once in every
frame's item, and its tag and length make eight telltale bytes, so they are searched for instead.
"""

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.dicom.header import UNDEFINED_LENGTH, Element

ROW, COLUMN, Z_OFFSET, OPTICAL_PATH = 0x0048021F, 0x0048021E, 0x0040074A, 0x00480106

_ITEM, _ITEM_END, _SEQUENCE_END = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
_LONGEST_VALUE = 64
_LONGEST_ITEM = 1 << 16
_LONGEST_SEQUENCE = 1 << 30
_WINDOW = 1 << 20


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
