"""Prints text that may come from a file."""

from collections.abc import Mapping
from typing import TextIO

from gpuarrays._util.printing import printable


def print_line(text: str, stream: TextIO | None = None) -> None:
    """In one write, so that the lines of several threads do not mix."""
    print(f"{printable(text)}\n", end="", file=stream, flush=True)


def print_fields(fields: Mapping[str, object]) -> None:
    names = [printable(name) for name in fields]
    width = max(map(len, names), default=0)
    for name, value in zip(names, fields.values(), strict=True):
        print(f"{name:<{width}}  {printable(str(value))}")
