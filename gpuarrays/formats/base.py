"""What a format module is given, and how it refuses a file."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from gpuarrays.errors import ArgumentError
from gpuarrays.model import FileKey


class UnreadableError(Exception):
    """The reason why an image cannot be read. The caller adds the file's name."""


class Files(Protocol):
    """The file or folder that the user opened and those round it, on disk or at a URL."""

    @property
    def main(self) -> FileKey: ...

    def open(self, file: FileKey) -> AbstractContextManager[BinaryIO]:
        """A buffered, seekable reader. It raises if the file changes before or during its use."""

    def named(self, name: str) -> FileKey:
        """A file that a header names. It raises if that is missing, or outside the folder."""

    def neighbours(self) -> list[FileKey]:
        """The files in the folder, by name. Where that cannot be listed, only the main one."""

    def on_disk(self, file: FileKey) -> Path:
        """For a library that takes only paths. Files at a URL are copied to one folder."""

    def store(self) -> Any:
        """The folder as zarr-python reads it."""


def check_series(files: Files, series: int, count: int) -> None:
    if not 0 <= series < count:
        raise ArgumentError(f"{files.main.path} has {count} series, and no series {series}")
