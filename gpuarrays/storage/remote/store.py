"""A store for zarr-python whose bytes we fetch, so that requests are retried as all others are."""

import asyncio
from collections.abc import Callable
from typing import Any

from fsspec.asyn import AsyncFileSystem
from zarr.storage import FsspecStore

from gpuarrays.storage.remote import requests

_Get = Callable[[slice, str], bytes | None]
"""Gives a part of the file with a key, unless that is absent."""


def store_from(get: _Get) -> Any:
    system = _System(get, asynchronous=True)
    return FsspecStore(system, read_only=True, path="", allowed_exceptions=(_AbsentError,))


class _AbsentError(FileNotFoundError):
    """Unlike a store that has gone, this is no failure."""


class _System(AsyncFileSystem):  # type: ignore[misc]
    """All that zarr-python needs of a file system, to read."""

    cachable = False

    def __init__(self, get: _Get, **options: Any) -> None:
        super().__init__(**options)
        self._part_of = get

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        future = requests.pool().submit(self._part_of, slice(start, end), path.lstrip("/"))
        if (data := await asyncio.wrap_future(future)) is None:
            raise _AbsentError
        return data
