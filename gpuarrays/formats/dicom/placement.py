"""Where the frames of an instance, or of a concatenation of instances, belong in the picture."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.formats import text
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.dicom import header, values
from gpuarrays.formats.dicom.instance import Instance
from gpuarrays.model import grid_shape
from gpuarrays.model.tiles import Column


@dataclass(frozen=True, eq=False)
class Placement:
    """Each array has an entry for every frame of `parts`, in order."""

    parts: Sequence[Instance]
    top: Column
    left: Column
    z: NDArray[np.float64]
    """The height of the frame's focal plane, in micrometres if `measured`."""
    measured: bool
    path: Column
    """An index into `paths`."""
    paths: list[str]
    """The identifiers of the optical paths."""

    def covers(self, other: "Placement") -> bool:
        if not other._planes <= self._planes:
            return False
        if self.parts[0].pixels.shape != other.parts[0].pixels.shape:
            return True
        held, wanted = ((each.top << 32) + each.left for each in (self, other))
        return bool(np.isin(wanted, held).all())

    @cached_property
    def _planes(self) -> set[tuple[str, float]]:
        return {
            (self.paths[n], z)
            for n, z in set(zip(self.path.tolist(), self.z.tolist(), strict=True))
        }


def place(parts: Sequence[Instance]) -> Placement:
    """`parts` is one instance, or those of a concatenation in any order."""
    parts = _in_order(parts)
    first = parts[0]
    segments = len(values.items(first.dataset, "SegmentSequence"))
    if segments > 1 and first.string("SegmentationType") != "LABELMAP":
        raise UnreadableError(f"it is a segmentation in {segments} layers, which is not supported")
    if not (first.tiled and first.groups.values.get(header.ROW)):
        return _full(parts)
    if first.string("DimensionOrganizationType").upper() == "TILED_FULL":
        with suppress(UnreadableError):
            return _full(parts)
    return _sparse(parts)


def focal_spacing(instance: Instance) -> float | None:
    """In micrometres."""
    step = instance.number("PixelMeasuresSequence", "SpacingBetweenSlices") or 0
    return 1000 * step if step > 0 else None


def _in_order(parts: Sequence[Instance]) -> list[Instance]:
    offset, number = "ConcatenationFrameOffsetNumber", "InConcatenationNumber"
    parts = sorted(parts, key=lambda part: (part.integer(offset), part.integer(number)))
    if not parts[0].string("ConcatenationUID"):
        return parts
    total, before = max(part.integer("InConcatenationTotalNumber") for part in parts), 0
    for part in parts:
        if offset in part.dataset and part.integer(offset) != before:
            raise UnreadableError(f"the file that holds frame {before + 1} of its level is missing")
        before += part.count
    if len(parts) < (total := max(total, *(part.integer(number) for part in parts))):
        raise UnreadableError(f"its level needs {total} files, and some of them are missing")
    return parts


def _full(parts: Sequence[Instance]) -> Placement:
    """Frames go along rows, then down the picture, then through focal planes and optical paths."""
    first, count = parts[0], sum(part.count for part in parts)
    height, width, _ = first.pixels.shape
    grid = grid_shape(first.size, (height, width))
    tiles, paths = math.prod(grid), _paths(first)
    planes = first.integer("TotalPixelMatrixFocalPlanes", max(1, count // (tiles * len(paths))))
    if count == tiles and not first.string("ConcatenationUID"):
        planes, paths = 1, paths[:1]  # Some writers count those of the whole series.
    if count != (needed := tiles * planes * len(paths)):
        missing = "; a file may be missing" * bool(first.string("ConcatenationUID"))
        raise UnreadableError(f"its picture needs {needed} frames, and it has {count}{missing}")
    path, plane, row, column = np.unravel_index(np.arange(count), (len(paths), planes, *grid))
    step = focal_spacing(first)
    z = _lowest_z(first) + plane * (step or 1.0)
    return Placement(parts, row * height, column * width, z, bool(step) or planes == 1, path, paths)


def _sparse(parts: Sequence[Instance]) -> Placement:
    first = parts[0]
    top, left = (_positions(parts, tag) for tag in (header.ROW, header.COLUMN))
    height, width, _ = first.pixels.shape
    # The standard counts from one, and some writers from zero.
    if min(top.min(), left.min()) != 0 or (top % height).any() or (left % width).any():
        top, left = top - 1, left - 1

    paths, path = _paths(first)[:1], np.zeros_like(top)
    if found := _per_frame(parts, header.OPTICAL_PATH):
        names = {value: _text(value) for value in dict.fromkeys(found)}
        used, listed = names.values(), _paths(first)
        paths = [name for name in dict.fromkeys((*listed, *used)) if name in used]
        numbers = {name: number for number, name in enumerate(paths)}
        path = np.array([numbers[names[value]] for value in found])

    z = np.full(len(top), _lowest_z(first))
    if found := _per_frame(parts, header.Z_OFFSET):
        heights = {value: text.number(_text(value)) or 0.0 for value in set(found)}
        z = np.array([heights[value] for value in found])
        z = _in_planes(z, (path, top, left), first.integer("TotalPixelMatrixFocalPlanes"))
    return Placement(parts, top, left, z, True, path, paths)


def _in_planes(z: NDArray[Any], places: Sequence[Column], declared: int) -> NDArray[Any]:
    """A scanner that follows the tissue gives each tile of one plane a height of its own."""
    if (distinct := len(np.unique(z))) <= max(1, declared):
        return z
    order = np.lexsort((z, *places))
    moved = np.diff(np.stack(places)[:, order], prepend=np.iinfo(np.int32).min - 2).any(axis=0)
    steps = np.cumsum(np.diff(z[order], prepend=0) != 0)
    rank = np.empty_like(order)
    rank[order] = steps - steps[moved][np.cumsum(moved) - 1]
    if distinct == rank.max() + 1:
        return z
    tiles = np.bincount(rank)
    if tiles.min() != tiles.max():
        raise UnreadableError("the heights of its frames do not form focal planes")
    return np.asarray((np.bincount(rank, z) / tiles)[rank])


def _positions(parts: Sequence[Instance], tag: int) -> Column:
    found = _per_frame(parts, tag)
    if set(map(len, found)) != {4}:
        raise UnreadableError("the positions of its frames are missing or damaged")
    return np.frombuffer(b"".join(found), f"{parts[0].byte_order}i4").astype(np.int64)


def _per_frame(parts: Sequence[Instance], tag: int) -> list[bytes]:
    """An attribute's value for every frame, or nothing if it cannot tell frames apart."""
    found = [value for part in parts for value in part.groups.values.get(tag, ())]
    if len(found) == (count := sum(part.count for part in parts)):
        return found
    if tag in (header.ROW, header.COLUMN) or len(set(found)) > 1:
        raise UnreadableError(f"it has {count} frames, and gives the places of {len(found)}")
    return []


def _paths(instance: Instance) -> list[str]:
    name = "OpticalPathIdentifier"
    if shared := values.string(instance.shared("OpticalPathIdentificationSequence"), name):
        return [shared]
    if len(per_frame := set(instance.groups.values.get(header.OPTICAL_PATH, ()))) == 1:
        return [*map(_text, per_frame)]
    paths = values.items(instance.dataset, "OpticalPathSequence")
    names = [values.string(path, name) for path in paths]
    if names and len(set(names)) == len(names):
        return names
    count = len(names) or instance.integer("NumberOfOpticalPaths")
    return [str(n + 1) for n in range(max(1, min(count, instance.count)))]


def _lowest_z(instance: Instance) -> float:
    name = "ZOffsetInSlideCoordinateSystem"
    places = (
        *map(_text, instance.groups.values.get(header.Z_OFFSET, [])[:1]),
        values.string(instance.shared("PlanePositionSlideSequence"), name),
        values.string(values.item(instance.dataset, "TotalPixelMatrixOriginSequence"), name),
    )
    return next(filter(None, map(text.number, places)), 0.0)


def _text(value: bytes) -> str:
    return text.decode(value).strip("\0 ")
