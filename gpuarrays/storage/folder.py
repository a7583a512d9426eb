"""The files round a local slide, as `gpuarrays.formats` asks for them."""

import os
import stat
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from gpuarrays.errors import MissingFileError, OpenError, OpenPermissionError
from gpuarrays.model import FileKey
from gpuarrays.storage import host


@dataclass(frozen=True)
class LocalFiles:
    main: FileKey

    @contextmanager
    def open(self, file: FileKey) -> Iterator[BinaryIO]:
        with host.opened(file) as fd, os.fdopen(fd, "rb", closefd=False) as stream:
            yield stream

    def named(self, name: str) -> FileKey:
        if "\0" in name or not name:
            raise MissingFileError(f"{self.main.path} needs the file {name!r}, which is no name")
        # A header that was written on Windows may differ in its slashes and its letter case.
        spellings = dict.fromkeys((name, name.replace("\\", "/")))
        paths = [folder / spelling for folder in self._folders for spelling in spellings]
        allowed = [path for path in paths if self._allows(path)]
        if not allowed:
            raise OpenPermissionError(self.main.outside(name))
        is_outside = len(allowed) < len(paths)
        for respell in (Path, _in_any_case):
            for path in map(respell, allowed):
                if not self._allows(path):
                    is_outside = True
                elif os.path.exists(path):  # noqa: PTH110
                    return self._key(path)
        if is_outside:
            raise OpenPermissionError(self.main.outside(name))
        raise MissingFileError(f"{self.main.path} needs the file {name!r}, which is missing")

    def neighbours(self) -> list[FileKey]:
        """No header chose these, so links among them are followed wherever they lead."""
        found = [] if self.main.folder else [self.main]
        try:
            paths = list(self._folders[0].iterdir())
        except OSError as error:
            if found:
                return found
            raise OpenError.wrap(error) from None
        for path in paths:
            with suppress(OpenError):
                found.append(self._key(path))
        return sorted({key.path: key for key in reversed(found)}.values(), key=lambda k: k.path)

    def on_disk(self, file: FileKey) -> Path:
        return Path(file.link or file.path)

    def store(self) -> Any:
        from zarr.storage import LocalStore

        return LocalStore(self.main.path, read_only=True)

    def members(self, path: str) -> list[str]:
        with suppress(OSError):
            return sorted(entry.name for entry in Path(self.main.path, path).iterdir())
        return []

    @property
    def _folders(self) -> list[Path]:
        """Where the user named the file and, if that is a link, where it really is."""
        if self.main.folder:
            return [Path(self.main.path)]
        return [Path(path).parent for path in (self.main.link, self.main.path) if path]

    def _allows(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return self.main.trusted or any(map(real.is_relative_to, self._folders))

    def _key(self, path: Path) -> FileKey:
        try:
            status = path.stat()
        except OSError as error:
            raise OpenError.wrap(error) from None
        if not stat.S_ISREG(status.st_mode):
            raise OpenError(f"{self.main.path} needs {path}, which is not a regular file")
        return FileKey.of(os.path.realpath(path), status)


def folded(name: str) -> str:
    """Equal for names that Windows or macOS would take for one: in either case or Unicode form."""
    return unicodedata.normalize("NFD", name).casefold()


def _in_any_case(path: Path) -> Path:
    if os.path.lexists(path) or path == path.parent:
        return path
    parent, name = _in_any_case(path.parent), folded(path.name)
    with suppress(OSError):
        if len(matches := [p for p in parent.iterdir() if folded(p.name) == name]) == 1:
            return matches[0]
    return path
