"""Gathers a kernel's files, headers and macros into one text.

Headers are pasted in, so that workers need none of them and caches see them all.
"""

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuarrays.errors import ArgumentError, OpenError

PathLike = str | os.PathLike[str]

_MACRO_NAME = re.compile(r"[A-Za-z_]\w*(\([\w, .]*\))?", re.ASCII)
_LEAVES_ITS_LINE = re.compile(r"[\n\r\0]|/\*|\\\s*$")
_ONLY_IN_CODE = re.compile(r"[\n{;]|^\s*#")
_MOST_CHARACTERS = 1 << 22
"""A kernel's text travels with each of its tasks."""

_COMMENT = r"/\*(?s:.*?)\*/ | //.*"
# Comments and strings are matched only so that a directive inside one is not.
_DIRECTIVE = re.compile(
    rf"""(?P<comment>{_COMMENT}) | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
    | ^[ \t]*\#[ \t]*(?:
        include[ \t]*(?:"(?P<near>[^"\n]+)" | <(?P<far>[^>\n]+)>)
        | (?P<once>pragma[ \t]+once\b)
        | undef[ \t]+(?P<undefined>\w+)
        | (?:(?P<opens>if) | (?P<turns>else|elif) | (?P<closes>endif)) (?:{_COMMENT} | \\\n | .)*
    )""",
    re.MULTILINE | re.VERBOSE,
)
_GUARDED = re.compile(
    r"""\s* \#\s*(?:ifndef\s | if\s*!\s*defined\b) [\s(]* (\w+) [\s)]+ \#\s*define\s+\1\b
    (?s:.*) \#\s*endif\b.*\s*""",
    re.VERBOSE,
)


def gather(source: Any, macros: Mapping[str, Any] | None, include_dirs: Any) -> str:
    parts = _several(source)
    if not parts or not all(isinstance(part, str | os.PathLike) for part in parts):
        raise ArgumentError(f"source must be code, a path, or a list of them, not {source!r}")
    if not isinstance(macros, Mapping | None):
        raise ArgumentError(f"macros must map names to values, not {macros!r}")
    folders = _several(include_dirs)
    for folder in folders:
        if not (isinstance(folder, str | os.PathLike) and _path(folder).is_dir()):
            raise ArgumentError(f"include_dirs has {folder!r}, which is not a folder")
    includer = _Includer([_path(folder) for folder in folders])
    texts = [
        includer.code(part)
        if isinstance(part, str) and _ONLY_IN_CODE.search(part)
        else includer.file(_path(part))
        for part in parts
    ]
    return "".join([*(_define(*macro) for macro in (macros or {}).items()), *texts])


def own_text(name: str) -> str:
    """One of the files beside this module."""
    return f'#line 1 "{name}"\n{Path(__file__).with_name(name).read_text()}'


def _path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _define(name: Any, value: Any) -> str:
    """What ``-D`` would do. As an option, a value with spaces would become further options."""
    if not (isinstance(name, str) and _MACRO_NAME.fullmatch(name)):
        raise ArgumentError(f"{name!r} cannot be the name of a macro")
    if value is None or isinstance(value, int | np.integer | np.bool_):
        text = str(1 if value is None else int(value))
    elif isinstance(value, float | np.float32) and math.isfinite(value):
        text = repr(float(value)) + "f" * isinstance(value, np.float32)
    elif isinstance(value, str) and not _LEAVES_ITS_LINE.search(value):
        text = value
    else:
        raise ArgumentError(
            f"the macro {name} must be a finite number, or one line with no comment, not {value!r}"
        )
    return f"#define {name} {text}\n"


class _Includer:
    """``#line`` keeps the names and line numbers in a build log right.

    Only the preprocessor knows which branches it takes, so a header is pasted wherever it may be
    needed, and left out where its guard is certain to be defined.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._guards: dict[Path, str] = {}
        self._defined: list[set[str]] = [set()]
        """The guards that were met in each branch that is still open."""
        self._characters = 0

    def file(self, path: Path, within: tuple[Path, ...] = ()) -> str:
        real = path.resolve()
        if real in within or any(self._guards.get(real) in each for each in self._defined):
            return ""
        text = self._read(path)
        once = any(match["once"] for match in _DIRECTIVE.finditer(text))
        written = _guard_of(text)
        if guard := f"GA_INCLUDED_{len(self._guards)}" if once else written:
            self._defined[-1].add(guard := self._guards.setdefault(real, guard))
        name = re.sub(r'["\\\n]', "_", path.name)
        pasted = self._paste(text, name, path.parent, (*within, real), bool(written))
        return f"#ifndef {guard}\n#define {guard}\n{pasted}#endif\n" if once else pasted

    def code(self, text: str) -> str:
        return self._paste(_checked(text, "source"), "source", Path(), (), False)

    def _read(self, path: Path) -> str:
        try:
            text = _checked(path.read_text("utf-8", "replace"), str(path))
        except OSError as error:
            raise OpenError.wrap(error) from None
        self._characters += len(text)
        if self._characters > _MOST_CHARACTERS:
            raise ArgumentError(
                f"the source and its headers pass {_MOST_CHARACTERS >> 20} MiB at {path}; leave "
                "CUDA's own headers out of include_dirs, and give a library that every worker has "
                "as options=['-I/its/folder']"
            )
        return text

    def _paste(
        self, text: str, name: str, folder: Path, within: tuple[Path, ...], guarded: bool
    ) -> str:
        outside, moved = len(self._defined), False

        def line(position: int) -> str:
            return f'#line {text.count(chr(10), 0, position) + 1} "{name}"\n'

        def replace(match: re.Match[str]) -> str:
            nonlocal moved
            if wanted := match["near"] or match["far"]:
                for each in [folder, *self._folders] if match["near"] else self._folders:
                    if (header := each / wanted).is_file():
                        moved = True
                        return self.file(header, within) + line(match.start())
                return match[0]  # It may be one of the compiler's own.
            if match["undefined"]:
                for guards in self._defined:
                    guards.discard(match["undefined"])
            if (ends := match["turns"] or match["closes"]) and len(self._defined) > outside:
                met = self._defined.pop()
                if guarded and len(self._defined) == outside:
                    self._defined[-1] |= met
            if match["opens"] or match["turns"]:
                self._defined.append(set())
            if ends and moved:  # A branch that is skipped has its #line skipped too.
                return f"{match[0]}\n{line(match.end())}"
            return "" if match["once"] else match[0]

        return f"{line(0)}{_DIRECTIVE.sub(replace, text)}\n"


def with_line_numbers(log: str, text: str) -> str:
    """NVIDIA's OpenCL ignores ``#line``, and counts the lines of the whole pasted `text`."""
    lines = text.split("\n")

    def place(match: re.Match[str]) -> str:
        for distance, line in enumerate(reversed(lines[: int(match[1]) - 1])):
            if origin := re.fullmatch(r'\s*#line (\d+) "(.*)"', line):
                return f"{origin[2]}:{int(origin[1]) + distance}"
        return match[0]

    return re.sub(r"<kernel>:(\d+)", place, log)


def _checked(text: str, name: str) -> str:
    if "\0" in text:  # A compiler would take it for the end.
        raise ArgumentError(f"{name} has a null character; if it is in UTF-16, save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _guard_of(text: str) -> str | None:
    """The macro whose ``#ifndef`` holds all of a header."""
    bare = _DIRECTIVE.sub(lambda match: "" if match["comment"] else match[0], text)
    if not (guard := _GUARDED.fullmatch(bare)):
        return None
    steps = {"opens": [1], "turns": [-1, 1], "closes": [-1]}
    changes = (
        n for match in _DIRECTIVE.finditer(bare) for n in steps.get(f"{match.lastgroup}", [])
    )
    return guard[1] if list(itertools.accumulate(changes)).count(0) == 1 else None
