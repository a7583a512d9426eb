"""Tells local paths from URLs, and finds the key of what is there."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.core import url_to_fs
from fsspec.registry import known_implementations

from gpuarrays.errors import (
    ArgumentError,
    GPUArraysError,
    MissingFileError,
    StorageError,
    StoragePermissionError,
)
from gpuarrays.model import FileKey, Url
from gpuarrays.model.zarr import LABELS, ROOT_FILES
from gpuarrays.storage import host
from gpuarrays.storage.folder import LocalFiles

_FILE_URL = re.compile(r"^file:(//(localhost(?=/))?|(?=/))")
_VERSION_FIELDS = ("size", "mtime", "ETag", "etag")


def locate(
    path: str | os.PathLike[str] | Url, options: Mapping[str, Any] | None = None
) -> Path | Url:
    """An absolute path, or a URL with its options."""
    if isinstance(path, Url):
        return path
    if not (text := _FILE_URL.sub("", os.fsdecode(path))):
        raise ArgumentError("the path is empty")
    if "://" in text:
        return Url(text.rstrip("/") if text.count("/") > 2 else text, dict(options or {}))
    if options:
        raise ArgumentError(f"storage_options are for URLs, and {text} is a local path")
    return Path(os.path.realpath(_local(text)))


def identify(place: Path | Url) -> FileKey:
    """The key of a file or of a Zarr store, as it is now."""
    if isinstance(place, Path):
        return host.identify(place)
    if "?" in place.text:
        raise ArgumentError(
            f"{place} has a query, so the files of a store cannot be named after it"
        )
    with explained(place, "read"):
        system, root = file_system(place)
        system.invalidate_cache()
        for member in ROOT_FILES:
            try:
                text = system.cat_file(f"{root}/{member}")
            except FileNotFoundError:
                continue
            version = zlib.crc32(str(system.ukey(f"{root}/{member}")).encode() + text)
            return FileKey(repr(place), len(text), version, member, place)
    raise MissingFileError(f"there is no Zarr store at {place}, and other formats must be local")


def key_of(
    path: str | os.PathLike[str], options: Mapping[str, Any] | None = None, *, trusted: bool = False
) -> FileKey:
    """The key of what a user names."""
    file = replace(identify(locate(path, options)), trusted=trusted)
    if file.url or file.member or file.folder:
        return file
    named = _local(path)
    link = str(Path(os.path.realpath(named.parent), named.name))
    return file if link == file.path else replace(file, link=link)


def files_round(file: FileKey) -> LocalFiles:
    return LocalFiles(file)


def _local(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(_FILE_URL.sub("", os.fsdecode(path))))  # noqa: PTH111


def canonical(place: Path | Url) -> PurePosixPath:
    """What tells whether one place lies in another, however their URLs are spelt."""
    if isinstance(place, Path):
        return PurePosixPath(place)
    protocol, _, rest = repr(place).partition("://")
    kind = known_implementations.get(protocol, {}).get("class", protocol)
    return (
        canonical(locate(rest)) if kind.endswith(".LocalFileSystem") else PurePosixPath(kind, rest)
    )


def stamp(place: Path | Url) -> int:
    """A number that changes with any file of an image. Its label images do not count."""
    with explained(place, "read"):
        versions = _local_versions(place) if isinstance(place, Path) else _remote_versions(place)
        return zlib.crc32(ascii(sorted(versions)).encode())


def _local_versions(top: Path) -> Iterator[tuple[Any, ...]]:
    paths = [] if top.is_dir() else [str(top)]
    for folder, folders, names in os.walk(top, followlinks=True):
        folders[:] = [name for name in folders if (folder, name) != (str(top), LABELS)]
        paths += [f"{folder}/{name}" for name in names]
    for path in paths:
        with suppress(FileNotFoundError):  # A link that leads nowhere.
            status = os.stat(path)  # noqa: PTH116
            yield path, status.st_size, status.st_mtime_ns


def _remote_versions(url: Url) -> Iterator[tuple[Any, ...]]:
    if not url.text.startswith("http"):  # That cannot be listed.
        system, root = file_system(url)
        system.invalidate_cache()
        for path, about in system.find(root, detail=True).items():
            if not path.startswith(f"{root}/{LABELS}/"):
                yield path, *map(about.get, _VERSION_FIELDS)


def file_system(url: Url) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    try:
        system, path = url_to_fs(url.text, **url.options)
    except (ImportError, ValueError, TypeError) as error:
        raise ArgumentError(f"{url} cannot be used: {url.redact(error)}") from None
    return system, path


@contextmanager
def explained(place: Path | Url, verb: str) -> Iterator[None]:
    """Turn a failure of the storage into an error that names the place, and no credentials."""
    try:
        yield
    except (GPUArraysError, MemoryError):
        raise
    except Exception as error:  # Each file system's client has exception classes of its own.
        if isinstance(place, Path) and not isinstance(error, OSError):
            raise
        reason = getattr(error, "strerror", None) or error
        reason = place.redact(error) if isinstance(place, Url) else reason
        kind = StoragePermissionError if isinstance(error, PermissionError) else StorageError
        number = [error.errno] if isinstance(error, OSError) and error.errno else []
        raise kind(*number, f"cannot {verb} {place}: {reason}") from None
