"""Lengths and times in the units that files give them."""

import math
import unicodedata
from collections.abc import Mapping

from gpuarrays.formats import text

# Bio-Formats writes a question mark for the micro sign where its locale has none.
_MICRO = ("\N{GREEK SMALL LETTER MU}", "u", "?", "\N{REPLACEMENT CHARACTER}", "\xc2\u03bc")
_PREFIXES = {"p": -12, "n": -9, **dict.fromkeys(_MICRO, -6), "m": -3, "c": -2, "d": -1, "": 0}
_WORDS = {"pico": -12, "nano": -9, "micro": -6, "milli": -3, "centi": -2, "deci": -1, "": 0}
_METRE = ("meter", "meters", "metre", "metres")
_ANGSTROM = "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}"
MICROMETRES = {
    **{f"{prefix}m": 10.0 ** (power + 6) for prefix, power in _PREFIXES.items()},
    **{
        f"{prefix}{unit}": 10.0 ** (power + 6)
        for prefix, power in _WORDS.items()
        for unit in _METRE
    },
    **dict.fromkeys(("micron", "microns"), 1.0),
    **dict.fromkeys(("angstrom", "angstroms", _ANGSTROM, _ANGSTROM.lower()), 1e-4),
    **dict.fromkeys(("in", "inch", "inches"), 25_400.0),
}
SECONDS = {
    **{f"{prefix}s": 10.0**power for prefix, power in _PREFIXES.items()},
    **{
        f"{prefix}{unit}": 10.0**power
        for prefix, power in (_PREFIXES | _WORDS).items()
        for unit in ("sec", "second", "seconds")
    },
    **dict.fromkeys(("min", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3_600.0),
    "d": 86_400.0,
}
FARTHEST = 1e100
"""A coordinate below this stays finite in any unit."""


def micrometres_in(unit: object) -> float | None:
    """For the formats in which letter case means nothing."""
    return MICROMETRES.get(str(unit).strip().casefold())


def quantity(number: object, unit: str, units: Mapping[str, float]) -> float | None:
    """None unless the number is positive and the unit is known."""
    # Unicode has two micro signs, and two for the angstrom.
    value = (text.positive(number) or 0) * units.get(unicodedata.normalize("NFKC", unit).strip(), 0)
    return value if 0 < value < math.inf else None
