"""Checks of locations, sizes, corrections to a file, and slides that are to share a batch."""

import math
import operator
from collections.abc import Iterable, Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.model.axes import UNKNOWN
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import to_host
from gpuarrays.slide.metadata import Corrections
from gpuarrays.slide.pixels import Pixels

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


def check_alike(levels: Iterable[tuple[str, Pixels, Sequence[int]]]) -> None:
    """Each level comes with its slide's name, and with any shape that has to agree."""
    kinds = {
        " ".join([at.axes, *[str(shape)] * bool(shape), f"{at.dtype} on {at.device}"]): name
        for name, at, shape in levels
    }
    if len(kinds) > 1:
        found = "; ".join(f"{name} gives {kind}" for kind, name in kinds.items())
        raise ArgumentError(f"these slides cannot share a batch: {found}")


def as_steps(mpp: Any) -> dict[str, float]:
    """Micrometres by axis, from one number, (x, y) or (x, y, z)."""
    try:
        steps = [float(step) for step in (mpp if np.ndim(mpp) else (mpp, mpp))]
    except (ValueError, TypeError):
        steps = []
    if len(steps) not in (2, 3) or not all(0 < step < math.inf for step in steps):
        raise ArgumentError(f"mpp must be a positive number, (x, y) or (x, y, z), not {mpp!r}")
    return dict(zip("xyz", steps, strict=False))


def as_letters(axes: Any, allowed: str, ndim: int | None = None) -> str:
    """Check an ``axes`` argument. Only the letter of unknown axes may come twice."""
    letters = axes if isinstance(axes, str) else ""
    named = letters.replace(UNKNOWN, "")
    is_valid = {*"yx"} <= {*letters} <= {*allowed} and len({*named}) == len(named)
    if not is_valid or ndim not in (None, len(letters)):
        each = f"each of the {ndim} dimensions" if ndim else "each dimension"
        raise ArgumentError(
            f"axes must name {each} with its own letter of 'tczyx', y and x among them, such as "
            f"axes='yxc'; not {axes!r}"
        )
    return letters


def as_corrections(axes: Any, mpp: Any, channel_names: Any) -> Corrections:
    axes = None if axes is None else as_letters(axes, ascii_lowercase)
    names = channel_names
    if names is not None:
        names = (names,) if isinstance(names, str) or not np.iterable(names) else tuple(names)
        if not all(isinstance(name, str) for name in names):
            raise ArgumentError(f"channel_names must be strings, not {channel_names!r}")
        names = tuple(map(str, names))
    return Corrections(axes, {} if mpp is None else as_steps(mpp), names)
