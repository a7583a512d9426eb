"""Prints text that may come from a file."""

from collections.abc import Mapping


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would otherwise obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_fields(fields: Mapping[str, object]) -> None:
    names = [printable(name) for name in fields]
    width = max(map(len, names), default=0)
    for name, value in zip(names, fields.values(), strict=True):
        print(f"{name:<{width}}  {printable(str(value))}")
