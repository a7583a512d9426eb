"""An image or an overlay, as the grids of tiles that the browser chooses from."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_number
from gpuarrays.slide import Slide
from gpuarrays.slide.dataarrays import are_dataarrays, from_dataarrays, require_same_place
from gpuarrays.slide.grids import planes_under, spanned
from gpuarrays.slide.preview.colours import shown
from gpuarrays.viewer.cached_levels import Kept
from gpuarrays.viewer.cutout import Cutout
from gpuarrays.viewer.image import Image

TILE = 512

_numbers = itertools.count()


class Grid(NamedTuple):
    level: int
    step: int
    """How many of the level's pixels, each way, make one of a tile's."""
    edge: int
    """Of a tile, in its own pixels."""


class Tile(NamedTuple):
    layer: int
    grid: int
    plane: tuple[int, ...]
    channels: tuple[int, ...]
    column: int
    row: int


@dataclass(frozen=True, eq=False)
class Layer:
    image: Image
    cache: Kept
    kind: str
    """How values become colours: "channels", "mask", "labels" or "heat"."""
    downsample: tuple[float, float] = (1, 1)
    """How many pixels of the viewed image one of level 0 spans, as (x, y)."""
    follows: tuple[int | None, ...] = ()
    """For each axis of the stack, which of the viewed image's moves it."""
    thickness: float = 1
    """How many planes of the viewed image, along z, one of level 0 spans."""
    number: int = field(default_factory=lambda: next(_numbers))

    @classmethod
    def of(cls, image: Image) -> Self:
        kind = "labels" if image.discrete and image.dtype.kind in "iu" else "channels"
        return cls(image, Kept(image.levels), kind, follows=tuple(range(len(image.stack))))

    @classmethod
    def over(cls, under: Image, value: Any, downsample: float | None = None) -> Self:
        if are_dataarrays(value):
            value = Slide(own := from_dataarrays(value))
            if downsample is None:
                require_same_place(own, under.axes, under.levels[0].shape, under.calibrations)
        image = Image.of(value, _overlay_axes(under, value))
        shape = image.levels[0].shape
        if len(image.channels) > 1:
            raise ArgumentError(
                f"an overlay has one value for each pixel; pick a channel of {image.axes} {shape}"
            )
        unused, thickness = list(under.stack), 1.0
        if "z" in under.axes and "z" in image.axes:  # It may have the planes of any level.
            z, depth = under.axes.index("z"), shape[image.axes.index("z")]
            alike = [n for n, level in enumerate(under.levels) if level.shape[z] == depth]
            if alike:
                unused = [(a, depth if a == "z" else n) for a, n in unused]
                thickness = under.factors[alike[0]][z]
        if any(axis not in unused and axis[1] > 1 for axis in image.stack):
            raise ArgumentError(_mismatch(under, shape))
        follows: list[int | None] = []
        for axis in image.stack:
            follows.append(index := unused.index(axis) if axis in unused else None)
            if index is not None:
                unused[index] = ("", 0)
        kind = {"b": "mask", "f": "heat"}.get(image.dtype.kind, "labels")
        image = replace(image, discrete=kind != "heat")
        placed = _placed(under, image, downsample)
        return cls(image, Kept(image.levels), kind, placed, tuple(follows), thickness)

    @cached_property
    def grids(self) -> tuple[Grid, ...]:
        """Finest first. The first has tiles of one pixel, for the read-out."""
        grids, zooms = [Grid(0, 1, 1)], self.image.zooms
        # One pixel of a coarse overlay may fill the screen, and a whole tile lie far beyond it.
        halvings = min(math.ceil(math.log2(max(1, *self.downsample))), TILE.bit_length() - 2)
        grids += [Grid(0, 1, TILE >> n) for n in range(halvings, 0, -1)]
        for (level, own), (_, coarser) in itertools.pairwise([*zooms.items(), (0, math.inf)]):
            for step in (2**n for n in itertools.count()):
                grids.append(Grid(level, step, TILE))
                if 3 * step * own > coarser or max(self.image.size(level)) <= step * TILE:
                    break
        return tuple(grids)

    @property
    def wire_dtype(self) -> np.dtype[Any]:
        """One that the browser has arrays of, and that holds the values exactly."""
        dtype = self.image.dtype
        return np.dtype({"?": "u1", "e": "f4"}.get(dtype.char, dtype)).newbyteorder("<")

    def plane_under(self, plane: Sequence[int]) -> list[int]:
        """From the viewed image's indices along the axes of the stack, the layer's own."""
        return [
            int(planes_under(index, 1 / self.thickness, length)) if axis == "z" else index
            for (axis, length), index in zip(self.image.stack, plane, strict=True)
        ]

    def cutout(self, tiles: list[Tile]) -> Cutout:
        """The rectangle round some tiles of one grid, plane and choice of channels."""
        first = tiles[0]
        level, step, edge = self.grids[first.grid]
        rows, columns = (
            range(min(indices) * edge * step, (max(indices) + 1) * edge * step)
            for indices in ([tile.row for tile in tiles], [tile.column for tile in tiles])
        )
        plane = first.plane if self.thickness == 1 else self.plane_under(first.plane)
        cutout = self.image.cutout(level, rows, columns, step, plane, first.channels)
        return replace(cutout, array=self.cache.arrays.get(level, cutout.array))

    def describe(self) -> dict[str, Any]:
        """For the browser."""
        image = self.image
        active = shown(image.channels, rgb=image.rgb)
        return {
            "number": self.number,
            "kind": self.kind,
            "dtype": self.wire_dtype.name,
            "size": image.size(),
            "mpp": image.mpp,
            "rgb": image.rgb,
            "discrete": image.discrete,
            "stack": image.stack,
            "follows": self.follows,
            "grids": [self._describe(grid) for grid in self.grids],
            "channels": [
                {
                    "name": channel.name,
                    "colour": f"#{channel.colour}",
                    "window": channel.window and [*map(float, channel.window)],
                    "active": n in active,
                }
                for n, channel in enumerate(image.channels)
            ],
        }

    def _describe(self, grid: Grid) -> dict[str, Any]:
        pairs = zip(self.downsample, self.image.downsamples[grid.level], strict=True)
        return {
            "edge": grid.edge,
            "pixel": [outer * inner * grid.step for outer, inner in pairs],
            "size": [-(-length // grid.step) for length in self.image.size(grid.level)],
            "exact": grid.level == 0 and grid.step == 1,
        }


def _overlay_axes(under: Image, value: Any) -> str | None:
    """An array has the image's axes, or all but c, or only y and x."""
    if isinstance(value, Slide):
        return None
    first = value[0] if isinstance(value, list | tuple) and value else value
    options = ("yxc", under.axes, under.axes.replace("c", ""), "yx")
    return {len(axes): axes for axes in options}.get(getattr(first, "ndim", 0))


def _placed(under: Image, overlay: Image, downsample: float | None) -> tuple[float, float]:
    pairs, shape = [*zip(under.size(), overlay.size(), strict=True)], overlay.levels[0].shape
    if downsample is not None:
        step = as_number("overlay_downsample", downsample)
        if not all(fine / 2 <= (n + 1) * step and (n - 2) * step < fine for fine, n in pairs):
            raise ArgumentError(f"{_mismatch(under, shape)} at overlay_downsample={downsample}")
        return step, step
    if under.mpp and overlay.mpp:  # They tell even if the two have pixels of different shapes.
        steps = overlay.mpp[0] / under.mpp[0], overlay.mpp[1] / under.mpp[1]
        if all(abs(n * s - fine) < max(s, 1) for (fine, n), s in zip(pairs, steps, strict=True)):
            return steps
    for level, own in enumerate(under.downsamples):  # A volume's may differ in their proportions.
        if under.size(level) == overlay.size():
            return own
    least = max(fine / (n + 2) for fine, n in pairs)
    if any(least * (n - 2) > 1.02 * fine for fine, n in pairs):
        raise ArgumentError(
            f"{_mismatch(under, shape)}: it has other proportions. It has to cover the whole "
            "image; for a value per window, give the stride as overlay_downsample"
        )
    across, down = spanned(under.size(), overlay.size())
    return across, down


def _mismatch(under: Image, shape: tuple[int, ...]) -> str:
    return f"an overlay of {shape} does not suit an image of {under.axes} {under.levels[0].shape}"
