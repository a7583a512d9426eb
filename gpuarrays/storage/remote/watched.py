"""Requests on fsspec's event loop, which are given up when they stall."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fsspec.asyn import sync

from gpuarrays._util.process import per_process
from gpuarrays.model import FileKey
from gpuarrays.storage.remote.link import BLOCK, PIECE, Link, TransientError

T = TypeVar("T")

CONNECTIONS = 64
"""Further requests wait here. In the client's own queue, they would seem to have stalled."""


class Watch:
    """Allows a time for the answer, and as long again for each block of its body."""

    def __init__(self, deadline: asyncio.Timeout, seconds: float) -> None:
        self._deadline, self._seconds = deadline, seconds

    async def receive(self, body: Any, most: int = sys.maxsize) -> bytes:
        """Fewer than `most` bytes only at the end of the body."""
        parts, count, noted = [], 0, 0
        while count < most and (part := await body.read(min(most - count, PIECE))):
            parts.append(part)
            count += len(part)
            if count - noted >= BLOCK or count == most:
                noted = count
                self._deadline.reschedule(asyncio.get_running_loop().time() + self._seconds)
        return b"".join(parts)


class WatchedLink(Link):
    """For the protocols whose answers are seen here, each with the version of the file."""

    def confirm(self, file: FileKey) -> None:
        pass

    def run(self, request: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        async def watched() -> T:
            try:
                async with asyncio.timeout(self.timeout) as deadline:
                    return await request(Watch(deadline, self.timeout), *arguments)
            except TimeoutError:
                raise TransientError(f"the server stalled for {self.timeout:g} s") from None

        with _connections():
            result: T = sync(self.system.loop, watched)
        return result


@per_process()
def _connections() -> threading.Semaphore:
    return threading.Semaphore(CONNECTIONS)


def byte_range(part: slice) -> str:
    """The value of a Range header, or nothing for the whole file."""
    if (start := part.start or 0) < 0:
        return f"bytes={start}"
    if part.stop is None:
        return f"bytes={start}-" if start else ""
    return f"bytes={start}-{part.stop - 1}"


def private_copy(system: Any, **changes: Any) -> Any:
    """fsspec shares its instances, and the user's own must keep their retries."""
    options = {**system.storage_options, **changes, "skip_instance_cache": True}
    return type(system)(*system.storage_args, **options)
