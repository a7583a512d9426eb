"""Where an image is, and which version of it is meant."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

_WITHOUT_HOST = ("memory", "file", "local")
_WITHOUT_LOGIN = (*_WITHOUT_HOST, "zip", "tar", "abfs", "abfss")
"""There an "@" is part of a file's name, or follows that of a container."""
_HOST = "(?<=://)" + "".join(rf"(?<!\b{protocol}://)" for protocol in _WITHOUT_LOGIN)
# A password may hold a slash that was never escaped. A port is no password.
_LOGIN = rf"{_HOST}(?:[^/?\s]*@|[^/:@\[\s]*:(?!:|\d*[/?])[^@\s]*@)"
_WEB_SECRETS = re.compile(rf"{_LOGIN}|\?.*", re.DOTALL)
_SECRETS = re.compile(rf"{_LOGIN}|\?[^/]*=.*", re.DOTALL)
"""Outside HTTP, a name may hold a question mark."""
_QUOTED_SECRETS = re.compile(rf"{_LOGIN}|\?[^\s'\"]+")
_PLAIN_OPTIONS = ("endpoint_url", "region_name", "host", "cache_storage")
_CACHES = re.compile(r"(?:\w*cached?(?:://)?::)*")
_LINK = re.compile(r"([^:/]*)(?:://)?(.*?)(::.*)?", re.DOTALL)


@dataclass(frozen=True, repr=False)
class Url:
    """An fsspec URL with its options. It prints without the parts that may hold credentials.

    In a chain, its path is that of the first link that is no cache: the one inside the archive.
    """

    text: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __repr__(self) -> str:
        return self._secrets.sub("", self.text)

    def __truediv__(self, name: str) -> Self:
        root, path, tail = self._parts
        name = quote(name, errors="surrogateescape") if self.is_http else name
        return replace(self, text=f"{root}{path}/{name}{tail}")

    @property
    def parent(self) -> Self:
        """The host, bucket or archive is its own."""
        root, path, tail = self._parts
        return replace(self, text=f"{root}{path.rpartition('/')[0]}{tail}")

    @property
    def steps(self) -> list[str]:
        """The names that lead here from the host, bucket or archive."""
        steps = filter(None, self._parts[1].split("/"))
        return [unquote(step, errors="surrogateescape") if self.is_http else step for step in steps]

    @property
    def name(self) -> str:
        return "".join(self.steps[-1:])

    @property
    def is_http(self) -> bool:
        return self.uncached.startswith(("http://", "https://"))

    @property
    def uncached(self) -> str:
        return _CACHES.sub("", self.text, count=1)

    def redact(self, error: BaseException) -> str:
        """The message of a library's error, which may quote URLs and options."""
        message, secrets = str(error) or type(error).__name__, set(_texts_in(self.options))
        for secret in self._secrets.findall(self.text):
            message = message.replace(secret, "")
            values = (part.split("=", 1)[-1] for part in re.split("[:@&]", secret))
            secrets.update(form for value in values for form in (value, unquote(value)))
        message = _QUOTED_SECRETS.sub("", message)
        secrets.update(word for secret in list(secrets) for word in secret.split()[1:])
        # Masking the likes of "1" and "r" would only garble the message.
        for secret in sorted((each for each in secrets if len(each) > 3), key=len, reverse=True):
            message = message.replace(secret, "***")
        return message

    @property
    def _secrets(self) -> re.Pattern[str]:
        return _WEB_SECRETS if re.search("(?i)https?://", self.text) else _SECRETS

    @property
    def _parts(self) -> tuple[str, str, str]:
        """What comes before the path, the path, and the query or the rest of the chain."""
        link = _LINK.fullmatch(self.uncached)
        assert link
        protocol, path, tail = link.groups("")
        root = f"{self.text.removesuffix(self.uncached)}{protocol}://"
        if self.is_http:
            path, mark, query = path.partition("?")
            tail = f"{mark}{query}{tail}"
        elif not tail:
            path = path.partition("?versionId=")[0]  # It is that of one object.
        if self.is_http or not (tail or protocol in _WITHOUT_HOST):
            host, slash, path = path.partition("/")
            root, path = root + host, slash + path
        return root, path.rstrip("/"), tail


def _texts_in(options: object) -> Iterator[str]:
    if isinstance(options, Mapping):
        options = [value for name, value in options.items() if name not in _PLAIN_OPTIONS]
    if isinstance(options, list | tuple):
        for value in options:
            yield from _texts_in(value)
    elif isinstance(options, str | bytes):
        yield os.fsdecode(options)


@dataclass(frozen=True)
class FileKey:
    """One version of one file or Zarr store. It stands for the layout in pickles and caches."""

    path: str
    size: int
    mtime_ns: int
    """For a URL, some number that changes with the file."""
    member: str = ""
    """In a store, the metadata file whose size and time these are."""
    url: Url | None = None
    edition: int = 0
    """That of the image's `Layout`."""
    folder: bool = False
    """Whether this is a plain folder, whose files make up the image. Size and time are zero."""
    link: str = ""
    """The path by which the user named the file, if that is a symbolic link."""
    trusted: bool = False
    """Whether its header may name files outside its folder."""
    revision: str = field(default="", compare=False)
    """Changes with a store's chunks, and so gives the dask arrays of an edited store new names."""
    zipped: bool = False
    """Whether it starts as a zip file does. Such a file is read as the store in it."""

    def __dask_tokenize__(self) -> object:
        return self.version

    @property
    def version(self) -> tuple[str, int, int, int]:
        """The same for the same image, whatever credentials it is read with."""
        return self.path, self.size, self.mtime_ns, self.edition

    @property
    def is_store(self) -> bool:
        return bool(self.member) or self.zipped

    @property
    def changed(self) -> str:
        return f"{self.path} has changed since it was opened; open it again"

    def inside(self, path: str) -> Path | Url:
        """Where a part of a store is."""
        place = self.url or Path(self.path)
        return place / path if path else place

    def outside(self, name: str) -> str:
        return (
            f"{self.path} names the file {name!r}, which is outside its folder. "
            "Open it with trusted=True to allow that."
        )

    @classmethod
    def of(cls, path: str, status: os.stat_result, member: str = "") -> Self:
        return cls(path, status.st_size, status.st_mtime_ns, member)
