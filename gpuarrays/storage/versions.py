"""Tells whether an image's files have changed. Those of its label images do not count."""

import hashlib
import itertools
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuarrays.model import Url
from gpuarrays.model.zarr import LABELS
from gpuarrays.storage.remote import keys
from gpuarrays.storage.remote.requests import link_to, retried
from gpuarrays.storage.systems import explained, file_system

ONCE = "once-"
"""Starts a revision that no other opening of the store shares."""

_MOST_FILES = 10_000
_MOST_KEYS = 1000
"""What a bucket lists in one answer."""
_VERSION_FIELDS = ("size", "mtime", "ETag", "etag")


@dataclass(frozen=True)
class Stamp:
    number: int
    """From the files' sizes and times, which a careful copy keeps."""
    proof: str | None
    """It changes whenever a file is written to. It is None where the storage does not tell."""


def stamp(place: Path | Url) -> Stamp:
    with explained(place, "read"):
        if isinstance(place, Url):
            versions, told = _remote_versions(place)
            return Stamp(_number(versions), _digest(versions) if told else None)
        versions = sorted(_local_versions(place))
        return Stamp(_number([version[:-1] for version in versions]), _digest(versions))


def revision(store: Path | Url, chunks: int) -> str:
    """Quick at any size: a store that would take long to look through counts as changed."""
    with suppress(OSError):
        if isinstance(store, Path):
            versions = sorted(itertools.islice(_local_versions(store), _MOST_FILES + 1))
            if len(versions) <= _MOST_FILES:
                return _digest(versions)
        elif chunks <= _MOST_KEYS and not store.is_http and (proof := stamp(store).proof):
            return proof
    return ONCE + uuid.uuid4().hex


def _number(versions: list[tuple[Any, ...]]) -> int:
    return zlib.crc32(ascii(versions).encode())


def _digest(versions: list[tuple[Any, ...]]) -> str:
    return hashlib.blake2b(ascii(versions).encode(), digest_size=16).hexdigest()


def _local_versions(top: Path) -> Iterator[tuple[Any, ...]]:
    for path in _paths(top):
        with suppress(FileNotFoundError):  # A link that leads nowhere.
            status = os.stat(path)  # noqa: PTH116
            yield path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _paths(top: Path) -> Iterator[str]:
    if not top.is_dir():
        yield str(top)
    for folder, folders, names in os.walk(top, followlinks=True):
        folders[:] = [name for name in folders if (folder, name) != (str(top), LABELS)]
        yield from (f"{folder}/{name}" for name in names)


def _remote_versions(url: Url) -> tuple[list[tuple[Any, ...]], bool]:
    """Also whether they would show any change.

    A folder's files are in the edition of its key, and a store over HTTP cannot be listed.
    """
    key = keys.identify(url)
    if not key.member or url.is_http:
        link = link_to(url)
        told = not (key.member or key.folder) and bool(retried(link, link.look).tag)
        return [(key.size, key.mtime_ns)], told
    system, root = file_system(url)
    system.invalidate_cache()
    found = system.find(root, detail=True).items()
    versions = sorted(
        (path, *map(about.get, _VERSION_FIELDS))
        for path, about in found
        if not path.startswith(f"{root}/{LABELS}/")
    )
    return versions, all(any(version[2:]) for version in versions)
