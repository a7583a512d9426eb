"""One OpenSlide handle for each slide in each process."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from gpuarrays.errors import CorruptTileError, MissingLibraryError
from gpuarrays.formats.base import Files
from gpuarrays.formats.openslide.staging import Plan, Staged

T = TypeVar("T")

_open_handles: weakref.WeakSet[Any] = weakref.WeakSet()


def library(path: str = "this file") -> Any:
    """OpenSlide's C functions. Its classes cannot give an image's size without decoding it."""
    try:
        from openslide import lowlevel
    except (ImportError, OSError) as error:
        raise MissingLibraryError(
            f"{path} is read through OpenSlide, which is not installed. "
            f"Run: pip install 'gpuarrays[openslide]' ({error})",
            name="openslide",
        ) from None
    return lowlevel


class Handle:
    """Threads share it. One error spoils a handle for good, and so it is then replaced."""

    def __init__(self, files: Files, plan: Plan) -> None:
        self._library = library()
        self._staged = Staged(files, plan)
        self._lock = threading.Lock()
        self._shared: Any = None

    def vendor(self) -> str | None:
        vendor: str | None = self._library.detect_vendor(self._staged.entry)
        return vendor

    def call(self, function: Callable[[Any], T]) -> T:
        """Raises `CorruptTileError` for whatever OpenSlide complains of."""
        with self._lock:  # Which waits for a handle that another thread is opening.
            shared = self._shared
        if shared is not None:
            with suppress(self._library.OpenSlideError):
                return function(shared)
        # The error may have been another thread's. One on a private handle is this call's own.
        with self._lock:
            self._shared = None
            try:
                _open_handles.add(fresh := self._library.open(self._staged.entry))
                result = function(fresh)
            except self._library.OpenSlideError as error:
                raise CorruptTileError(self._staged.explain(error)) from None
            self._shared = fresh
            return result


def _abandon_handles() -> None:
    """Closing a VMS slide waits for a thread, which a forked child does not have."""
    for handle in _open_handles:
        handle.invalidate()


os.register_at_fork(after_in_child=_abandon_handles)
