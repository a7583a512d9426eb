"""OME-Zarr's coordinate systems and transforms, as matrices in homogeneous coordinates.

The drafts of 0.6 named systems and axes where the release has objects and numbers. Both are read.
"""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.formats import text
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.units import FARTHEST
from gpuarrays.model.axes import AXIS_TYPES
from gpuarrays.model.zarr import SYSTEMS, TRANSFORMS

Multiscale = Mapping[str, Any]
Transform = Mapping[str, Any]
Axes = Sequence[Mapping[str, Any]]
Matrix = NDArray[np.floating[Any]]

_MOST_PARAMETERS = 4096


class NotAffineError(Exception):
    """A transform that may be sound, but that no matrix holds, such as a field of displacements."""


def end_of(transform: Transform, end: str) -> tuple[str | None, str | None]:
    """The path of the group and the name of the system that are its "input" or its "output"."""
    given = transform.get(end)
    return (given.get("path"), given.get("name")) if isinstance(given, dict) else (None, given)


def intrinsic(multiscale: Multiscale) -> str:
    """The name of the system that the levels share."""
    listed = [step for each in multiscale["datasets"] for step in each.get(TRANSFORMS) or ()]
    names = {end_of(step, "output")[1] for step in listed} - {None}
    if len(names) > 1:
        raise UnreadableError(f"its levels lie in {len(names)} coordinate systems, and not in one")
    return str(names.pop() if names else multiscale[SYSTEMS][0]["name"])


def axes_in(multiscale: Multiscale, system: str | None = None) -> Axes:
    """By default, the levels'. Version 0.3 lists names alone, and before it there were five."""
    if SYSTEMS not in multiscale:
        listed = multiscale.get("axes", AXIS_TYPES)
        return [{"name": axis} if isinstance(axis, str) else axis for axis in listed]
    system = system or intrinsic(multiscale)
    for each in multiscale[SYSTEMS]:
        if each["name"] == system:
            return list(each["axes"])
    raise UnreadableError(f"it names the coordinate system {system!r}, and does not define it")


def of_level(multiscale: Multiscale, level: int, group: Any) -> Matrix:
    """From a level's indices to the coordinates that the levels share."""
    axes, dataset = axes_in(multiscale), multiscale["datasets"][level]
    if SYSTEMS not in multiscale:
        steps = (step for each in (dataset, multiscale) for step in each.get(TRANSFORMS) or ())
        return _before_0_6([*steps], len(axes))
    if not (listed := dataset.get(TRANSFORMS)):
        raise UnreadableError(f"its level {level} has no {TRANSFORMS}")
    return between({"type": "sequence", "transformations": listed}, axes, axes, group)


def between(transform: Transform, source: Axes, target: Axes, group: Any) -> Matrix:
    """`group` holds the arrays in which parameters may be stored."""
    names = [axis["name"] for axis in source], [axis["name"] for axis in target]
    with np.errstate(over="ignore", invalid="ignore"):
        matrix = _matrix(transform, len(source), names, group)
    if len(matrix) != len(target) + 1 or not (abs(matrix) < FARTHEST).all():
        raise _malformed(transform, f"give {len(target)} finite coordinates")
    return matrix


def _before_0_6(steps: Sequence[Transform], count: int) -> Matrix:
    """These versions have only scales and translations. A damaged translation gives NaN."""
    scales, origins = [1.0] * count, [0.0] * count
    for step in steps:
        match step:
            case {"scale": [*by]} if len(by) == count:
                scales = [scale * n for scale, n in zip(scales, by, strict=True)]
                origins = [origin and origin * n for origin, n in zip(origins, by, strict=True)]
            case {"translation": [*by]} if len(by) == count:
                shifts = (math.nan if (n := text.number(each)) is None else n for each in by)
                origins = [origin + n for origin, n in zip(origins, shifts, strict=True)]
            case {"type": "translation"}:
                origins = [math.nan] * count
    return _homogeneous(np.diag(scales), origins)


def _matrix(
    transform: Transform, count: int, names: tuple[list[str], list[str]], group: Any
) -> Matrix:
    """For points of `count` coordinates. `names` are those of the axes at the two ends."""
    match transform:
        case {"type": "identity"}:
            return np.eye(count + 1)
        case {"type": "scale"}:
            return _homogeneous(np.diag(_parameters(transform, group, count)), 0)
        case {"type": "translation"}:
            return _homogeneous(np.eye(count), _parameters(transform, group, count))
        case {"type": "rotation"}:
            return _homogeneous(_parameters(transform, group, count, count), 0)
        case {"type": "affine"}:
            given = _parameters(transform, group, None, count + 1)
            return _homogeneous(given[:, :-1], given[:, -1])
        case {"type": "mapAxis", "mapAxis": order}:
            order = [order.get(name) for name in names[1]] if isinstance(order, dict) else order
            return _homogeneous(np.eye(count)[_numbers(transform, order, names[0], count)], 0)
        case {"type": "sequence", "transformations": [*steps]}:
            matrix: Matrix = np.eye(count + 1)
            for step in steps:
                matrix = _matrix(step, len(matrix) - 1, names, group) @ matrix
            return matrix
        case {"type": "byDimension", "transformations": [*parts]}:
            # An axis that no part gives stays NaN, and is refused.
            matrix = _homogeneous(np.full((len(names[1]), count), np.nan), 0)
            for part in parts:
                columns = _numbers(transform, _axes_at(part, "input"), names[0], count)
                rows = _numbers(transform, _axes_at(part, "output"), names[1], len(names[1]))
                ends = [""] * len(columns), [""] * len(rows)
                inner = _matrix(part.get("transformation", part), len(columns), ends, group)
                if len(inner) != len(rows) + 1:
                    raise _malformed(part, f"give {len(rows)} coordinates")
                matrix[rows] = inner[:-1] @ np.eye(count + 1)[[*columns, count]]
            return matrix
        case {"type": "bijection", "forward": forward}:
            return _matrix(forward, count, names, group)
        case {"type": str(kind)} if kind not in ("mapAxis", "sequence", "byDimension", "bijection"):
            raise NotAffineError
    raise _malformed(transform, "have a type and its fields")


def _homogeneous(linear: Matrix, shift: Any) -> Matrix:
    matrix = np.zeros(np.add(linear.shape, 1))
    matrix[:-1, :-1], matrix[:-1, -1], matrix[-1, -1] = linear, shift, 1
    return matrix


def _parameters(transform: Transform, group: Any, *shape: int | None) -> Matrix:
    """None in `shape` stands for any length."""
    values = transform.get(transform["type"])
    if values is None and (path := transform.get("path")):
        if not hasattr(array := group.get(path), "shape"):
            raise UnreadableError(f"it has no array {path!r}, which one of its transforms names")
        sizes = array.size, math.prod(array.shards or array.chunks)
        values = array[...].tolist() if max(sizes) <= _MOST_PARAMETERS else None
    found = np.array(values, object)
    lengths = zip(found.shape, shape, strict=False)
    fits = found.ndim == len(shape) and all(wanted in (n, None) for n, wanted in lengths)
    if not fits or found.size > _MOST_PARAMETERS or {*map(type, found.flat)} - {int, float}:
        wanted = " x ".join(str(n or "N") for n in shape)
        raise _malformed(transform, f"have {wanted} numbers")
    return found.astype(float)


def _axes_at(part: Transform, end: str) -> Any:
    return part.get(f"{end}Axes", part.get(f"{end}_axes", part.get(end)))


def _numbers(transform: Transform, axes: Any, names: list[str], count: int) -> list[int]:
    listed = axes if isinstance(axes, list) else [None]
    found: list[Any] = [names.index(axis) if axis in names else axis for axis in listed]
    if not all(type(n) is int and 0 <= n < count for n in found) or len({*found}) < len(found):
        raise _malformed(transform, f"list different axes among the {count}")
    return found


def _malformed(transform: Any, duty: str) -> UnreadableError:
    return UnreadableError(f"its transform {reprlib.repr(transform)} does not {duty}")
