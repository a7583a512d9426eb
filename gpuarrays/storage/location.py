"""Tells local paths from URLs, and finds the key of what is there."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from gpuarrays.errors import ArgumentError
from gpuarrays.model import FileKey, Url
from gpuarrays.model.zarr import ZIP_SIGNATURE
from gpuarrays.storage import host
from gpuarrays.storage.archive import LocalZip, RemoteZip
from gpuarrays.storage.folder import LocalFiles
from gpuarrays.storage.remote import keys
from gpuarrays.storage.remote.folder import RemoteFiles
from gpuarrays.storage.systems import explained, file_system

__all__ = [
    "canonical",
    "explained",
    "file_system",
    "files_round",
    "identify",
    "key_of",
    "locate",
]

_FILE_URL = re.compile(r"^file:(//(localhost(?=/))?|(?=/))")


def locate(
    path: str | os.PathLike[str] | Url, options: Mapping[str, Any] | None = None
) -> Path | Url:
    """An absolute path, or a URL with its options."""
    if isinstance(path, Url):
        return path
    if not (text := _FILE_URL.sub("", os.fsdecode(path))):
        raise ArgumentError("the path is empty")
    if "://" in text:
        bare = text.rstrip("/") if text.count("/") > 2 and "?" not in text else text
        return Url(bare, dict(options or {}))
    if options:
        raise ArgumentError(f"storage_options are for URLs, and {text} is a local path")
    return Path(os.path.realpath(_local(text)))


def identify(place: Path | Url) -> FileKey:
    """The key of a file, a Zarr store or another folder, as it is now."""
    file = host.identify(place) if isinstance(place, Path) else keys.identify(place)
    if file.member or file.folder:
        return file
    with files_round(file).open(file) as stream:
        return replace(file, zipped=stream.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE)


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


def files_round(file: FileKey) -> LocalFiles | RemoteFiles:
    if file.zipped:
        return RemoteZip(file) if file.url else LocalZip(file)
    return RemoteFiles(file) if file.url else LocalFiles(file)


def _local(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(_FILE_URL.sub("", os.fsdecode(path))))  # noqa: PTH111


def canonical(place: Path | Url) -> PurePosixPath:
    """What tells whether one place lies in another, however their URLs are spelt."""
    if isinstance(place, Path):
        return PurePosixPath(place)
    from fsspec.registry import known_implementations

    protocol, _, rest = repr(Url(place.uncached)).partition("://")
    kind = known_implementations.get(protocol, {}).get("class", protocol)
    return (
        canonical(locate(rest)) if kind.endswith(".LocalFileSystem") else PurePosixPath(kind, rest)
    )
