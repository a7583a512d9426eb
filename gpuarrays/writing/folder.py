"""A store on a local or mounted file system."""

import errno
import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from dask.system import CPU_COUNT

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.errors import DestinationExistsError
from gpuarrays.storage.location import explained
from gpuarrays.writing.store import LOCK, File, Store


@dataclass(frozen=True)
class Folder(Store):
    place: Path
    renames = True

    @property
    def parent(self) -> Self:
        return type(self)(self.place.parent)

    def __truediv__(self, key: str) -> Self:
        return type(self)(self.place / key)

    def why_unusable(self) -> str | None:
        with suppress(OSError):
            if self.place == Path.cwd():
                return "it is the working directory"
        return "it is a mount point" if os.path.ismount(self.place) else None

    def names(self) -> list[str]:
        with explained(self.place, "read"):
            if not self.place.is_dir():
                return [self.name] if self.place.exists() else []
            return [path.name for path in self.place.iterdir()]

    def sizes(self) -> dict[str, int]:
        if (size := self.size()) is not None:
            return {"": size}
        with explained(self.place, "read"):
            return dict(_sizes(self.place, ""))

    def size(self) -> int | None:
        with explained(self.place, "read"):
            return self.place.stat().st_size if self.place.is_file() else None

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with explained(self.place, "read"), self.place.open("rb") as stream:
            yield stream

    @contextmanager
    def created(self) -> Iterator[BinaryIO]:
        draft = self.place.with_name(f"draft-{self.name}")  # That of a killed run is reused.
        with explained(self.place, "write to"):
            stream = draft.open("w+b")
        try:
            yield stream
            with explained(self.place, "write to"):
                stream.flush()
                os.fsync(stream.fileno())
                stream.close()
                draft.replace(self.place)
                _sync(self.place.parent)
        finally:
            with suppress(OSError):
                stream.close()
            with suppress(OSError):
                draft.unlink()

    def read(self, keys: Iterable[str]) -> list[bytes | None]:
        with explained(self.place, "read"):
            paths = (self.place / key for key in keys)
            return [path.read_bytes() if path.is_file() else None for path in paths]

    def make_folders(self, keys: Iterable[str]) -> None:
        with explained(self.place, "write to"):
            for key in keys:
                (self.place / key).mkdir(parents=True, exist_ok=True)

    def write(self, files: Mapping[str, File], *, durable: bool = True) -> None:
        drafts, keys = self._unused("draft"), list(files)

        def put(number: int) -> None:
            for key in keys[number::CPU_COUNT]:
                _write(f"{drafts}-{number}", f"{self.place}/{key}", files[key], durable)

        with explained(self.place, "write to"):
            if len(keys) == 1:
                put(0)
            else:  # Each waits for the disk.
                map_on_all_cores(put, range(min(len(keys), CPU_COUNT)))

    def sync(self, keys: Iterable[str]) -> None:
        with explained(self.place, "write to"):
            map_on_all_cores(_sync, [self.place / key for key in keys])
            for folder in (self.place, *self.place.parents):
                with suppress(PermissionError):
                    _sync(folder)

    def remove(self) -> None:
        with explained(self.place, "remove"), suppress(FileNotFoundError):
            if self.place.is_dir():
                # Tasks may still be running. Under another name, they can add nothing to it.
                trash = self.place.rename(self.parent._unused("trash"))
                files = []
                for folder, _, names in os.walk(trash):
                    with suppress(OSError):
                        Path(folder).chmod(0o700)
                    files += [Path(folder, name) for name in names]
                with suppress(OSError):  # Freeing gigabytes takes one thread as long as a GPU job.
                    map_on_all_cores(Path.unlink, files)
                shutil.rmtree(trash, ignore_errors=True)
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

    def copy_access(self, other: Self) -> None:
        # Some file systems have no modes, and only its owner may change a folder's.
        with suppress(OSError):
            status, own = other.place.stat(), self.place.stat()
            mode = stat.S_IMODE(status.st_mode)
            if self.place.is_dir():  # Those who may read a file may enter its `.partial`.
                mode |= stat.S_IRWXU | other.place.is_file() * (mode & 0o044) >> 2
            elif other.place.is_dir():  # An empty one, whose place a file takes.
                mode &= 0o666
            for name in other.root():  # The folder may be open, and its files not.
                readers = (other.place / name).stat().st_mode
                mode &= ~(stat.S_IRWXG * (not readers & stat.S_IRGRP))
                mode &= ~(stat.S_IRWXO * (not readers & stat.S_IROTH))
            try:
                os.chown(self.place, -1, status.st_gid)
            except OSError:
                mode &= ~stat.S_IRWXG
            with suppress(OSError):
                shutil.copystat(other.place, self.place)  # For its access control lists.
            self.place.chmod(mode)
            os.utime(self.place, ns=(own.st_atime_ns, own.st_mtime_ns))

    def take(self, image: Self, keys: Collection[str], aside: Self) -> None:
        with explained(self.place, "write to"):
            image.copy_access(self)
            if self.place.is_dir():
                aside.remove()
                self.place.rename(aside.place)
            image.place.rename(self.place)

    def restore(self, aside: Self) -> None:
        with explained(self.place, "write to"):
            if aside.place.exists() and not self.place.exists():
                aside.place.rename(self.place)

    def _unused(self, purpose: str) -> Path:
        return self.place / f"{purpose}-{uuid.uuid4().hex}"


def _write(draft: str, path: str, file: File, durable: bool) -> None:
    """Zarr v2 has thousands of files, so this makes as few calls as it can."""
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        try:
            for piece in file.pieces:
                while len(piece):
                    piece = piece[os.write(fd, piece) :]
            if durable:
                os.fsync(fd)
        finally:
            os.close(fd)
        os.replace(draft, path)  # noqa: PTH105
    except BaseException:
        with suppress(OSError):
            Path(draft).unlink()
        raise


def _sizes(folder: str | Path, prefix: str) -> Iterator[tuple[str, int]]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _sizes(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, entry.stat().st_size


def _sync(folder: str | Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EROFS):  # It cannot sync a folder, or need not.
            raise
    finally:
        os.close(fd)
