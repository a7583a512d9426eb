"""Checks of locations, of sizes, and of slides that are to share a batch."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import LevelSource
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import to_host

_FARTHEST = 1 << 52
"""Floats hold such coordinates exactly, and adding a size cannot overflow."""


def pair(name: str, value: Any, least: float = -math.inf) -> tuple[int, int]:
    try:
        first, second = map(operator.index, value)
    except (TypeError, ValueError):
        raise ArgumentError(f"{name} must be two integers, not {value!r}") from None
    if min(first, second) < least:
        raise ArgumentError(f"{name} must be at least {least}, not {value!r}")
    return first, second


def width_and_height(name: str, value: Any) -> tuple[int, int]:
    """From a pair, or from the edge of a square."""
    return pair(name, value if isinstance(value, Iterable) else (value, value), least=1)


def as_locations(value: Any) -> Column:
    """A copy of (x, y) pairs, as an array of (n, 2)."""
    problem = "locations must be pairs of integers (x, y)"
    try:
        given = to_host(list(value) if hasattr(value, "__next__") else value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{problem}: {error}") from None
    if given.shape in ((0,), (0, 2)):
        return np.empty((0, 2), np.int64)
    if given.shape[1:] != (2,) or given.dtype.kind not in "iu":
        raise ArgumentError(f"{problem}, not {given.dtype} of shape {given.shape}")
    if max(-int(given.min()), int(given.max())) > _FARTHEST:
        raise ArgumentError(f"{problem} within {_FARTHEST:,} pixels of the slide")
    return given.astype(np.int64)


def check_alike(levels: Iterable[tuple[LevelSource, str]]) -> None:
    """Each level comes with the words for what has to agree, besides its dtype and device."""
    kinds = {f"{form} {at.dtype} on {at.device}": at.file.path for at, form in levels}
    if len(kinds) > 1:
        found = "; ".join(f"{path} gives {kind}" for kind, path in kinds.items())
        raise ArgumentError(f"these slides cannot share a batch: {found}")
