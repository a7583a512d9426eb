"""A Zarr store in a zip file, on disk or at a URL. Python's zipfile reads the directory."""

import posixpath
import struct
import threading
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.errors import CorruptTileError, FormatError, GPUArraysError
from gpuarrays.model import FileKey, Reads
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import ROOT_FILES, ZIP_SIGNATURE
from gpuarrays.storage import host
from gpuarrays.storage.folder import LocalFiles
from gpuarrays.storage.remote.folder import RemoteFiles

DAMAGED = "is damaged in the zip file"

_HEADER = struct.Struct("<4s22xHH")
"""What precedes a member: the signature, and the lengths of the two fields before its bytes."""
_ENCRYPTED, _UTF8 = 1, 1 << 11
_DEFLATE_RATIO = 1032
"""The most that deflate can reach."""
_STEP = 1 << 20
"""At a URL this is one request, so a thread of the requests' pool never waits for the others."""
_LARGE, _MOST_GROWTH = 128 << 20, 20
"""Where no chunk's size bounds a member, a large one may inflate only so many times."""


class _Zipped:
    main: FileKey

    def store(self) -> Any:
        from gpuarrays.storage.remote.store import store_from

        return store_from(archive_of(self.main).get)

    def members(self, path: str) -> list[str]:
        return sorted(archive_of(self.main).folders.get(path, ()))


class LocalZip(_Zipped, LocalFiles):
    pass


class RemoteZip(_Zipped, RemoteFiles):
    pass


class Archive:
    """Members go by their keys in the store. There are none if the zip file holds no store."""

    def __init__(self, file: FileKey) -> None:
        self._file, self._open = file, (RemoteFiles if file.url else LocalFiles)(file).open
        listed = self._directory()
        # Of members with the same name the last counts, since writers append what they change.
        named = {_name(info): info for info in listed if not info.filename.endswith(("/", "\\"))}
        named = {name: info for name, info in named.items() if not name.startswith("__MACOSX/")}
        top = self._top(named)
        inside = (name for name in named if top is not None and name.startswith(top))
        self._members = {name.removeprefix(top or ""): named[name] for name in inside}
        self._beside = [name for name in named if top and not name.startswith(top)]
        self._starts: dict[str, int] = {}
        headers = {info.header_offset for info in listed}
        for key, info in self._members.items():
            self._check(key, info)
            # If the next header follows at once, there is no need to read this one.
            start = info.header_offset + _HEADER.size + len(info.orig_filename)
            if start + info.compress_size in headers:
                self._starts[key] = start

    @cached_property
    def folders(self) -> dict[str, set[str]]:
        """The names in each. What lies beside the store counts as a stray in its root."""
        found: dict[str, set[str]] = defaultdict(set)
        for path in self._members:
            while path:
                path, _, name = path.rpartition("/")
                found[path].add(name)
        found[""].update(self._beside)
        return found

    def size(self, key: str) -> int | None:
        """Once it is inflated. None if it is absent."""
        return info.file_size if (info := self._members.get(key)) else None

    def is_deflated(self, key: str) -> bool:
        return key in self._members and self._members[key].compress_type != zipfile.ZIP_STORED

    def starts(self, keys: Sequence[str]) -> Column:
        """Where the bytes of members begin in the file, or -1 after a damaged header."""
        unknown = {self._members[key].header_offset for key in keys if key not in self._starts}
        offsets, size = sorted(unknown), _HEADER.size
        if offsets:
            runs = np.array([(offset, size, n * size) for n, offset in enumerate(offsets)])
            data = host.read_runs(Reads([(self._file, runs)], len(runs) * size, runs[:, 2]))
            headers = dict(zip(offsets, data.reshape(-1, size), strict=True))
            for key in (key for key in keys if key not in self._starts):
                self._note_start(key, headers[self._members[key].header_offset].tobytes())
        return np.array([self._starts[key] for key in keys], np.int64)

    def get(self, part: slice, key: str) -> bytes | None:
        """What a member has of `part`, or None if it is absent."""
        if (info := self._members.get(key)) is None:
            return None
        path, size = self._file.path, info.file_size
        if size > max(_LARGE, _MOST_GROWTH * info.compress_size):
            raise CorruptTileError(f"{path}: {key} would inflate to {size} bytes, far too many")
        start, stop, _ = part.indices(size)
        try:
            return self.read(key, [(start, max(0, stop - start))])[0]
        except CorruptTileError as error:
            raise CorruptTileError(f"{path}: {error}") from None

    def read(self, key: str, spans: Iterable[Sequence[int]]) -> list[bytes]:
        """Stretches of a member, by their offsets and lengths, in ascending order.

        A deflated member is inflated from its start. Any that is read from end to end is checked
        against its CRC-32.
        """
        info, found = self._members[key], []
        with self._open(self._file) as stream:
            if key not in self._starts:
                stream.seek(info.header_offset)
                self._note_start(key, stream.read(_HEADER.size))
            if (start := self._starts[key]) < 0:
                raise CorruptTileError(f"{key} {DAMAGED}")
            stream.seek(start)
            member: Any = zipfile.ZipExtFile(stream, "r", info)
            try:
                for offset, length in spans:
                    if self.is_deflated(key):
                        for _ in _steps(member, offset - member.tell()):
                            pass
                    elif length < info.file_size:
                        member = stream
                        member.seek(start + offset)
                    found.append(b"".join(_steps(member, length)))
            except (zipfile.BadZipFile, zlib.error, EOFError):
                raise CorruptTileError(f"{key} {DAMAGED}") from None
        return found

    def _note_start(self, key: str, header: bytes) -> None:
        info, (signature, *lengths) = self._members[key], _HEADER.unpack(header)
        start = info.header_offset + _HEADER.size + sum(lengths)
        is_sound = signature == ZIP_SIGNATURE and start + info.compress_size <= self._file.size
        self._starts[key] = start if is_sound else -1

    def _directory(self) -> list[zipfile.ZipInfo]:
        try:
            with self._open(self._file) as stream, zipfile.ZipFile(stream) as archive:
                return archive.infolist()
        except (GPUArraysError, MemoryError):
            raise
        except Exception as error:  # Damage makes zipfile fail in many ways.
            problem = "is a zip file that is cut short or damaged: its directory cannot be read"
            raise FormatError(f"{self._file.path} {problem}") from error

    def _top(self, names: Iterable[str]) -> str | None:
        """What the names in the store start with."""
        parts = (name.rpartition("/") for name in names)
        nodes = {folder + slash for folder, slash, name in parts if name in ROOT_FILES}
        top = min(sorted(nodes), key=len, default=None)
        if top and (other := min((n for n in nodes if not n.startswith(top)), default=None)):
            raise FormatError(
                f"{self._file.path} holds several Zarr stores, such as {top} and {other}; "
                f"unzip it, or open one as zip://{top[:-1]}::{self._file.path}"
            )
        return top

    def _check(self, key: str, info: zipfile.ZipInfo) -> None:
        path, end = self._file.path, self._file.size - _HEADER.size - info.compress_size
        if info.flag_bits & _ENCRYPTED:
            raise FormatError(f"{path} is an encrypted zip file; unzip it first")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"{path} is a zip file that uses more than deflate; unzip it first")
        most = info.compress_size * (_DEFLATE_RATIO if self.is_deflated(key) else 1)
        if not 0 <= info.header_offset <= end or info.file_size > most:
            raise FormatError(f"{path} is a damaged zip file: {key} does not fit into it")


def _name(info: zipfile.ZipInfo) -> str:
    """macOS does not mark its names as UTF-8, and some programs on Windows write backslashes."""
    name = info.filename
    if not (name.isascii() or info.flag_bits & _UTF8):
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


def _steps(stream: IO[bytes], count: int) -> Iterator[bytes]:
    while count > 0:
        if not (data := stream.read(min(count, _STEP))):
            raise EOFError
        count -= len(data)
        yield data


@dataclass
class _Slot:
    archive: Archive | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    """One for each file, so that a slow server holds up no other."""


@per_process(maxsize=128)
def _slot(file: FileKey) -> _Slot:
    return _Slot()


def archive_of(file: FileKey) -> Archive:
    """Each process reads a directory once, for all the images in the file."""
    slot = _slot(file := replace(file, edition=0))
    with slot.lock:
        slot.archive = slot.archive or Archive(file)
        return slot.archive
