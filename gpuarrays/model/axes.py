"""Letters for the axes of a Zarr array, from whatever is known about them."""

from collections.abc import Sequence
from typing import Any

AXIS_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
"""Every axis that an OME-Zarr image may have, in the order that the specification demands."""

UNKNOWN = "q"
MOST_SAMPLES = 4

_NAMES = {
    "t": "t time",
    "c": "c channel channels band bands color colour rgb rgba sample samples",
    "z": "z depth",
    "y": "y row rows height",
    "x": "x col cols column columns width",
}
_LETTERS = {name: letter for letter, names in _NAMES.items() for name in names.split()}


def letter_of(name: Any) -> str:
    return _LETTERS.get(str(name).lower(), UNKNOWN)


def channel_count(axes: str | None, shape: Sequence[int]) -> int:
    return shape[axes.index("c")] if axes and "c" in axes else 1


def guess_axes(shape: Sequence[int], names: Sequence[Any] = ()) -> str:
    """Names count first. Of the other axes, y and x are the last two, or precede a few channels."""
    named = [*map(letter_of, names if len(names) == len(shape) else [None] * len(shape))]
    letters = [UNKNOWN if letter in named[:n] else letter for n, letter in enumerate(named)]
    missing = [letter for letter in "yx" if letter not in letters]
    free = [n for n, letter in enumerate(letters) if letter == UNKNOWN]
    if len(free) < len(missing):
        return guess_axes(shape) if names else "x"
    spare = len(free) > len(missing) and "c" not in letters and free[-1] == len(shape) - 1
    if spare and (not missing or shape[-1] <= MOST_SAMPLES < shape[free[-1 - len(missing)]]):
        letters[free.pop()] = "c"
    for letter in reversed(missing):
        letters[free.pop()] = letter
    return "".join(letters)
