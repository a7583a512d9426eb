"""What a conversion needs of the place that it writes to."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Self

from gpuarrays.model import Url
from gpuarrays.model.zarr import ROOT_FILES

LOCK = "lock"


@dataclass(frozen=True)
class File:
    size: int
    pieces: Iterable[bytes | memoryview]
    """Each is valid until the next is asked for."""


class Store(ABC):
    """A folder or a file, which need not exist. It pickles.

    A folder's files go by keys with slashes, and a file holds itself under the empty key.
    """

    place: Path | Url
    renames: ClassVar[bool]
    """Whether `take` moves an image in one step."""

    def __str__(self) -> str:
        return str(self.place)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def __truediv__(self, key: str) -> Self: ...

    @abstractmethod
    def why_unusable(self) -> str | None:
        """Why no output can be put in this place."""

    @abstractmethod
    def names(self) -> list[str]:
        """Of what it holds directly. A file holds its own name."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Of all its files, by their keys."""

    @abstractmethod
    def size(self) -> int | None:
        """None unless it is a file."""

    @abstractmethod
    def opened(self) -> AbstractContextManager[BinaryIO]:
        """The file, for reading."""

    @abstractmethod
    def created(self) -> AbstractContextManager[BinaryIO]:
        """A stream, which may not seek. It becomes this file only if nothing is raised.

        The caller explains the failures of its own writes.
        """

    @abstractmethod
    def read(self, keys: Iterable[str]) -> list[bytes | None]:
        """None for each file that does not exist."""

    @abstractmethod
    def make_folders(self, keys: Iterable[str]) -> None:
        """Only the client makes folders, so a task that outlives its conversion fails."""

    @abstractmethod
    def write(self, files: Mapping[str, File], *, durable: bool = True) -> None:
        """Put each file in place whole. A task that runs twice does no harm."""

    @abstractmethod
    def sync(self, keys: Iterable[str]) -> None:
        """Put on disk the names in these folders, and the names that lead here."""

    @abstractmethod
    def remove(self) -> None:
        """With all that it holds."""

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]:
        """Make the folder, lock it if the storage can, and remove it afterwards if it is empty."""

    @abstractmethod
    def copy_access(self, other: Self) -> None:
        """Let in those whom another lets in, if that exists, and no one else."""

    @abstractmethod
    def take(self, image: Self, keys: Collection[str], aside: Self) -> None:
        """Replace what is here with the files of an image. If cut short, it can be repeated."""

    @abstractmethod
    def restore(self, aside: Self) -> None:
        """Put back what a `take` that was cut short has moved aside."""

    def root(self) -> dict[str, bytes]:
        """The files that make it a Zarr store. There are none if it is not one."""
        found = zip(ROOT_FILES, self.read(ROOT_FILES), strict=True)
        return {key: data for key, data in found if data is not None}

    def attributes(self) -> dict[str, Any]:
        """Of the Zarr store that it is."""
        root = self.root()
        found = parsed(root.get("zarr.json")).get("attributes") or parsed(root.get(".zattrs"))
        return found if isinstance(found, dict) else {}

    def write_json(self, documents: Mapping[str, Any], *, durable: bool = True) -> None:
        """One after the other."""
        for key, value in documents.items():
            text = as_json(value)
            self.write({key: File(len(text), [text])}, durable=durable)


def as_json(value: Any) -> bytes:
    """Bytes stay as they are."""
    return value if isinstance(value, bytes) else json.dumps(value, indent=2).encode()


def parsed(text: bytes | None) -> dict[str, Any]:
    """A JSON object. It is empty if the file is missing or torn."""
    try:
        document = json.loads(text or b"")
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}
