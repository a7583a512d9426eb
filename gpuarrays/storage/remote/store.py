"""A Zarr store at a URL, whose requests are retried and timed as all others are."""

import asyncio
from typing import Any

from fsspec.asyn import AsyncFileSystem
from zarr.storage import FsspecStore

from gpuarrays.model import FileKey
from gpuarrays.storage.remote import requests
from gpuarrays.storage.remote.members import Members


def store_at(store: FileKey) -> Any:
    system = _System(store, asynchronous=True)
    return FsspecStore(system, read_only=True, path="", allowed_exceptions=(_AbsentError,))


class _AbsentError(FileNotFoundError):
    """Unlike a store that has gone, this is no failure."""


class _System(AsyncFileSystem):  # type: ignore[misc]
    """All that zarr-python needs of a file system, to read."""

    cachable = False

    def __init__(self, store: FileKey, **options: Any) -> None:
        super().__init__(**options)
        self._members = Members(store)

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        future = requests.pool().submit(self._members.get, slice(start, end), path.lstrip("/"))
        if (data := await asyncio.wrap_future(future)) is None:
            raise _AbsentError
        return data
