"""The files round a slide at a URL, as `gpuarrays.formats` asks for them."""

import re
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from gpuarrays.errors import MissingFileError, OpenPermissionError
from gpuarrays.model import FileKey, Url
from gpuarrays.storage.folder import folded
from gpuarrays.storage.remote import copies, keys, ranges
from gpuarrays.storage.remote.members import Members
from gpuarrays.storage.systems import explained

_ELSEWHERE = re.compile(r"://|::|^//|^file:", re.IGNORECASE)


@dataclass(frozen=True)
class RemoteFiles:
    main: FileKey
    _listings: dict[Url, list[str]] = field(default_factory=dict, compare=False, repr=False)

    def open(self, file: FileKey) -> AbstractContextManager[BinaryIO]:
        return ranges.opened(file)

    def named(self, name: str) -> FileKey:
        if "\0" in name or not name:
            raise MissingFileError(f"{self.main.path} needs the file {name!r}, which is no name")
        url = self._resolved(name)
        with suppress(MissingFileError):
            return self._key(url)
        # A header that was written on Windows may differ in its letter case.
        with suppress(MissingFileError):
            if (respelt := self._in_any_case(url)) != url:
                return self._key(respelt)
        raise MissingFileError(f"{self.main.path} needs the file {name!r}, which is missing")

    def neighbours(self) -> list[FileKey]:
        own = {} if self.main.folder else {self._url.name: self.main}
        others = (name for name in self._names_in(self._folder) if name not in own)
        found = [*own.values(), *keys.files_in(self._folder, others, like="".join(own))]
        return sorted(found, key=lambda file: (file.url or self._url).name)

    def on_disk(self, file: FileKey) -> Path:
        assert file.url
        top = copies.scratch() / copies.name_for(self.main)
        steps = (step.replace("/", "_") for step in file.url.steps)
        path = top.joinpath("files", *(step if step.strip(".") else "_" for step in steps))
        # A companion can change while the main file does not.
        version, mark = copies.name_for(file), top / copies.name_for(FileKey(file.path, 0, 0))
        with copies.lock_for(path), explained(path, "write to"):
            if not (path.exists() and mark.exists() and mark.read_text() == version):
                _download(file, path)
                mark.write_text(version)
        return path

    def store(self) -> Any:
        from gpuarrays.storage.remote.store import store_from

        return store_from(Members(self.main).get)

    def members(self, path: str) -> list[str]:
        return [
            name.rstrip("/") for name in self._names_in(self._url / path if path else self._url)
        ]

    @property
    def _url(self) -> Url:
        assert self.main.url
        return self.main.url

    @property
    def _folder(self) -> Url:
        return self._url if self.main.folder else self._url.parent

    def _key(self, url: Url) -> FileKey:
        is_main = url.steps == self._url.steps and not self.main.folder
        return self.main if is_main else keys.file_at(url)

    def _names_in(self, folder: Url) -> list[str]:
        if folder not in self._listings:
            self._listings[folder] = keys.names_in(folder)
        return self._listings[folder]

    def _in_any_case(self, url: Url) -> Url:
        if url.steps == self._folder.steps[: len(url.steps)]:
            return url
        parent = self._in_any_case(url.parent)
        names = (name.rstrip("/") for name in self._names_in(parent))
        matches = [name for name in names if folded(name) == folded(url.name)]
        return parent / (matches[0] if len(matches) == 1 else url.name)

    def _resolved(self, name: str) -> Url:
        """Trust reaches as far as the host, the bucket or the archive."""
        path, folder = name.replace("\\", "/"), self._folder
        elsewhere = OpenPermissionError(
            f"{self.main.path} names the file {Url(name)!r}, which is outside its folder "
            "and not on the same server. That is never allowed at a URL."
        )
        if _ELSEWHERE.search(path):
            raise elsewhere
        url = folder
        while path.startswith("/") and url.steps:
            url = url.parent
        for step in path.split("/"):
            if step == ".." and not url.steps:
                raise elsewhere
            if step not in ("", "."):
                url = url.parent if step == ".." else url / step
        if not self.main.trusted and url.steps[: len(folder.steps)] != folder.steps:
            raise OpenPermissionError(self.main.outside(name))
        return url


def _download(file: FileKey, path: Path) -> None:
    with copies.draft_in(path.parent) as draft:
        with draft.open("wb") as sink:

            def write(position: int, data: memoryview) -> None:
                sink.seek(position)
                sink.write(data)

            ranges.read([(file, [(0, file.size, 0)])], write)
        draft.replace(path)
