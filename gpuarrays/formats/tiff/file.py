"""An open TIFF file. tifffile parses its structure, once its chain of directories is checked."""

import re
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, BinaryIO

import tifffile

from gpuarrays._util.optional import internal
from gpuarrays.formats import text
from gpuarrays.formats.base import Files, Memo, UnreadableError
from gpuarrays.model import FileKey

_VITAL_TAGS = (270, 273, 279, 324, 325, 330, 347, 34675)
"""The description, index, levels, JPEG tables and ICC profile. Sound files break other tags."""
_VALUE_BYTES = {
    kind: struct.calcsize(f"<{form}") for kind, form in tifffile.TIFF.DATA_FORMATS.items()
}
_SCANIMAGE_LINKS_FAIL = 1 << 31
"""Up to 2015, ScanImage wrote on past the reach of its offsets."""
_chains = Memo[tuple[list[int], int]](8)
NDPI_TAG = 65420

_MOST_TAGS = 4096
"""tifffile takes a larger directory for the end of the chain."""
_MOST_ENTRIES = 1 << 16
_FIRST_LINK_AT = 4
_ENTRY_BYTES, _BIG_ENTRY_BYTES = 12, 20


class Tiff(tifffile.TiffFile):  # type: ignore[misc]
    """Its pages find through ``page.parent`` which file holds their tiles."""

    def __init__(self, stream: BinaryIO, files: Files, key: FileKey) -> None:
        self.files, self.key = files, key
        is_ndpi = _has_ndpi_offsets(stream, key.size)
        follow = partial(_follow_directories, stream, key.size, is_ndpi=is_ndpi)
        self.directories, self._lost_link = _chains.get(key, follow)
        stream.seek(0)
        # False would also keep tifffile from correcting the pages of a 16-bit NDPI file.
        for path in ("TiffPage.is_scanimage", "TiffFile.is_ndtiff"):
            internal("tifffile", tifffile, path)
        flags: dict[str, Any] = {"is_ndpi": True} if is_ndpi else {}
        # Unless this is off while it opens, tifffile guesses at the frames, and drops the last.
        if key.size < _SCANIMAGE_LINKS_FAIL:
            flags["is_scanimage"] = False
        # tifffile would go by the name's extension, and open any file that the XML names.
        super().__init__(stream, name="slide.tif", _multifile=False, **flags)
        vars(self).pop("is_scanimage", None)
        # Its index would be looked for in the working directory.
        vars(self)["is_ndtiff"] = False
        if self.pages and isinstance(raw := self.pages.first.tags.valueof(270), bytes):
            # tifffile drops a description that it cannot decode, such as one in Shift-JIS.
            self.pages.first.description = text.decode(raw).strip("\0")

    @property
    def is_aperio(self) -> bool:
        """Even with a byte-order mark or a stray byte, which tifffile does not allow for."""
        return bool(re.match(r"[^!-~]*Aperio[^!-~]", self.pages.first.description))

    @property
    def has_lost_pages(self) -> bool:
        """Whether the last directory that can be read links to another."""
        if self._lost_link and self.is_scanimage:
            # It links each frame to where the next would start.
            guessed = len(self.pages) > len(self.directories)
            return self._lost_link != self.key.size and not guessed
        return bool(self._lost_link)

    @property
    def is_cut_off(self) -> bool:
        return (
            self.has_lost_pages
            or max(self.pages.first.subifds or (), default=0) >= self.key.size
            or any(map(self._has_lost_tags, {*self.directories[:1], *self.directories[-1:]}))
        )

    def entries(self, directory: int) -> Iterator[tuple[int, int, int, int]]:
        """The code, type and count of each tag, and its value or offset as one number."""
        file, form = self.filehandle, self.tiff
        file.seek(directory)
        try:
            (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
            data = file.read(min(count, _MOST_ENTRIES) * form.tagsize)
            return struct.iter_unpack(
                form.byteorder + ("HHQQ" if self.is_bigtiff else "HHII"), data
            )
        except struct.error:
            raise tifffile.TiffFileError(
                f"its directory at offset {directory} is cut off"
            ) from None

    def _has_lost_tags(self, directory: int) -> bool:
        """Writers put OME-XML last, and tifffile drops a tag whose value lies beyond the end."""
        inline = 8 if self.is_bigtiff else 4
        return any(
            max(inline, self.key.size - offset) < length * _VALUE_BYTES.get(kind, 0)
            for code, kind, length, offset in self.entries(directory)
            if code in _VITAL_TAGS
        )


@contextmanager
def opened(files: Files, key: FileKey) -> Iterator[Tiff]:
    with files.open(key) as stream:
        try:
            tiff = Tiff(stream, files, key)
        except (struct.error, tifffile.TiffFileError) as error:
            raise UnreadableError(f"its first directory is cut off or damaged ({error})") from None
        with closing(tiff):
            if not tiff.pages:
                raise UnreadableError("it holds no image, or is cut off before its first directory")
            if tiff.pages.first.offset in (tiff.pages.first.subifds or ()):
                raise UnreadableError("its directories form a loop: the first is its own level")
            yield tiff


def _has_ndpi_offsets(stream: BinaryIO, size: int) -> bool:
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


def _follow_directories(stream: BinaryIO, size: int, *, is_ndpi: bool) -> tuple[list[int], int]:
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
