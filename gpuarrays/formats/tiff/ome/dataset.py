"""The OME-XML of a data set, and which file each of its ``TiffData`` elements means."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PureWindowsPath
from typing import NamedTuple, Self
from xml.etree.ElementTree import Element

from tifffile import TiffFileError

from gpuarrays.errors import FormatError, MissingFileError, OpenError
from gpuarrays.formats import limits, xml
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.tiff import dialect
from gpuarrays.formats.tiff.file import Tiff, opened
from gpuarrays.model import FileKey


class Source(NamedTuple):
    """How the XML names a file. With both empty, it is the file that holds the XML."""

    uuid: str = ""
    name: str = ""

    @classmethod
    def of(cls, tiff_data: Element) -> Self:
        if (element := tiff_data.find("UUID")) is None:
            return cls()
        return cls((element.text or "").strip(), element.get("FileName", ""))


@dataclass(frozen=True, eq=False)
class Dataset:
    files: Files
    root: Element
    home: FileKey
    """The file that holds the XML."""
    tiff: Tiff | None
    """The file that the user opened, unless that is a companion of bare XML."""

    @classmethod
    def of(cls, tiff: Tiff, root: Element) -> Self:
        if (pointer := root.find("BinaryOnly")) is None:
            return cls(tiff.files, root, tiff.key, tiff)
        name = pointer.get("MetadataFile", "")
        home = tiff.files.named(name)
        try:
            return cls(tiff.files, read_xml(tiff.files, home), home, tiff)
        except (UnreadableError, TiffFileError) as error:
            raise UnreadableError(f"its metadata is in {name!r}, but {error}") from None

    @property
    def is_one_file(self) -> bool:
        """Whether the opened file holds the XML, and that names one file at most."""
        return self.tiff is not None and self.tiff.key == self.home and self._file_count <= 1

    def locate(self, source: Source) -> FileKey:
        if source == Source() or self._is_renamed(source, self.home, self.root.get("UUID")):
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
        if uuid and uuid != self._opened_uuid and source.name not in self._names_by_uuid[uuid]:
            raise UnreadableError(
                f"it is of another data set: its UUID is {uuid}, not {source.uuid}"
            )

    def _is_renamed(self, source: Source, file: FileKey, uuid: str | None) -> bool:
        """Names count first, because some writers give several files one UUID."""
        unique = len(self._names_by_uuid[source.uuid]) == 1
        return source.uuid == uuid and unique and _names_of(file).isdisjoint(self._names)

    def _is_itself(self, source: Source) -> bool:
        """Micro-Manager gives a file no UUID of its own, so nothing shows that it was renamed."""
        if source.uuid == self._opened_uuid or _last_part(source.name) in _names_of(self.home):
            return True
        is_plain_name = _last_part(source.name) == source.name.casefold()
        return is_plain_name and not (source.uuid and self._opened_uuid)

    def _search(self, uuid: str) -> FileKey:
        if uuid not in self._neighbours:
            raise MissingFileError(
                f"{self.files.main.path} needs the file whose UUID is {uuid}, which is missing"
            )
        return self._neighbours[uuid]

    @cached_property
    def _sources(self) -> set[Source]:
        sources = set(map(Source.of, self.root.iter("TiffData")))
        if len(sources) > limits.MOST_FILES:
            raise UnreadableError(f"it names over {limits.MOST_FILES} files, which is the limit")
        return sources

    @cached_property
    def _file_count(self) -> int:
        return len({source.name or source.uuid for source in self._sources})

    @cached_property
    def _names(self) -> set[str]:
        return {_last_part(source.name) for source in self._sources}

    @cached_property
    def _names_by_uuid(self) -> dict[str, set[str]]:
        names = defaultdict(set)
        for source in self._sources:
            names[source.uuid].add(source.name)
        return names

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


def read_xml(files: Files, key: FileKey) -> Element:
    """From a companion of bare XML, or from the one TIFF file of a data set that has it all."""
    with files.open(key) as stream:
        if (start := stream.read(2)) not in (b"II", b"MM"):
            return xml.parse(start + stream.read(min(key.size, xml.LONGEST)))
    with opened(files, key) as tiff:
        return xml.parse(dialect.description_of(tiff.pages.first))


def _uuid_of(tiff: Tiff) -> str | None:
    return xml.peek(dialect.description_of(tiff.pages.first)).get("UUID")


def _names_of(file: FileKey) -> set[str]:
    paths = (file.url.name,) if file.url else (file.path, file.link)
    return {_last_part(path) for path in paths if path}


def _last_part(path: str) -> str:
    return PureWindowsPath(path).name.casefold()
