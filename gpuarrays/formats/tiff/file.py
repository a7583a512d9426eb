"""An open TIFF file. tifffile parses its structure."""

import re
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, BinaryIO

import tifffile

from gpuarrays.formats import text
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.memo import Memo
from gpuarrays.formats.tiff import ifds
from gpuarrays.model import FileKey

_VITAL_TAGS = (270, 273, 279, 324, 325, 330, 347, 34675)
"""The description, index, levels, JPEG tables and ICC profile. Sound files break other tags."""
_VALUE_BYTES = {
    kind: struct.calcsize(f"<{form}") for kind, form in tifffile.TIFF.DATA_FORMATS.items()
}
_SCANIMAGE_LINKS_FAIL = 1 << 31
"""Up to 2015, ScanImage wrote on past the reach of its offsets."""
_chains = Memo[tuple[list[int], int]](8)


class Tiff(tifffile.TiffFile):  # type: ignore[misc]
    """Its pages find through ``page.parent`` which file holds their tiles."""

    def __init__(self, stream: BinaryIO, files: Files, key: FileKey) -> None:
        self.files, self.key = files, key
        is_ndpi = ifds.has_ndpi_offsets(stream, key.size)
        follow = partial(ifds.follow, stream, key.size, is_ndpi=is_ndpi)
        self.directories, self._lost_link = _chains.get(key, follow)
        stream.seek(0)
        # False would also keep tifffile from correcting the pages of a 16-bit NDPI file.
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

    def _has_lost_tags(self, directory: int) -> bool:
        """Writers put OME-XML last, and tifffile drops a tag whose value lies beyond the end."""
        file, form = self.filehandle, self.tiff
        file.seek(directory)
        (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
        entry, inline = ("HHQQ", 8) if self.is_bigtiff else ("HHII", 4)
        entries = struct.iter_unpack(form.byteorder + entry, file.read(count * form.tagsize))
        return any(
            max(inline, self.key.size - offset) < length * _VALUE_BYTES.get(kind, 0)
            for code, kind, length, offset in entries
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
