"""The entries of a NRRD header, and where it ends."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from gpuarrays.formats import limits
from gpuarrays.formats.base import Files
from gpuarrays.formats.volumes.header import Fields, Line, keyword, lines_of

DATA_FILE = "data file"
LIST = re.compile(r"list(?:\s++(\d{1,2}))?", re.IGNORECASE | re.ASCII)

_DETACHED = keyword(DATA_FILE)
_REQUIRED = {"type", "dimension", "sizes", "encoding"}
_MOST_BLANK_LINES = 64
_ESCAPE = re.compile(r"\\([n\\])")
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")


@dataclass
class Header:
    fields: dict[str, str] = field(default_factory=dict)
    pairs: dict[str, str] = field(default_factory=dict)
    listed: list[str] = field(default_factory=list)
    """The names in a list of data files."""
    end: int = 0
    """That of the blank line after the last entry, if there is one."""
    names: set[str] = field(default_factory=set)
    """The keywords of the fields."""

    @property
    def detached(self) -> bool:
        return _DETACHED in self.names

    def extend(self, more: "Header") -> None:
        self.fields |= more.fields
        self.pairs |= more.pairs
        self.listed += more.listed
        self.names |= more.names
        self.end = more.end


def read_header(files: Files, size_if_raw: Callable[[Fields], int | None]) -> Header:
    """A blank line ends a header, but people put others into it.

    So a complete header goes on while further paragraphs look like entries. Pixels can look like
    that too, so it never does if the rest of the file is no more than the data.
    """
    header = Header()
    with files.open(files.main) as file, closing(lines_of(file)) as lines:
        while header.detached or not header.names >= _REQUIRED:
            if not (more := _paragraph(lines, doubtful=False)):
                return header
            header.extend(more)
        if files.main.size - header.end != size_if_raw(Fields(header.fields)):
            while more := _paragraph(lines, doubtful=not header.detached):
                header.extend(more)
    return header


def _paragraph(lines: Iterator[Line], *, doubtful: bool) -> Header | None:
    """The next lines up to a blank one, unless they are `doubtful` and seem to be data."""
    found, begun = Header(), False
    for number, (text, end) in enumerate(lines):
        # Pixels of one value are one endless line, or blank lines without end.
        if doubtful and not begun and (number > _MOST_BLANK_LINES or end > limits.LONGEST_HEADER):
            return None
        if not text:
            if begun:
                found.end = end
                return found
            continue
        comment = text.startswith("#")
        if doubtful and (_CONTROL.search(text) or not (begun or comment or ":" in text)):
            return None
        begun = True
        key, is_pair, value = text.partition(":=")
        if comment or ":" not in text:
            continue
        if is_pair and ": " not in key:
            found.pairs[_unescape(key.strip())] = _unescape(value.strip())
            continue
        name, _, value = map(str.strip, text.partition(":"))
        found.fields[name] = value
        found.names.add(name := keyword(name))
        if name == _DETACHED and LIST.fullmatch(value):
            found.listed = [line.text for line in lines if line.text]
    return found if begun and (found.detached or not doubtful) else None


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: found[1].replace("n", "\n"), text)
