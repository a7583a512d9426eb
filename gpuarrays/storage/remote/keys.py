"""Finds what is at a URL: a file, a Zarr store or a plain folder."""

import threading
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from posixpath import splitext

from gpuarrays.errors import (
    ArgumentError,
    MissingFileError,
    StorageError,
    StoragePermissionError,
)
from gpuarrays.model import FileKey, Url
from gpuarrays.model.zarr import ROOT_FILES
from gpuarrays.storage.remote.ranges import keep_start
from gpuarrays.storage.remote.requests import concurrently, link_to, retried


def identify(url: Url) -> FileKey:
    """A file takes one request, and so does a store of version 3 that is named as one."""
    if url.name in ROOT_FILES:
        url = url.parent
    link_to(url)  # If fsspec cannot use it, the error should name this URL and no member.
    searches = (file_at, _store_at)
    refusal = empty = None
    looks_like_store = any(step.lower().endswith(".zarr") for step in url.steps)
    for search in reversed(searches) if looks_like_store else searches:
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
    if any(not name.endswith("/") for name in names_in(url)):
        return FileKey(repr(url), 0, 0, url=url, folder=True)
    if empty:
        return empty
    raise MissingFileError(f"there is no file, Zarr store or folder of files at {url}")


def file_at(url: Url) -> FileKey:
    return _file_at(url, None)


def names_in(folder: Url) -> list[str]:
    """Those of folders end in a slash. There are none if it is no folder, or may not be listed."""

    def names() -> list[str]:
        try:
            return link.names()
        except (OSError, ValueError, NotImplementedError) as error:
            if link.is_transient(error):  # The image would lack the levels in the other files.
                raise
            return []

    link = link_to(folder)
    # fsspec would take a name with "::" for a chain of URLs.
    return sorted({name for name in retried(link, names) if "::" not in name})


def files_in(folder: Url, names: Iterable[str], like: str) -> list[FileKey]:
    """Their keys. Formats look into each, so its start is fetched too.

    A forbidden file is left out, unless its extension is that of `like`: it may hold a level.
    """

    def file_if_any(url: Url, ended: threading.Event) -> FileKey | None:
        try:
            return _file_at(url, ended, start_suffices=True)
        except MissingFileError:
            return None
        except StoragePermissionError:
            if url.name.lower().endswith(splitext(like)[1].lower()):
                raise
            return None

    urls = [folder / name for name in names if not name.endswith("/")]
    return [file for file in concurrently(file_if_any, urls) if file]


def _file_at(url: Url, ended: threading.Event | None, *, start_suffices: bool = False) -> FileKey:
    link = link_to(url)
    found = retried(link, link.look, ended)
    if found.obstacle and not (start_suffices and found.size and found.start):
        raise StorageError(f"cannot read {url}: {found.obstacle}")
    keep_start(key := found.key(url), found.start)
    return key


def _store_at(url: Url) -> FileKey:
    for member in ROOT_FILES:
        with suppress(MissingFileError):
            link = link_to(url / member)
            found = retried(link, link.look)
            if url.text.count("?") > repr(url).count("?"):
                raise ArgumentError(
                    f"{url} has a query, so the files of a store cannot be named after it"
                )
            key = found.key(url)
            return replace(key, mtime_ns=key.mtime_ns ^ zlib.crc32(found.start), member=member)
    raise MissingFileError(f"there is no Zarr store at {url}")
