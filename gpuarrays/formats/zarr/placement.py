"""Where an OME-Zarr image lies: the step, the origin and the direction of each axis."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpuarrays.formats import units
from gpuarrays.formats.zarr import transforms
from gpuarrays.formats.zarr.ngff import letters_of
from gpuarrays.formats.zarr.transforms import Axes, Matrix, Multiscale, NotAffineError
from gpuarrays.model import Calibration, Level
from gpuarrays.model.layout import STRAIGHT, directed
from gpuarrays.model.zarr import SYSTEMS, TRANSFORMS

_ANATOMICAL = re.compile(r"[a-z]{1,12}-to-[a-z]{1,12}")


class _Link(NamedTuple):
    """Another coordinate system, with its axes in the order of the image's."""

    axes: Axes
    matrix: Matrix
    """From the image's own system, with lengths in micrometres at both ends."""


def calibrations(
    multiscale: Multiscale, group: Any
) -> tuple[dict[str, Calibration], tuple[str, ...]]:
    """With what they leave unsaid.

    They follow the image's own coordinate system. The first transform from there into another
    system of the same kind gives the directions.
    """
    axes = transforms.axes_in(multiscale)
    letters, count = letters_of(axes), len(axes)
    try:
        own = transforms.of_level(multiscale, 0, group)
    except NotAffineError:
        return {}, ("its pixel size and position, which are no affine transform",)
    is_known = [0 < step < units.FARTHEST for step in _steps(own)]
    is_adrift = not (abs(own[:, -1]) < units.FARTHEST).all()
    own = _to_micrometres(axes) @ np.where([*is_known, not is_adrift], own, np.eye(count + 1))

    links = [*_links(multiscale, group)]
    link = next(filter(None, links), None) if not is_adrift else None
    space, outer = link or (axes, np.eye(count + 1))
    spatial = [letters.index(letter) for letter in "zyx" if letter in letters]
    total, is_upright = outer @ own, _is_upright(own)
    is_placed = is_upright or (not is_adrift and _only_turns_space(total, spatial))
    # Times, and lengths with no unit, take their measure from the other system.
    keeps_own = is_upright and all(_unit(axes[n]) == _unit(space[n]) for n in spatial)
    grid = total.copy()
    if keeps_own or not _is_upright(total):
        grid[spatial] = (own if keeps_own else np.diag([*_steps(total), 1]))[spatial]
    if not is_placed:
        grid = np.diag([*_steps(total), 1])
    found = {
        letter: Calibration(float(grid[n, n]), _unit(space[n]), float(grid[n, -1]))
        for n, letter in enumerate(letters)
        if is_known[n]
    }
    if is_placed:
        turn = (outer if keeps_own else total @ np.linalg.inv(grid))[spatial][:, [*spatial, -1]]
        anatomy = [_orientation(space[n]) for n in spatial]
        found = directed(found, [letters[n] for n in spatial], turn, anatomy)
    headings = {a: at.direction.heading or None for a, at in found.items() if at.direction}
    unread = {
        "its translation, which is no list of numbers": is_adrift,
        "its flipped or mixed axes, and so its position": not is_placed,
        "its transforms into other coordinate systems": len(links) > bool(link),
        "the orientation of its axes": any(
            axis.get("orientation") and headings.get(letter) != _orientation(axis)
            for axis, letter in zip(axes, letters, strict=True)
        ),
    }
    return found, tuple(phrase for phrase, holds in unread.items() if holds)


def factors(
    multiscale: Multiscale, levels: Sequence[Level], group: Any
) -> tuple[dict[str, float], ...]:
    """As the scales declare them, if the shapes bear them out. y and x count only together."""
    try:
        steps = [_steps(transforms.of_level(multiscale, n, group)) for n in range(len(levels))]
    except NotAffineError:
        return ()
    base, found = levels[0], list[dict[str, float]]()
    for level, scales in zip(levels, steps, strict=True):
        sizes = zip(base.axes, steps[0], scales, base.shape, level.shape, strict=True)
        found.append(
            {
                axis: coarse / fine
                for axis, fine, coarse, n, m in sizes
                if axis in "zyx" and fine > 0 and coarse > 0 and abs(n * fine / coarse - m) < 1
            }
        )
    return tuple(found) if all({*"yx"} <= each.keys() for each in found) else ()


def _links(multiscale: Multiscale, group: Any) -> Iterator[_Link | None]:
    """One for each transform that says something, which is None if it cannot be carried."""
    for transform in multiscale.get(TRANSFORMS) or ():
        if SYSTEMS not in multiscale:
            if transform.get("type") not in (None, "identity", "scale", "translation"):
                yield None
            continue
        own, link = transforms.intrinsic(multiscale), None
        (path, source), (other, target) = (
            transforms.end_of(transform, end) for end in ("input", "output")
        )
        source, target = source or own, target or own
        if path or other:  # That of a label image, which lies over its image anyway.
            if transform.get("type") == "identity":
                continue
        elif own in (source, target):
            start, end = (transforms.axes_in(multiscale, name) for name in (source, target))
            with suppress(NotAffineError):
                matrix = transforms.between(transform, start, end, group)
                link = _link(start, end, matrix, is_forward=source == own)
        yield link


def _link(source: Axes, target: Axes, matrix: Matrix, *, is_forward: bool) -> _Link | None:
    """None unless it leads, one to one, to the same axes with one unit of length."""
    axes, space = (source, target) if is_forward else (target, source)
    letters, others = letters_of(axes), letters_of(space)
    if sorted(letters) != sorted(others) or not _is_regular(matrix):
        return None
    matrix = _to_micrometres(target) @ matrix @ np.linalg.inv(_to_micrometres(source))
    order = range(len(axes)) if letters == others else [*map(others.index, letters)]
    space = [space[n] for n in order]
    matrix = (matrix if is_forward else np.linalg.inv(matrix))[[*order, -1]]
    spatial = [n for n, letter in enumerate(letters) if letter in "zyx"]
    unit, *rest = {_unit(space[n]) for n in spatial}
    counts_pixels = not unit and any(_unit(axes[n]) for n in spatial)
    is_usable = not (rest or counts_pixels) and _only_turns_space(matrix, spatial)
    return _Link(space, matrix) if is_usable else None


def _steps(matrix: Matrix) -> list[float]:
    return [math.hypot(*column) for column in matrix[:-1, :-1].T]


def _is_upright(matrix: Matrix) -> bool:
    """Whether each axis runs forwards along its own coordinate."""
    steps = np.diag(linear := matrix[:-1, :-1])
    return bool((abs(linear - np.diag(steps)) < STRAIGHT * steps).all())


def _is_regular(matrix: Matrix) -> bool:
    steps = _steps(matrix)
    return all(steps) and abs(np.linalg.det(matrix[:-1, :-1] / steps)) > STRAIGHT


def _only_turns_space(matrix: Matrix, spatial: list[int]) -> bool:
    """Whether it is one to one, and neither flips the other axes nor mixes them with any."""
    rest = matrix.copy()
    rest[np.ix_(spatial, spatial)] = np.eye(len(spatial))
    return _is_upright(rest) and _is_regular(matrix)


def _unit(axis: Any) -> str | None:
    unit = axis.get("unit")
    return "micrometer" if units.micrometres_in(unit) else unit if isinstance(unit, str) else None


def _to_micrometres(axes: Axes) -> Matrix:
    return np.diag([*(units.micrometres_in(axis.get("unit")) or 1.0 for axis in axes), 1.0])


def _orientation(axis: Any) -> str:
    match axis.get("orientation"):
        case {"type": "anatomical", "value": str(value)} if _ANATOMICAL.fullmatch(value):
            return value
    return ""
