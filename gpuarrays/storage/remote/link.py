"""Single requests for one URL, through any fsspec file system."""

import copy
import hashlib
import re
import threading
from contextlib import nullcontext
from dataclasses import dataclass
from http import HTTPStatus
from posixpath import basename, join
from typing import Any, BinaryIO, Self

from gpuarrays._util.settings import seconds_setting
from gpuarrays.errors import FileChangedError
from gpuarrays.model import FileKey, Url

BLOCK = 64 << 10
"""The least that is worth a request."""
PIECE = 8 << 20
"""The most that one request asks for. Several connections are faster than one."""

_LONG_PATIENCE = 30
"""In timeouts, for a listing or a whole file, whose length is not known beforehand."""
_TAG_FIELDS = ("ETag", "etag", "generation", "sha", "CRC", "mtime", "modify", "created")
"""What file systems call the thing that changes with a file, the most telling first."""
_SIGNING = re.compile(
    r"(x-(amz|goog)-[^=]*|[^=]*(signature|token|expires|keyid|accessid)|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|sk[a-z]{1,3})=",
    re.IGNORECASE,
)
"""The parameters of a query that give access to a file. Any other may say which file is meant."""


@dataclass(frozen=True)
class Found:
    """What a server says of a file."""

    size: int | None
    tag: str
    """It changes with the file, as far as the server can tell."""
    start: bytes = b""
    """The first block, if it came with the answer."""
    obstacle: str = ""
    """Why ranges of it cannot be read."""

    def key(self, url: Url) -> FileKey:
        query = url.text.partition("?")[2].split("&")
        naming = [parameter for parameter in query if not _SIGNING.match(parameter)]
        digest = hashlib.sha256(ascii((self.tag, "&".join(naming))).encode()).digest()
        return FileKey(repr(url), self.size or 0, int.from_bytes(digest[:7]), url=url)


class TransientError(OSError):
    """A failure after which the same request may succeed."""

    wait = 0.0
    """The seconds for which the server asked to be left alone."""


def is_transient_status(status: object) -> bool:
    return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or (
        status in range(500, 600) and status != HTTPStatus.NOT_IMPLEMENTED
    )


class Link:
    """Its methods raise the client's own exceptions, and FileNotFoundError where no file is."""

    def __init__(self, url: Url, system: Any, path: str) -> None:
        self.url, self.system, self.path = url, system, path
        # The others keep a position in an archive, or a single connection.
        self._lock = nullcontext() if type(system).async_impl else threading.Lock()

    def __truediv__(self, name: str) -> Self:
        """On the same file system, which may have taken long to open an archive."""
        link = copy.copy(self)
        link.url, link.path = self.url / name, join(self.path, name)
        return link

    @property
    def timeout(self) -> float:
        return seconds_setting("remote.timeout")

    def get(self, part: slice, most: int) -> bytes:
        """What a file of unknown size and version has of `part`, which may count from its end.

        Where the answer comes as a stream, it is dropped after `most` bytes.
        """
        data: bytes = self._call("cat_file", _LONG_PATIENCE, start=part.start, end=part.stop)
        return data

    def look(self) -> Found:
        found = self._status()
        assert found.size is not None
        return Found(found.size, found.tag, self._range(0, min(found.size, BLOCK)))

    def read(self, file: FileKey, start: int, stop: int) -> bytes:
        """Bytes that are of this version of the file, once `confirm` has passed."""
        if len(data := self._range(start, stop)) != stop - start:
            self.confirm(file)
            raise TransientError(f"{len(data)} bytes came where {stop - start} were asked for")
        return data

    def confirm(self, file: FileKey) -> None:
        """Raise if the file has changed. It is free where every answer shows the version."""
        self.check(file, self._status())

    def download(self, found: Found, sink: BinaryIO) -> Found:
        """Write the whole file, and return what the server said of it meanwhile."""
        file = found.key(self.url)
        for start in range(0, file.size, PIECE):
            sink.write(self.read(file, start, min(start + PIECE, file.size)))
        self.confirm(file)
        return found

    def names(self) -> list[str]:
        """Of what is in this folder. Those of folders end in a slash."""
        self.system.invalidate_cache(self.path)
        return [
            basename(path) + "/" * (about["type"] == "directory")
            for about in self._call("ls", _LONG_PATIENCE, detail=True)
            if (path := about["name"].strip("/")) != self.path.strip("/")
        ]

    def is_transient(self, error: BaseException) -> bool:
        statuses = (getattr(error, name, None) for name in ("status", "status_code", "code"))
        return isinstance(error, TransientError | TimeoutError | ConnectionError) or any(
            map(is_transient_status, statuses)
        )

    def check(self, file: FileKey, found: Found) -> None:
        now = found.key(self.url)
        if (now.size, now.mtime_ns) != (file.size, file.mtime_ns):
            raise FileChangedError(file.changed)

    def _status(self) -> Found:
        self.system.invalidate_cache(self.path)
        about = self._call("info")
        if about["type"] == "directory" or about.get("size") is None:
            raise FileNotFoundError
        tags = (str(about[field]) for field in _TAG_FIELDS if about.get(field))
        return Found(about["size"], next(tags, ""))

    def _range(self, start: int, stop: int) -> bytes:
        patience = 1 + (stop - start) / (1 << 20)  # No progress can be seen from here.
        return self._call("cat_file", patience, start=start, end=stop) if stop > start else b""

    def _call(self, method: str, patience: float = 1, **options: Any) -> Any:
        timeout = self.timeout * patience
        if type(self.system).async_impl:
            options["timeout"] = timeout
        with self._lock:
            return getattr(self.system, method)(self.path, **options)
