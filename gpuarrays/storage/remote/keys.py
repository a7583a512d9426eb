"""Finds what is at a URL: a file, a Zarr store or a plain folder."""

import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from gpuarrays.errors import (
    ArgumentError,
    MissingFileError,
    StorageError,
    StoragePermissionError,
)
from gpuarrays.model import FileKey, Url
from gpuarrays.model.zarr import ROOT_FILES
from gpuarrays.storage.remote.link import Found
from gpuarrays.storage.remote.requests import concurrently, link_to, retried
from gpuarrays.storage.remote.stream import keep_start


def identify(url: Url) -> FileKey:
    """A file takes one request, and so does a store of version 3 that is named as one."""
    if url.name in ROOT_FILES:
        url = url.parent
    link_to(url)  # If fsspec cannot use it, the error should name this URL and no member.
    searches = (file_at, _store_at)
    refusal = empty = None
    for search in reversed(searches) if url.name.lower().endswith(".zarr") else searches:
        try:
            key = search(url)
        except MissingFileError:
            continue
        except StoragePermissionError as error:  # Where listing is forbidden, so is a folder.
            refusal = error if search is file_at else refusal or error
            continue
        if key.size or key.member:
            return key
        empty = key  # Some tools mark a folder in that way.
    if refusal and not empty:
        raise refusal
    if listing(url):
        return FileKey(repr(url), 0, 0, url=url, folder=True)
    if empty:
        return empty
    raise MissingFileError(f"there is no file, Zarr store or folder of files at {url}")


def file_at(url: Url, ended: threading.Event | None = None) -> FileKey:
    link = link_to(url)
    found = retried(link, link.look, ended)
    if found.obstacle:
        raise StorageError(f"cannot read {url}: {found.obstacle}")
    keep_start(key := found.key(url), found.start)
    return key


def listing(folder: Url) -> dict[str, Found | None]:
    """Its files by name. There are none if it is no folder, or may not be listed."""

    def entries() -> dict[str, Found | None]:
        try:
            return link.entries()
        except (OSError, NotImplementedError) as error:
            if link.is_transient(error):  # The image would lack the levels in the other files.
                raise
            return {}

    link = link_to(folder)
    # fsspec would take such a name for a chain of URLs.
    return {name: found for name, found in retried(link, entries).items() if "::" not in name}


def files_in(folder: Url, entries: Mapping[str, Found | None]) -> list[FileKey]:
    """The keys of those that can be read."""
    unknown = [folder / name for name, found in entries.items() if not found]
    known = [found.key(folder / name) for name, found in entries.items() if found]
    return [*known, *filter(None, concurrently(_file_if_any, unknown))]


def _file_if_any(url: Url, ended: threading.Event) -> FileKey | None:
    with suppress(MissingFileError, StoragePermissionError):
        return file_at(url, ended)
    return None


def _store_at(url: Url) -> FileKey:
    for member in ROOT_FILES:
        with suppress(MissingFileError):
            link = link_to(url / member)
            found = retried(link, link.look)
            if "?" in url.text:
                raise ArgumentError(
                    f"{url} has a query, so the files of a store cannot be named after it"
                )
            key = found.key(url)
            return replace(key, mtime_ns=key.mtime_ns ^ zlib.crc32(found.start), member=member)
    raise MissingFileError(f"there is no Zarr store at {url}")
