"""The text that scanners write, and the numbers in it."""

import math
import re

_NUMBER = re.compile(r"[-+]?(\d++[.,]?\d*+|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_STRAY = re.compile(r"[^!-~]")


def decode(data: bytes) -> str:
    """Read as UTF-8. Any other byte becomes U+FFFD, which `units` accepts as a micro sign."""
    return data.decode("utf-8-sig", "replace")


def number(text: object) -> float | None:
    """A finite number, among stray bytes, and with the decimal comma of a European locale."""
    found = _NUMBER.fullmatch(_STRAY.sub(" ", str(text)).strip(' "'))
    value = float(found[0].replace(",", ".")) if found else math.nan
    return value if math.isfinite(value) else None


def positive(text: object) -> float | None:
    value = number(text)
    return value if value and value > 0 else None
