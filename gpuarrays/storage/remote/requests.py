"""Requests that are retried, run side by side, and fail with one of our errors."""

import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, TypeVar

from gpuarrays._util.faults import raise_alone
from gpuarrays._util.process import TaskThreadPool, per_process
from gpuarrays._util.settings import count_setting
from gpuarrays.errors import GPUArraysError, MissingFileError
from gpuarrays.model import Url
from gpuarrays.storage.remote.copies import CachedLink, scratch
from gpuarrays.storage.remote.link import Link
from gpuarrays.storage.systems import explained, file_system

T = TypeVar("T")
R = TypeVar("R")

_CONCURRENCY = 32
_FIRST_WAIT, _LONGEST_WAIT = 0.2, 10.0
"""In seconds."""


def link_to(url: Url) -> Link:
    if ":::" in url.text:  # A name in an archive ends in a colon, and fsspec would cut it wrongly.
        raise MissingFileError(f"{url} cannot name a file")
    with explained(url, "read"):
        try:
            return _link(url, *file_system(url))
        except FileNotFoundError:  # The archive that it should lie in.
            raise_alone(MissingFileError(f"{url} does not exist"))


def _link(url: Url, system: Any, path: str) -> Link:
    from fsspec.implementations.cached import CachingFileSystem, WholeFileCacheFileSystem

    if isinstance(system, WholeFileCacheFileSystem) and not system.compression:
        # fsspec's temporary folder differs from thread to thread.
        temporary = system.storage_options.get("cache_storage", "TMP") == "TMP"
        folder = scratch() / "cache" if temporary else Path(system.storage[-1])
        return CachedLink(_link(url, system.fs, path), folder)
    if type(system) is CachingFileSystem:  # ``blockcache::`` finds no file without a listing.
        return _link(url, system.fs, path)
    protocols = type(system).protocol if type(system).async_impl else ()
    protocols = (protocols,) if isinstance(protocols, str) else protocols
    if "http" in protocols:
        from gpuarrays.storage.remote.http import HttpLink

        return HttpLink(url, system, path)
    if "s3" in protocols:
        from gpuarrays.storage.remote.s3 import S3Link

        return S3Link(url, system, path)
    return Link(url, system, path)


def retried(link: Link, request: Callable[[], R], ended: threading.Event | None = None) -> R:
    """The result of one of the link's methods. No attempt starts once `ended` is set."""
    attempts, attempt = count_setting("remote.attempts"), 0
    with explained(link.url, "read"):
        while True:
            try:
                return request()
            except GPUArraysError:
                raise
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise_alone(MissingFileError(f"{link.url} does not exist"))
            except Exception as error:
                if not link.is_transient(error):
                    raise
                # Workers that failed together must not all come back together.
                wait = _FIRST_WAIT * 2 ** min(attempt, 9) * random.SystemRandom().uniform(0.5, 1)
                wait = min(max(wait, getattr(error, "wait", 0)), _LONGEST_WAIT)
                attempt += 1
                if attempt == attempts or (ended or threading.Event()).wait(wait):
                    count = f"attempt {attempt} of gpuarrays.remote.attempts"
                    raise OSError(f"{link.url.redact(error)} ({count})") from None


def concurrently(function: Callable[[T, threading.Event], R], items: Sequence[T]) -> list[R]:
    """The first failure is raised at once, and sets the event for the calls that still run."""
    ended = threading.Event()
    if len(items) == 1:
        return [function(items[0], ended)]
    futures = []
    try:
        for item in items:
            futures.append(pool().submit(function, item, ended))
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]
    finally:
        ended.set()
        for future in futures:
            future.cancel()


@per_process()
def pool() -> ThreadPoolExecutor:
    return TaskThreadPool(_CONCURRENCY, thread_name_prefix="gpuarrays-remote")
