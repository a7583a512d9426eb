"""One OpenSlide handle for each slide in each process.

OpenSlide is shown only a private folder of links to files that were checked. It would follow any
name in a header, and it wants extensions and names in one letter case.
"""

import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from gpuarrays.errors import CorruptTileError, MissingLibraryError, StorageError
from gpuarrays.formats.base import Files
from gpuarrays.model import FileKey

T = TypeVar("T")

_open_handles: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Plan:
    vendor: str | None
    """What OpenSlide must take the slide for, if that is known."""
    entry: str
    """The name that it opens."""
    links: Mapping[str, FileKey]
    written: Mapping[str, bytes] = field(default_factory=dict)
    """Headers, which name nothing but the links."""
    header: FileKey | None = None
    properties: Mapping[str, str] = field(default_factory=dict)
    """The header's fields as the scanner wrote them."""

    @property
    def files(self) -> tuple[FileKey, ...]:
        return tuple(dict.fromkeys(filter(None, (self.header, *self.links.values()))))


class _Staged:
    """The folder lasts as long as this object does in the process that made it."""

    def __init__(self, files: Files, plan: Plan) -> None:
        targets = {name: files.on_disk(file).absolute() for name, file in plan.links.items()}
        try:
            self._folder = folder = Path(tempfile.mkdtemp(prefix="gpuarrays-"))
            weakref.finalize(self, _remove, folder, os.getpid())
            for name in (*targets, *plan.written):
                (folder / name).parent.mkdir(exist_ok=True)
            for name, target in targets.items():
                (folder / name).symlink_to(target)
            for name, text in plan.written.items():
                (folder / name).write_bytes(text)
        except OSError as error:
            raise StorageError(f"{files.main.path} needs a temporary folder: {error}") from None
        self.entry = folder / plan.entry
        self._paths = {name: file.path for name, file in plan.links.items()}

    def explain(self, error: Exception) -> str:
        """OpenSlide's message, with the user's paths in place of the links."""
        link = re.escape(f"{self._folder}/") + r"([\w./]*\w)"
        return re.sub(link, lambda found: self._paths.get(found[1], found[1]), str(error))


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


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
        self._staged = _Staged(files, plan)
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
