"""All the frames of one level, from however many instances hold them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gpuarrays.formats import text
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.dicom.frames import Frames, locate_frames
from gpuarrays.formats.dicom.instance import Instance, Pixels, blamed
from gpuarrays.formats.dicom.placement import Placement, place
from gpuarrays.model.tiles import Column

_Z_DECIMALS = 6


@dataclass(frozen=True, eq=False)
class Mosaic:
    instances: Sequence[Instance]
    size: tuple[int, int]
    paths: Sequence[str]
    """The identifiers of the optical paths."""
    heights: NDArray[np.float64]
    """Those of the focal planes, rising. They are in micrometres if `measured`."""
    measured: bool
    frames: Frames
    file: Column
    """For each frame, which of the instances holds it."""
    plane: Column
    """It counts through the focal planes of each optical path in turn."""
    top: Column
    left: Column
    has_rivals: bool
    """Whether an instance was left out for showing the same place, and is no mere copy."""

    @property
    def pixels(self) -> Pixels:
        return self.instances[0].pixels

    @property
    def is_uneven(self) -> bool:
        """Whether the focal planes are known to lie at different distances from each other."""
        steps = np.diff(self.heights)
        return self.measured and len(steps) > 1 and not np.allclose(steps, steps.mean(), rtol=0.01)

    def in_order_of(self, paths: Sequence[str]) -> "Mosaic":
        """With the same optical paths, in another order."""
        path, plane = np.divmod(self.plane, len(self.heights))
        path = np.array([paths.index(name) for name in self.paths])[path]
        return replace(self, paths=paths, plane=path * len(self.heights) + plane)


def assemble(files: Files, instances: Sequence[Instance]) -> Mosaic:
    """From instances of one size. Of those that show the same, the first counts."""
    offered = {each.string("SOPInstanceUID") for each in instances}
    placements = sorted(_without_repeats(_placements(files, instances)), key=_channel_order)
    instances = [part for each in placements for part in each.parts]
    if len({part.pixels for part in instances}) > 1:
        raise UnreadableError("the files of one level differ in their frames' size or encoding")
    paths = list(dict.fromkeys(name for each in placements for name in each.paths))
    path = np.concatenate([np.take([*map(paths.index, p.paths)], p.path) for p in placements])
    heights, plane = _focal_planes(np.concatenate([each.z for each in placements]), path)
    located = [locate_frames(files, part) for part in instances]
    return Mosaic(
        instances=instances,
        size=instances[0].size,
        paths=paths,
        heights=heights,
        measured=all(each.measured for each in placements),
        frames=Frames(
            np.concatenate([each.offsets for each in located]),
            np.concatenate([each.lengths for each in located]),
            any(each.fragmented for each in located),
        ),
        file=np.repeat(np.arange(len(instances)), [part.count for part in instances]),
        plane=path * len(heights) + plane,
        top=np.concatenate([each.top for each in placements]),
        left=np.concatenate([each.left for each in placements]),
        has_rivals=offered != {each.string("SOPInstanceUID") for each in instances},
    )


def _placements(files: Files, instances: Sequence[Instance]) -> list[Placement]:
    wholes: dict[str, dict[object, Instance]] = {}
    for each in instances:
        parts = wholes.setdefault(each.string("ConcatenationUID") or each.file.path, {})
        place_in_whole = ("ConcatenationFrameOffsetNumber", "InConcatenationNumber")
        parts.setdefault(tuple(map(each.integer, place_in_whole)), each)
    placements = []
    for first, *others in (parts.values() for parts in wholes.values()):
        with blamed(files, first.file):
            placements.append(place([first, *others]))
    return placements


def _without_repeats(placements: list[Placement]) -> list[Placement]:
    """Leave out copies, and other encodings of the same picture."""
    kept: list[Placement] = []
    for each in placements:
        if not any(other.covers(each) for other in kept):
            kept.append(each)
    return kept


def _channel_order(placement: Placement) -> tuple[float, int, str]:
    name, number = placement.paths[0], text.number(placement.paths[0])
    return (
        math.inf if number is None else number,
        placement.parts[0].integer("InstanceNumber"),
        name,
    )


def _focal_planes(z: NDArray[np.float64], path: Column) -> tuple[NDArray[np.float64], Column]:
    """The heights of the planes, and the plane of each frame."""
    z = z.round(_Z_DECIMALS)
    order = np.argsort(path, kind="stable")
    by_path = np.split(order, np.flatnonzero(np.diff(path[order])) + 1)
    own = [np.unique(z[frames], return_inverse=True) for frames in by_path]
    if len({len(heights) for heights, _ in own}) > 1:
        return np.unique(z, return_inverse=True)
    # Each colour comes into focus at a height of its own.
    plane = np.empty_like(path)
    plane[order] = np.concatenate([planes for _, planes in own])
    return own[0][0], plane
