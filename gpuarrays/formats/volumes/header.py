"""What the text headers of MetaImage and NRRD have in common."""

import io
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import BinaryIO, NamedTuple, TypeVar

from gpuarrays.formats import limits, text
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.model import FileKey

T = TypeVar("T")

PLACEHOLDER = re.compile(r"%\d{0,2}(\.\d{1,2})?[diu]")
"""Where the name of a series of files has its number."""

_MOST_LINES = limits.MOST_FILES + 10_000
_MOST_DIMENSIONS = 16
_MOST_WORDS = 1024
_LONGEST_NAME = 1024
_PEEKED_BYTES = 1 << 16
_BLANKS = "".join(map(chr, range(33))) + "\x7f\N{NO-BREAK SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"
_FILLER = re.compile(r"[^a-z0-9]+")
_ENTRY = re.compile(rb"\s*+(#|[A-Za-z][\w ]*+[:=])[^\0-\x08\r\n]*+[\r\n]")
_BLANK_LINES = re.compile(rb"\s{0,63}[\r\n]")
# Three zeros could be thousands.
_INTEGER = re.compile(r"([-+]?\d{1,18})(?:[.,](?!000\b)0*)?,?", re.ASCII)


class Line(NamedTuple):
    text: str
    """Without the blanks at its ends."""
    end: int
    """The offset of what follows it."""


def lines_of(file: BinaryIO) -> Generator[Line, None, None]:
    """The lines at the start of a file, however they end."""
    # Latin-1 maps bytes to characters one for one, so the wrapper only finds the ends of lines.
    reader, end = io.TextIOWrapper(file, "latin-1", newline=""), 0
    try:
        for _ in range(_MOST_LINES):
            if not (line := reader.readline(limits.LONGEST_HEADER - end + 1).encode("latin-1")):
                return
            end += len(line)
            if end > limits.LONGEST_HEADER:
                break
            yield Line(text.decode(line).strip(_BLANKS), end)
    finally:
        reader.detach()
    raise UnreadableError(
        f"its header does not end within {limits.LONGEST_HEADER} bytes and {_MOST_LINES} lines"
    )


def _bare(value: str) -> str:
    """Without a remark after it, which ITK passes over."""
    return value.partition("#")[0]


def keyword(value: str) -> str:
    """Letters and digits alone, in lower case."""
    return _FILLER.sub("", value[:_LONGEST_NAME].lower())


def words(value: str) -> list[str]:
    return value.split(maxsplit=_MOST_WORDS)[:_MOST_WORDS]


class Fields:
    """A header's values, found by any spelling of their names."""

    def __init__(self, written: Mapping[str, str], hint: str = "") -> None:
        """`hint` ends the message about a field that is missing."""
        self._hint = hint
        self._values = {keyword(name): value for name, value in written.items()}

    def __contains__(self, name: str) -> bool:
        return keyword(name) in self._values

    def __getitem__(self, name: str) -> str:
        if name not in self:
            raise UnreadableError(f"its header has no {name!r}{self._hint}")
        return self._values[keyword(name)]

    def get(self, name: str) -> str:
        return self._values.get(keyword(name), "")

    def choice(self, name: str, options: Mapping[str, T], default: str | None = None) -> T:
        value = keyword(_bare(self[name] if default is None else self.get(name) or default))
        if value not in options:
            raise self.refusal(name, "is not supported")
        return options[value]

    def integers(self, name: str) -> list[int]:
        found = [_INTEGER.fullmatch(word) for word in words(_bare(self[name]))]
        if not found or None in found:
            raise self.refusal(name, "is not in whole numbers")
        return [int(each[1]) for each in found if each]

    def integer(self, name: str, *, least: int, default: int | None = None) -> int:
        if default is not None and not self.get(name):
            return default
        value, *others = self.integers(name)
        if others or value < least:
            raise self.refusal(name, f"is not one number of {least} or more")
        return value

    def numbers(self, name: str, count: int) -> list[float | None]:
        """Metadata, which is unknown where it is damaged."""
        found = [text.number(word.rstrip(",")) for word in words(self.get(name))]
        return found[:count] if len(found) >= count else [None] * count

    def shape(self, count_name: str, sizes_name: str) -> tuple[int, ...]:
        """In C order. Both formats list the fastest axis first."""
        count, sizes = self.integer(count_name, least=1), self.integers(sizes_name)
        if count > _MOST_DIMENSIONS:
            raise self.refusal(count_name, f"is over the limit of {_MOST_DIMENSIONS}")
        if len(sizes) < count or set(sizes[count:]) - {1}:
            raise self.refusal(sizes_name, f"does not suit {count} dimensions")
        limits.check_shape("its array", shape := tuple(sizes[:count][::-1]))
        return shape

    def refusal(self, name: str, reason: str) -> UnreadableError:
        return UnreadableError(f"{name!r} is {self[name][:80]!r} in its header, which {reason}")


def file_name(name: str) -> str:
    if len(name) > _LONGEST_NAME:
        raise UnreadableError(f"its data file's name is over {_LONGEST_NAME} characters long")
    return name


def numbered(pattern: str, numbers: Iterable[int]) -> Iterator[str]:
    found = PLACEHOLDER.search(pattern)
    assert found
    before, after = (
        s.replace("%%", "%") for s in (pattern[: found.start()], pattern[found.end() :])
    )
    return (before + found[0] % number + after for number in numbers)


def data_files(files: Files, names: Iterable[str], count: int) -> Sequence[FileKey]:
    """The first `count` of the files."""
    if count > limits.MOST_FILES:
        raise UnreadableError(f"it needs {count} data files, and the limit is {limits.MOST_FILES}")
    if len(wanted := list(islice(names, count))) < count:
        raise UnreadableError(f"it needs {count} data files, and its header names {len(wanted)}")
    keys = {name: files.named(file_name(name)) for name in dict.fromkeys(wanted)}
    return [keys[name] for name in wanted]


def malformed(number: int, line: str, form: str) -> UnreadableError:
    return UnreadableError(f"line {number} of its header is {line[:80]!r}, and not {form!r}")


def check_data_follows(files: Files, end: int, size: int, codec: str) -> None:
    """Refuse a file in which further lines come between the header's `end` and the data.

    Uncompressed pixels can look like lines. So they count as such only if the file's length does
    not suit `size` bytes of data, and blanks at its end do not explain that.
    """
    surplus = files.main.size - end - size
    if codec == "raw" and not surplus:
        return
    with files.open(files.main) as file:
        file.seek(end)
        start = file.read(_PEEKED_BYTES)
        has_lines = bool(_ENTRY.match(start))
        if codec == "raw" and surplus > 0:
            file.seek(end + size)
            has_lines |= bool(_BLANK_LINES.fullmatch(start[:surplus]))
            has_lines &= not file.read(_PEEKED_BYTES).isspace()
        elif codec not in ("raw", "ascii", "hex"):
            has_lines |= start[:1].isspace()
    if has_lines:
        raise UnreadableError(
            f"its header ends at byte {end}, but further lines come before its data. "
            "Remove any blank lines from the header, and put every field before its end"
        )
