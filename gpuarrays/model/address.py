"""Where an image is, and which version of it is meant."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")


@dataclass(frozen=True, repr=False)
class Url:
    """An fsspec URL with its options. It prints without the parts that may hold credentials."""

    text: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __repr__(self) -> str:
        return _SECRETS.sub("", self.text)

    def __truediv__(self, name: str) -> Self:
        return replace(self, text=f"{self.text}/{name}")

    def redact(self, error: BaseException) -> str:
        """The message of a library's error, which may quote the URL."""
        message = str(error) or type(error).__name__
        for secret in _SECRETS.findall(self.text):
            message = message.replace(secret, "")
        return message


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

    def __dask_tokenize__(self) -> object:
        """The same file, whatever credentials it is read with."""
        return self.path, self.size, self.mtime_ns, self.edition

    @property
    def changed(self) -> str:
        return f"{self.path} has changed since it was opened; open it again"

    def outside(self, name: str) -> str:
        return (
            f"{self.path} names the file {name!r}, which is outside its folder. "
            "Open it with trusted=True to allow that."
        )

    @classmethod
    def of(cls, path: str, status: os.stat_result, member: str = "") -> Self:
        return cls(path, status.st_size, status.st_mtime_ns, member)
