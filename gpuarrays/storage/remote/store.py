"""A Zarr store at a URL, whose requests are retried and timed as all others are."""

import asyncio
from functools import partial
from typing import Any

from fsspec.asyn import AsyncFileSystem
from zarr.storage import FsspecStore

from gpuarrays.model import Url
from gpuarrays.storage.remote import requests


def store_at(url: Url) -> Any:
    return FsspecStore(_Members(url, asynchronous=True), read_only=True, path="")


class _Members(AsyncFileSystem):  # type: ignore[misc]
    """All that zarr-python needs of a file system, to read."""

    cachable = False

    def __init__(self, url: Url, **options: Any) -> None:
        super().__init__(**options)
        self._link = requests.link_to(url)

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        link = self._link / path.lstrip("/")
        get = partial(link.get, slice(start, end))
        return await asyncio.wrap_future(requests.pool().submit(requests.retried, link, get))
