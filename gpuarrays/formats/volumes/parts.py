"""The stretches of files that hold an array, each of which gives its bytes at random."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import CorruptTileError
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.spool import Once
from gpuarrays.model import FileKey, Raw

_TEXT_STEP = 1 << 20
_LONGEST_WORD = 400
"""The largest double, written without an exponent, has 309 digits."""


class Part(Protocol):
    """`gpuarrays.formats.streams.Stream` is one too."""

    @property
    def file(self) -> FileKey: ...

    @property
    def codec(self) -> str: ...

    @property
    def size(self) -> int:
        """Decoded, in bytes. The array's share is at the end of these."""

    def read(self, start: int, count: int) -> NDArray[np.uint8]: ...


@dataclass(frozen=True)
class Plain:
    files: Files
    file: FileKey
    offset: int
    size: int
    codec = Raw.name

    def __post_init__(self) -> None:
        if not 0 <= self.offset <= self.file.size - self.size:
            place = f" at offset {self.offset}" if self.offset > 0 else ""
            raise too_short(self.files, self.file, f"{self.size} bytes are needed{place}")

    def read(self, start: int, count: int) -> NDArray[np.uint8]:
        with self.files.open(self.file) as source:
            source.seek(self.offset + start)
            return np.frombuffer(source.read(count), np.uint8)


@dataclass(frozen=True, eq=False)
class Text:
    """Numbers or hexadecimal digits, up to the end of a file. The first read parses all of them."""

    files: Files
    file: FileKey
    offset: int
    size: int
    dtype: np.dtype[Any] | None
    """That of the numbers, or None for digits."""
    _parsed: Once[NDArray[np.uint8]] = field(default_factory=Once, init=False, repr=False)

    def __post_init__(self) -> None:
        count = self.size // (1 if self.dtype is None else self.dtype.itemsize)
        if not 0 <= self.offset <= self.file.size - (2 * count - 1):
            raise too_short(self.files, self.file, f"{count} values are needed as text")

    @property
    def codec(self) -> str:
        return "hex" if self.dtype is None else "ascii"

    def read(self, start: int, count: int) -> NDArray[np.uint8]:
        return self._parsed.get(self._parse)[start : start + count]

    def _parse(self) -> NDArray[np.uint8]:
        data, odd = bytearray(), b""
        try:
            for words in self._words():
                if self.dtype is None:
                    digits = odd + b"".join(words)
                    even = len(digits) // 2 * 2
                    data += bytes.fromhex(digits[:even].decode("ascii"))
                    odd = digits[even:]
                else:
                    data += _numbers(words, self.dtype).tobytes()
                if len(data) > self.size:
                    raise CorruptTileError("its text holds more values than the header says")
        except (ValueError, OverflowError) as error:
            if isinstance(error, CorruptTileError):
                raise
            raise CorruptTileError(f"its text has a bad value: {error!s:.100}") from None
        if len(data) < self.size:
            raise CorruptTileError("its text holds fewer values than the header says")
        return np.frombuffer(data, np.uint8)

    def _words(self) -> Iterator[list[bytes]]:
        with self.files.open(self.file) as source:
            source.seek(self.offset)
            rest = b""
            while step := source.read(_TEXT_STEP):
                text = rest + step.replace(b",", b" ")
                words = text.split()
                cut = not text[-1:].isspace() and self.dtype is not None
                if len(rest := words.pop() if cut else b"") > _LONGEST_WORD:
                    raise CorruptTileError("its data is not text")
                yield words
            yield rest.split()


def too_short(files: Files, file: FileKey, needed: str) -> UnreadableError:
    name = "it" if file.path == files.main.path else f"its data file {file.path}"
    return UnreadableError(f"{name} is too short: it has {file.size} bytes, and {needed}")


def _numbers(words: list[bytes], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "f":
        return np.array([*map(float, words)], dtype)
    return np.array([*map(_integer, words)], dtype)


def _integer(word: bytes) -> int:
    with suppress(ValueError):
        return int(word)
    # ITK prints every type as a double, so a million is 1e+06.
    if not (value := float(word)).is_integer():
        raise ValueError(f"{value} is not an integer")
    return int(value)
