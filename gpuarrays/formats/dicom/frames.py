"""Where the bytes of an instance's frames are (DICOM PS3.5, section 8.2 and annex A.4)."""

import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.dicom import values
from gpuarrays.formats.dicom.instance import Instance, blamed
from gpuarrays.model.tiles import Column

ITEM_HEADER = 8

_ITEM = b"\xfe\xff\x00\xe0"
_ITEM_START = struct.Struct("<4sI3s")
"""An item's tag, its length, and enough of its value to tell the start of a stream."""
_SPARE_FRAGMENTS = 1 << 20
_LOCAL_PROBES, _REMOTE_PROBES = 256, 4


@dataclass(frozen=True, eq=False)
class Frames:
    """An encapsulated frame includes the headers of the items that hold its fragments."""

    offsets: Column
    lengths: Column
    fragmented: bool = False
    """Whether some frame has several fragments."""


def locate_frames(files: Files, instance: Instance) -> Frames:
    with blamed(files, instance.file):
        if not instance.pixels.syntax:
            return _native(instance)
        with files.open(instance.file) as stream:
            return _encapsulated(stream, instance)


def join_fragments(frame: bytes) -> bytes:
    at, parts = 0, []
    while frame.startswith(_ITEM, at):
        start = at + ITEM_HEADER
        at = start + int.from_bytes(frame[at + len(_ITEM) : start], "little")
        parts.append(frame[start:at])
    if at != len(frame):
        raise ValueError("the headers of its fragments are damaged")
    return b"".join(parts)


def _native(instance: Instance) -> Frames:
    pixels, data, count = instance.pixels, instance.data, instance.count
    size = pixels.size
    # Files that were decompressed often keep the name of their subsampled original.
    if pixels.ycbcr and pixels.photometric.endswith("422") and data.length < count * size:
        size = size // 3 * 2
    if pixels.in_words and size % 2:
        if count > 1:
            raise UnreadableError("its frames share big-endian words, which is not supported")
        size += 1
    if (held := min(data.length, instance.file.size - data.offset)) < count * size:
        raise UnreadableError(
            f"it is cut off: its frames need {count * size} bytes, and it holds {held}"
        )
    if instance.tiled and held > count * size + max(1, size - 1):
        raise UnreadableError(f"its frames need {count * size} bytes, but it holds {held}")
    return Frames(data.offset + size * np.arange(count), np.full(count, size))


def _encapsulated(stream: BinaryIO, instance: Instance) -> Frames:
    size, count = instance.file.size, instance.count
    if (length := _item_length(stream, instance.data.offset)) is None:
        raise UnreadableError("it is damaged or cut off at the start of its pixel data")
    first = instance.data.offset + ITEM_HEADER + length
    if count * ITEM_HEADER > size - first:
        raise UnreadableError(f"it is cut off, or too short for its {count} frames")
    if (offsets := _offset_table(stream, instance, length)) is None:
        return _walk(stream, first, size, count)

    offsets += first
    try:
        last = _walk(stream, int(offsets[-1]), size, 1)
    except UnreadableError:
        return _walk(stream, first, size, count)
    lengths = np.append(np.diff(offsets), last.lengths)
    # To look at every frame would read the whole file. Writers split the longest, if any.
    probes = np.argsort(-lengths)[: _REMOTE_PROBES if instance.file.url else _LOCAL_PROBES]
    seen = {n: _item_length(stream, int(offsets[n])) for n in sorted(probes)}
    if None in seen.values():
        with suppress(UnreadableError):  # Then a frame is at fault, and not the table.
            return _walk(stream, first, size, count)
    split = any(held not in (None, lengths[n] - ITEM_HEADER) for n, held in seen.items())
    return Frames(offsets, lengths, split or last.fragmented)


def _offset_table(stream: BinaryIO, instance: Instance, basic_length: int) -> Column | None:
    """The extended table or else the basic one, if it makes sense. The basic wraps at 4 GiB."""
    extended = values.value_of(instance.dataset, "ExtendedOffsetTable")
    if isinstance(extended, bytes) and len(extended) == 8 * instance.count:
        offsets = np.frombuffer(extended, "<i8").astype(np.int64)
    elif basic_length == 4 * instance.count:
        stream.seek(instance.data.offset + ITEM_HEADER)
        offsets = np.frombuffer(stream.read(basic_length), "<u4").astype(np.int64)
    else:
        return None
    inside = offsets[0] == 0 and 0 <= offsets.min() <= offsets.max() < instance.file.size
    return offsets if inside and (np.diff(offsets) > ITEM_HEADER).all() else None


def _walk(stream: BinaryIO, at: int, size: int, count: int) -> Frames:
    """Find `count` frames by going from each fragment to the next."""
    offsets, starts = [], []
    for _ in range(count + _SPARE_FRAGMENTS):
        stream.seek(at)
        tag, length, start = _ITEM_START.unpack(
            stream.read(_ITEM_START.size).ljust(_ITEM_START.size)
        )
        if tag != _ITEM:
            break
        offsets.append(at)
        starts.append(start)
        if (at := at + ITEM_HEADER + length) > size:
            raise UnreadableError(f"it is cut off: a frame ends at byte {at}, and it has {size}")
    else:
        raise UnreadableError("its frames have too many fragments to be true")
    if fragmented := len(offsets) > count:
        firsts = [n for n, start in zip(offsets, starts, strict=True) if start == starts[0]]
        offsets = offsets[:1] if count == 1 else firsts
    if len(offsets) != count:
        raise UnreadableError(
            f"it is damaged or cut off: it should have {count} frames, and has {len(offsets)}"
        )
    return Frames(np.array(offsets), np.diff(offsets, append=at), fragmented)


def _item_length(stream: BinaryIO, at: int) -> int | None:
    stream.seek(at)
    header = stream.read(ITEM_HEADER)
    is_item = len(header) == ITEM_HEADER and header.startswith(_ITEM)
    return int.from_bytes(header[len(_ITEM) :], "little") if is_item else None
