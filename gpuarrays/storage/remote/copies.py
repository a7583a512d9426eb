"""Whole copies of remote files on the local disk."""

import hashlib
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Self

from gpuarrays._util.process import per_process
from gpuarrays.model import FileKey
from gpuarrays.storage.remote.link import Found, Link


@per_process()
def scratch() -> Path:
    """Unlike `atexit`, `Finalize` runs in a worker process too, and never in a forked child."""
    folder = tempfile.mkdtemp(prefix="gpuarrays-")
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)
    return Path(folder)


@per_process()
def lock_for(path: Path) -> threading.Lock:
    return threading.Lock()


def name_for(file: FileKey) -> str:
    return hashlib.sha256(ascii((file.path, file.size, file.mtime_ns)).encode()).hexdigest()[:32]


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A path to write to and then rename, so that nothing reads half of a copy."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{uuid.uuid4().hex}.partial"
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


class CachedLink(Link):
    """``simplecache::`` and ``filecache::``, with a copy for each version of a file.

    fsspec's own would show other threads a download that is under way, keep one that broke off,
    and serve an old copy of a file that has changed.
    """

    def __init__(self, target: Link, folder: Path) -> None:
        super().__init__(target.url, target.system, target.path)
        self.target, self._folder = target, folder

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.target / name, self._folder)

    def get(self, part: slice, most: int) -> bytes:
        file = self.look().key(self.url)
        start, stop, _ = part.indices(file.size)
        return self.read(file, start, max(start, min(stop, start + most)))

    def look(self) -> Found:
        found = replace(self.target.look(), obstacle="")
        return self._copy(found) if found.size is None else found

    def read(self, file: FileKey, start: int, stop: int) -> bytes:
        with lock_for(copy := self._folder / name_for(file)):
            if not copy.exists():
                if (found := self.target.look()).size is not None:
                    self.check(file, found)
                self.check(file, self._copy(found))
        with copy.open("rb") as stream:
            stream.seek(start)
            if len(data := stream.read(stop - start)) < stop - start:
                raise OSError(f"its copy {copy} is cut short")
        return data

    def confirm(self, file: FileKey) -> None:
        pass

    def names(self) -> list[str]:
        return self.target.names()

    def is_transient(self, error: BaseException) -> bool:
        return self.target.is_transient(error)

    def _copy(self, found: Found) -> Found:
        with draft_in(self._folder) as draft:
            with draft.open("wb") as sink:
                copied = self.target.download(found, sink)
            if found.size is not None and copied.tag == found.tag and copied.size != found.size:
                raise ConnectionError(f"{copied.size} of its {found.size} bytes came")
            draft.replace(self._folder / name_for(copied.key(self.url)))
        return copied
