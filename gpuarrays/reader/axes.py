"""An image with the axes that a user asks for: named, put in order, and of length 1 or left out."""

from collections.abc import Sequence
from dataclasses import replace

from gpuarrays.errors import ArgumentError
from gpuarrays.model import Layout, Level, TransposedLevel
from gpuarrays.model.axes import UNKNOWN

Moves = Sequence[int | None]
"""For each stored axis, its new position. One of length 1 may have none."""


def with_axes(layout: Layout, axes: str, path: str) -> Layout:
    base, description = layout.levels[0], layout.description
    moves = _moves(base, axes, guessed=layout.axes_are_guessed, path=path)
    names = {old: axes[n] for old, n in zip(base.axes, moves, strict=True) if n is not None}
    calibrations = {names[a]: at for a, at in description.calibrations.items() if a in names}
    has_channels = names.get("c") == "c" or all(
        length == 1
        for axis, length in zip(base.axes, base.shape, strict=True)
        if "c" in (axis, names.get(axis))
    )
    channels = description.channels if has_channels else ()
    return replace(
        layout,
        levels=tuple(_moved(level, axes, moves) for level in layout.levels),
        description=replace(description, calibrations=calibrations, channels=channels),
    )


def _moves(level: Level, axes: str, *, guessed: bool, path: str) -> Moves:
    own, shape = level.axes, level.shape
    if guessed and len(axes) == len(own):
        return range(len(own))
    moves = {n: axes.index(a) for n, a in enumerate(own) if a in axes.replace(UNKNOWN, "")}
    names = [n for n in range(len(axes)) if n not in moves.values()]
    unnamed = [n for n, axis in enumerate(own) if n not in moves and axis in (UNKNOWN, "s")]
    if len(unnamed) > len(names):
        unnamed = [n for n in unnamed if shape[n] > 1]
    problem = f"axes={axes!r} does not suit {path}, which has {own!r} of {shape}"
    if len(unnamed) == len(names):
        moves |= zip(unnamed, names, strict=True)
    elif any(shape[n] > 1 for n in unnamed):
        raise ArgumentError(f"{problem}: give one new letter for each axis of unknown meaning")
    if lost := [axis for n, axis in enumerate(own) if n not in moves and shape[n] > 1]:
        raise ArgumentError(f"{problem}: {lost[0]} is missing, and is longer than 1")
    return [moves.get(n) for n in range(len(own))]


def _moved(level: Level, axes: str, moves: Moves) -> Level:
    lengths = dict(zip(moves, level.shape, strict=True))
    shape = tuple(lengths.get(axis, 1) for axis in range(len(axes)))
    stored = level.as_stored
    if isinstance(level, TransposedLevel):
        moves = [None if axis is None else moves[axis] for axis in level.order]
    is_in_place = (axes.index("y"), axes.index("x")) == (stored.y_axis, stored.x_axis)
    if is_in_place and [*moves] == [*range(len(axes))]:
        return replace(stored, axes=axes)
    common = level.name, axes, shape, level.dtype, level.background
    return TransposedLevel(*common, stored, tuple(moves))
