"""The INI files of MIRAX and Hamamatsu, read leniently and written as OpenSlide needs them."""

import re
from typing import TypeAlias

from gpuarrays.formats import text
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.model import FileKey

Ini: TypeAlias = dict[str, dict[str, str]]

LONGEST = 1 << 20
"""In bytes. OpenSlide refuses more."""
_STRAY = re.compile("[\0-\x08\x0b-\x1f\x7f\ufeff]")
_GROUP = re.compile(r"[^!-~]*\[([^\[\]]+)\]")
_KEY = re.compile(r"\w[\w .,()-]*", re.ASCII)


def read(files: Files, file: FileKey) -> Ini:
    if file.size > LONGEST:
        raise UnreadableError(f"its header has {file.size} bytes, and the limit is {LONGEST}")
    with files.open(file) as source:
        lines = re.split("[\r\n]", text.decode(source.read()))
    groups: Ini = {}
    fields: dict[str, str] = {}
    for line in lines:
        key, equals, value = (part.strip() for part in _STRAY.sub("", line).partition("="))
        if group := _GROUP.fullmatch(key):
            fields = groups.setdefault(group[1], {})
        elif equals and _KEY.fullmatch(key):
            fields[key] = value
    return groups


def written(groups: Ini) -> bytes:
    lines = []
    for group, fields in groups.items():
        lines += [f"[{group}]\n", *(f"{key}={value}\n" for key, value in fields.items())]
    return "".join(lines).encode()
