"""A store at an fsspec URL.

Object stores cannot rename, so a finished image is copied into place on the server, its metadata
last. Only fsspec's calls for single files are used: the others would take a name for a pattern.
"""

import io
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from posixpath import basename, dirname
from typing import Any, BinaryIO, Self, TypeVar

from gpuarrays.errors import StorageError
from gpuarrays.model import Url
from gpuarrays.model.zarr import ROOT_FILES
from gpuarrays.storage.location import explained, file_system
from gpuarrays.writing.store import File, Store

T = TypeVar("T")

_REQUESTS = 32
_AHEAD = 1 << 16
_UPLOAD_PART = 128 << 20
"""S3 takes 10,000 parts, so a file can reach a terabyte."""


@dataclass(frozen=True)
class Remote(Store):
    place: Url
    renames = False

    @property
    def parent(self) -> Self:
        return type(self)(replace(self.place, text=self.place.text.rpartition("/")[0]))

    def __truediv__(self, key: str) -> Self:
        return type(self)(self.place / key)

    def why_unusable(self) -> str | None:
        with self._opened("write to") as (system, root):
            if "?" in self.place.text or "::" in self.place.text:
                return "a URL with a query, or a chain of URLs, cannot name a folder"
            return "it is a whole bucket" if system.async_impl and "/" not in root else None

    def names(self) -> list[str]:
        with self._opened("read") as (system, root), suppress(FileNotFoundError):
            found = (path.rstrip("/") for path in system.ls(root, detail=False))
            return [basename(path) for path in found if path != root or system.isfile(root)]
        return []

    def sizes(self) -> dict[str, int]:
        with self._opened("read") as (system, root):
            found = system.find(root, detail=True).items()
        return {path.removeprefix(root).lstrip("/"): about["size"] for path, about in found}

    def size(self) -> int | None:
        with self._opened("read") as (system, root):
            return int(system.size(root)) if system.isfile(root) else None

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with self._opened("read") as (system, root), system.open(root, block_size=_AHEAD) as stream:
            yield stream

    @contextmanager
    def created(self) -> Iterator[BinaryIO]:
        with self._opened("write to") as (system, root):
            # Closing would otherwise put even half a file in place.
            stream = system.open(root, "wb", block_size=_UPLOAD_PART, autocommit=False)
        try:
            yield stream
            with explained(self.place, "write to"):
                stream.close()
                stream.commit()
        except BaseException:
            with suppress(Exception):  # The first failure is the one to report.
                stream.discard()
            raise

    def read(self, keys: Iterable[str]) -> list[bytes | None]:
        def fetch(key: str) -> bytes | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                return bytes(system.cat_file(f"{root}/{key}"))
            return None

        with self._opened("read") as (system, root):
            return _each(fetch, keys)

    def make_folders(self, keys: Iterable[str]) -> None:
        with self._opened("write to") as (system, root):
            # Object stores have no folders, and asking for one would create the bucket.
            for key in () if system.async_impl else keys:
                system.makedirs(f"{root}/{key}".rstrip("/"), exist_ok=True)

    def write(self, files: Mapping[str, File], *, durable: bool = True) -> None:
        def put(key: str) -> None:
            data = io.BytesIO()
            data.writelines(files[key].pieces)
            system.pipe_file(f"{root}/{key}", data.getvalue())

        with self._opened("write to") as (system, root):
            _each(put, files)

    def sync(self, keys: Iterable[str]) -> None:
        """The server has stored whatever it has acknowledged."""

    def remove(self) -> None:
        with self._opened("remove") as (system, root):
            # Without its metadata, what is left of an image opens in no reader.
            for keys in reversed(_in_order(self.sizes())):
                _each(lambda key: system.rm_file(_at(root, key)), keys)
            if not system.async_impl:
                for folder in sorted({root, *system.find(root, withdirs=True)}, reverse=True):
                    with suppress(OSError):
                        system.rmdir(folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.make_folders([""])
        try:
            yield
        finally:
            with suppress(StorageError):
                if not self.names():
                    self.remove()

    def copy_access(self, other: Self) -> None:
        """The bucket's policy goes by the name."""

    def take(self, image: Self, keys: Collection[str], aside: Self) -> None:
        if "" not in keys:  # A file is replaced by its copy.
            self.remove()
            self.make_folders(sorted({dirname(key) for key in keys}))
        with self._opened("write to") as (system, root):
            _, staged = file_system(image.place)
            for group in _in_order(keys):
                _each(lambda key: system.cp_file(_at(staged, key), _at(root, key)), group)

    def restore(self, aside: Self) -> None:
        """Nothing is moved aside."""

    @contextmanager
    def _opened(self, verb: str) -> Iterator[tuple[Any, str]]:
        with explained(self.place, verb):
            system, root = file_system(self.place)
            system.invalidate_cache()  # Workers write to it too.
            yield system, root


def _at(root: str, key: str) -> str:
    return f"{root}/{key}" if key else root


def _in_order(keys: Iterable[str]) -> list[list[str]]:
    """The data, then the metadata from the deepest up. What opens a node in Zarr v2 comes last."""
    groups: dict[tuple[bool, int, bool], list[str]] = {}
    for key in keys:
        is_metadata = basename(key) in ROOT_FILES
        rank = (True, -key.count("/"), basename(key) != ".zattrs")
        groups.setdefault(rank if is_metadata else (False, 0, False), []).append(key)
    return [groups[rank] for rank in sorted(groups)]


def _each(function: Callable[[str], T], keys: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(function, keys))
