"""What has to be known of a TIFF file's chain of directories before tifffile follows it."""

from typing import BinaryIO

from gpuarrays.formats.base import UnreadableError

NDPI_TAG = 65420

_MOST_TAGS = 4096
"""tifffile takes a larger directory for the end of the chain."""
_FIRST_LINK_AT = 4
_ENTRY_BYTES, _BIG_ENTRY_BYTES = 12, 20


def has_ndpi_offsets(stream: BinaryIO, size: int) -> bool:
    """Whether the file is a classic TIFF with NDPI's 64-bit offsets.

    Its links take 8 bytes, and a directory's link is followed by the high word of each value.
    """
    if _read(stream, 0, 4) != b"II*\0":
        return False
    at = int.from_bytes(_read(stream, _FIRST_LINK_AT, 8), "little")
    count = int.from_bytes(_read(stream, min(at, size), 2), "little")
    entries = stream.read(count * _ENTRY_BYTES)
    codes = (entries[start : start + 2] for start in range(0, len(entries), _ENTRY_BYTES))
    if NDPI_TAG.to_bytes(2, "little") not in codes:
        return False
    if size > 1 << 32:
        return True
    # Other writers copy the tags into a plain TIFF file, where anything may follow a link.
    high_words = stream.read(8 + 4 * count)[8:]
    return len(high_words) == 4 * count and not any(high_words)


def follow(stream: BinaryIO, size: int, *, is_ndpi: bool) -> tuple[list[int], int]:
    """The offsets of the whole directories, and the link to any that is lost, or else zero.

    tifffile follows most loops until memory runs out, and only logs a link that leads nowhere.
    """
    start = _read(stream, 0, 4)
    is_big = b"+" in start
    count_bytes, entry_bytes = (8, _BIG_ENTRY_BYTES) if is_big else (2, _ENTRY_BYTES)

    def number(at: int, length: int) -> int:
        return int.from_bytes(_read(stream, at, length), "big" if b"MM" in start else "little")

    link = 2 * _FIRST_LINK_AT if is_big else _FIRST_LINK_AT
    seen: dict[int, None] = {}
    while 0 < (at := number(link, 8 if is_big or is_ndpi else 4)) < size:
        if at in seen:
            raise UnreadableError(f"its directories form a loop, back to the one at offset {at}")
        count = number(at, count_bytes)
        link = at + count_bytes + count * entry_bytes
        if count > _MOST_TAGS or link > size:
            break
        seen[at] = None
    return list(seen), at


def short_ndpi_text(stream: BinaryIO, directory: int, entry: int) -> bytes:
    """NDPI gives an offset even for text that would fit in its entry. Empty if it leads to none."""
    entries = int.from_bytes(_read(stream, directory, 2), "little")
    high_words = directory + 2 + entries * _ENTRY_BYTES + 8
    high = _read(stream, high_words + 4 * ((entry - directory) // _ENTRY_BYTES), 4)
    count, low = int.from_bytes(_read(stream, entry + 4, 4), "little"), stream.read(4)
    if not 8 <= (at := int.from_bytes(low + high, "little")) < stream.seek(0, 2):
        return b""
    text = _read(stream, at, count)
    return text if text.find(0) == count - 1 else b""


def _read(stream: BinaryIO, at: int, count: int) -> bytes:
    stream.seek(at)
    return stream.read(count)
