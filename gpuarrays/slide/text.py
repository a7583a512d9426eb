"""Text that may come from a file."""


def printable(text: str) -> str:
    """Spell out control characters, which a terminal or a browser would otherwise obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
