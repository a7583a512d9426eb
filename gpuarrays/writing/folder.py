"""A store on a local or mounted file system."""

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from gpuarrays.errors import DestinationExistsError
from gpuarrays.runtime.process import map_on_all_cores
from gpuarrays.storage.location import explained
from gpuarrays.writing.arrays import File
from gpuarrays.writing.store import LOCK, Store


@dataclass(frozen=True)
class Folder(Store):
    place: Path

    @property
    def parent(self) -> Self:
        return type(self)(self.place.parent)

    def __truediv__(self, key: str) -> Self:
        return type(self)(self.place / key)

    def why_unusable(self) -> str | None:
        return "it is a mount point" if os.path.ismount(self.place) else None

    def names(self) -> list[str]:
        with explained(self.place, "read"):
            if not self.place.is_dir():
                return [self.name] if self.place.exists() else []
            return [path.name for path in self.place.iterdir()]

    def sizes(self) -> dict[str, int]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self.place) for name in names)
        with explained(self.place, "read"):
            return {str(path.relative_to(self.place)): path.stat().st_size for path in paths}

    def read(self, keys: Iterable[str]) -> list[bytes | None]:
        with explained(self.place, "read"):
            paths = (self.place / key for key in keys)
            return [path.read_bytes() if path.is_file() else None for path in paths]

    def make_folders(self, keys: Iterable[str]) -> None:
        with explained(self.place, "write to"):
            for key in keys:
                (self.place / key).mkdir(parents=True, exist_ok=True)

    def write(self, files: Mapping[str, File], *, durable: bool = True) -> None:
        write = partial(self._write, files, durable)
        with explained(self.place, "write to"):
            map_on_all_cores(write, files) if len(files) > 1 else write(*files)

    def _write(self, files: Mapping[str, File], durable: bool, key: str) -> None:
        draft = self._unused("draft")
        try:
            with draft.open("xb") as file:
                file.writelines(files[key].pieces)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(self.place / key)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise

    def sync(self) -> None:
        with explained(self.place, "write to"):
            map_on_all_cores(_sync, [folder for folder, _, _ in os.walk(self.place)])

    def remove(self) -> None:
        with explained(self.place, "remove"), suppress(FileNotFoundError):
            if self.place.is_dir():
                # Tasks may still be running. Under another name, they can add nothing to it.
                shutil.rmtree(self.place.rename(self.parent._unused("trash")), ignore_errors=True)
            else:
                self.place.unlink()

    @contextmanager
    def locked(self) -> Iterator[None]:
        with explained(self.place, "write to"):
            self.place.mkdir(parents=True, exist_ok=True)
            lock = (self.place / LOCK).open("ab")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DestinationExistsError(f"another conversion is using {self}") from None
            except OSError:
                pass  # Some network file systems have no locks.
            try:
                yield
            finally:
                with suppress(OSError):
                    if self.names() == [LOCK]:
                        (self.place / LOCK).unlink()
                        lock.close()  # Until then, NFS keeps the file under another name.
                        self.place.rmdir()

    def take(self, image: Self, spare: Self) -> None:
        with explained(self.place, "write to"):
            if image.place.exists():
                if self.place.exists():
                    spare.remove()
                    self.place.rename(spare.place)
                image.place.rename(self.place)
            # The folders above it may be new too.
            for folder in self.place.parents:
                with suppress(PermissionError):
                    _sync(folder)

    def is_taking(self, image: Self) -> bool:
        return not image.place.exists()

    def _unused(self, purpose: str) -> Path:
        return self.place / f"{purpose}-{uuid.uuid4().hex}"


def _sync(folder: str | Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EROFS):  # It cannot sync a folder, or need not.
            raise
    finally:
        os.close(fd)
