"""Making text, which may come from a file, fit to be shown."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out control characters, which a terminal or a browser would otherwise obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(names: Sequence[str], most: int, between: str = ", ") -> str:
    """The first `most` names, and how many more there are."""
    more = len(names) - most
    return between.join(names[:most]) + f" and {more:,} more" * (more > 0)
