"""The OME-XML of a data set, and which file each of its ``TiffData`` elements means."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from tifffile import TiffFileError

from gpuarrays.errors import FormatError, MissingFileError, OpenError
from gpuarrays.formats import text, xml
from gpuarrays.formats.base import Files, Memo, UnreadableError
from gpuarrays.formats.tiff import tags
from gpuarrays.formats.tiff.file import Tiff, opened
from gpuarrays.formats.tiff.ome.document import Document, Source, last_part
from gpuarrays.model import FileKey

_documents: Memo[Document] = Memo(4)


@dataclass(frozen=True, eq=False)
class Dataset:
    files: Files
    document: Document
    home: FileKey
    """The file that holds the XML."""
    tiff: Tiff | None
    """The file that the user opened, unless that is a companion of bare XML."""

    @classmethod
    def of(cls, tiff: Tiff) -> Self:
        document = _documents.get(tiff.key, lambda: Document(xml.parse(_text_of(tiff))))
        if (pointer := document.root.find("BinaryOnly")) is None:
            return cls(tiff.files, document, tiff.key, tiff)
        name = pointer.get("MetadataFile", "")
        home = tiff.files.named(name)
        try:
            return cls(tiff.files, read_document(tiff.files, home), home, tiff)
        except (UnreadableError, TiffFileError) as error:
            raise UnreadableError(f"its metadata is in {name!r}, but {error}") from None

    @property
    def is_one_file(self) -> bool:
        """Whether the opened file holds the XML, and that names one file at most."""
        is_home = self.tiff is not None and self.tiff.key == self.home
        return is_home and self.document.file_count <= 1

    def own_image(self) -> int:
        """The first image that has planes in the opened file. A photograph does not count."""
        document, uuid = self.document, self._opened_uuid
        if self.tiff is None or len(document.names) == 1 or document.file_count <= 1:
            first = document.marks.get("series")
            return document.names.index(first) if first in document.names else 0
        key = self.tiff.key
        named = [source for name in _names_of(key) for source in document.with_name(name)]
        # Files in several folders may share a name.
        own = [source for source in named if source.uuid == uuid] or named
        former = (*document.with_uuid(uuid or ""), *document.with_name(self._first_name))
        own += [source for source in former if self._is_renamed(source, key, uuid)]
        own += [Source()] * (key == self.home and Source() in document.sources)
        only_holds_xml = key == self.home and uuid and not document.with_uuid(uuid)
        if not own and not only_holds_xml:
            raise UnreadableError(
                f"its XML has {len(document.names)} images, and names this file for none of them. "
                "If it was renamed, give it its old name; or else choose a series"
            )
        number = min((document.sources[source] for source in own), default=0)
        return number if number < len(document.names) else 0

    def locate(self, source: Source) -> FileKey:
        home_uuid = self.document.root.get("UUID")
        if source == Source() or self._is_renamed(source, self.home, home_uuid):
            return self.home
        if self.tiff is not None and self._is_renamed(source, self.tiff.key, self._opened_uuid):
            return self.tiff.key
        if self.is_one_file and self._is_itself(source):
            return self.home
        found = self.files.named(source.name) if source.name else self._search(source.uuid)
        return self.files.main if found.path == self.files.main.path else found

    def check_member(self, tiff: Tiff, source: Source) -> None:
        """Another acquisition may have left a file of the same name."""
        # Whoever adds a companion to existing files makes their UUIDs up.
        if self.tiff is None or self.tiff.key != self.home or not source.uuid:
            return
        # Some writers give every file the same XML, with the UUID of the first.
        uuid = _uuid_of(tiff)
        names = [each.name for each in self.document.with_uuid(uuid or "")]
        if uuid and uuid != self._opened_uuid and source.name not in names:
            raise UnreadableError(
                f"it is of another data set: its UUID is {uuid}, not {source.uuid}"
            )

    def _is_renamed(self, source: Source, file: FileKey, uuid: str | None) -> bool:
        """Names count first, because some writers give several files one UUID."""
        if any(map(self.document.with_name, _names_of(file))):
            return False
        if self.tiff is not None and file == self.tiff.key and self._first_name:
            return last_part(source.name) == self._first_name
        return source.uuid == uuid and len(self.document.with_uuid(source.uuid)) == 1

    def _is_itself(self, source: Source) -> bool:
        """Micro-Manager gives a file no UUID of its own, so nothing shows that it was renamed."""
        if source.uuid == self._opened_uuid or last_part(source.name) in _names_of(self.home):
            return True
        is_plain_name = last_part(source.name) == source.name.casefold()
        return is_plain_name and not (source.uuid and self._opened_uuid)

    def _search(self, uuid: str) -> FileKey:
        if uuid not in self._neighbours:
            raise MissingFileError(
                f"{self.files.main.path} needs the file whose UUID is {uuid}, which is missing"
            )
        return self._neighbours[uuid]

    @cached_property
    def _first_name(self) -> str:
        """Micro-Manager notes with each plane which file it wrote that to."""
        if self.tiff is None or self._opened_uuid:
            return ""
        noted = self.tiff.pages.first.tags.valueof("MicroManagerMetadata")
        return last_part(str(noted.get("FileName", ""))) if isinstance(noted, dict) else ""

    @cached_property
    def _opened_uuid(self) -> str | None:
        return None if self.tiff is None else _uuid_of(self.tiff)

    @cached_property
    def _neighbours(self) -> dict[str | None, FileKey]:
        """By UUID. The name of a file is optional."""
        found = {}
        for key in self.files.neighbours():
            with (
                suppress(UnreadableError, TiffFileError, FormatError, OpenError),
                opened(self.files, key) as tiff,
            ):
                found[_uuid_of(tiff)] = key
        return found


def read_document(files: Files, key: FileKey) -> Document:
    """From a companion of bare XML, or from the one TIFF file of a data set that has it all."""
    return _documents.get(key, lambda: Document(xml.parse(_read_text(files, key))))


def _read_text(files: Files, key: FileKey) -> str:
    with files.open(key) as stream:
        if (start := stream.read(2)) not in (b"II", b"MM"):
            return text.decode(start + stream.read(min(key.size, xml.LONGEST)))
    with opened(files, key) as tiff:
        return _text_of(tiff)


def _text_of(tiff: Tiff) -> str:
    return tags.text_of(tiff.pages.first)


def _uuid_of(tiff: Tiff) -> str | None:
    return xml.peek(_text_of(tiff)).get("UUID")


def _names_of(file: FileKey) -> set[str]:
    paths = (file.url.name,) if file.url else (file.path, file.link)
    return {last_part(path) for path in paths if path}
