"""What a format module is given, and how it refuses a file."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Generic, Protocol, TypeVar

from gpuarrays.errors import ArgumentError
from gpuarrays.model import Choice, FileKey

_MOST_LISTED = 20
T = TypeVar("T")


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

    def members(self, path: str) -> list[str]:
        """The names in a folder of the store. There are none if it cannot be listed."""


def series_names(names: Sequence[str | None]) -> tuple[str, ...]:
    """Each is unique. An image's number stands for a missing name, or follows a shared one."""
    uses = Counter(names)
    found = tuple(
        f"{name} ({number})" if name and uses[name] > 1 else name or str(number)
        for number, name in enumerate(names)
    )
    return found if len({*found}) == len(found) else tuple(map(str, range(len(found))))


def choose(
    files: Files, series: Choice, names: Sequence[str] = ("0",), own: int = 0, photographs: int = 0
) -> int:
    """The number of the image that is meant. The named file holds number `own`."""
    path, count = files.main.path, len(names) + photographs
    if series is None:
        return own
    if isinstance(series, int):
        if not 0 <= series < count:
            raise ArgumentError(f"{path} has {len(names)} series, and no series {series}")
        return series
    if series not in names:
        listed = ", ".join(map(repr, names[:_MOST_LISTED])) + ", ..." * (len(names) > _MOST_LISTED)
        raise ArgumentError(f"{path} has no series {series!r}; it has {listed}")
    return names.index(series)


class Memo(Generic[T]):
    """What was parsed of the last `most` files, so that opening each series does not repeat it.

    Threads that ask together may each make a value.
    """

    def __init__(self, most: int) -> None:
        self._slot: Callable[[FileKey], list[T]] = lru_cache(most)(lambda _: [])

    def get(self, file: FileKey, make: Callable[[], T]) -> T:
        # The edition differs from one series to the next.
        if not (slot := self._slot(replace(file, edition=0) if file.edition else file)):
            slot.append(make())
        return slot[0]
