"""Lengths and times in the units of OME and ImageJ."""

import math
import unicodedata
from collections.abc import Mapping

from gpuarrays.formats import text

# Bio-Formats writes a question mark for the micro sign where its locale has none.
_MICRO = ("\N{GREEK SMALL LETTER MU}", "u", "?", "\N{REPLACEMENT CHARACTER}", "\xc2\u03bc")
_PREFIXES = {"p": -12, "n": -9, **dict.fromkeys(_MICRO, -6), "m": -3, "c": -2, "d": -1, "": 0}
MICROMETRES = {
    **{f"{prefix}m": 10.0 ** (power + 6) for prefix, power in _PREFIXES.items()},
    **dict.fromkeys(("micron", "microns", "micrometer", "micrometre"), 1.0),
    "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}": 1e-4,
    "in": 25_400.0,
}
SECONDS = {
    **{f"{prefix}s": 10.0**power for prefix, power in _PREFIXES.items()},
    "sec": 1.0,
    "min": 60.0,
    "h": 3_600.0,
    "d": 86_400.0,
}


def quantity(number: object, unit: str, units: Mapping[str, float]) -> float | None:
    """None unless the number is positive and the unit is known."""
    # Unicode has two micro signs, and two for the angstrom.
    value = (text.positive(number) or 0) * units.get(unicodedata.normalize("NFKC", unit).strip(), 0)
    return value if 0 < value < math.inf else None
