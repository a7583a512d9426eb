"""What a user passes to be looked at, as levels with axes, a pixel size and channels."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from string import ascii_letters
from typing import Any, Self

import dask.array as da
import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Source
from gpuarrays.graph.arguments import as_real_array
from gpuarrays.graph.find_source import source_of
from gpuarrays.graph.views import Pick
from gpuarrays.model import Calibration, Channel, Description
from gpuarrays.model.axes import channel_count, guess_axes
from gpuarrays.slide.arguments import as_letters, as_steps
from gpuarrays.slide.dataarrays import grid_of
from gpuarrays.slide.grids import Factors, level_factors, planes_under
from gpuarrays.slide.preview.colours import completed
from gpuarrays.slide.slide import Slide, as_slide, description_of, pyramid_of
from gpuarrays.viewer.cutout import Cutout


@dataclass(frozen=True, eq=False)
class Image:
    levels: tuple[Any, ...]
    """dask, CuPy or NumPy arrays, finest first."""
    axes: str
    factors: tuple[Factors, ...]
    mpp: tuple[float, float] | None
    channels: tuple[Channel, ...]
    """At least one, each with a name and a colour. A window of None is to be found from pixels."""
    rgb: bool
    """Whether the first three channels are red, green and blue, and so share their window."""
    discrete: bool
    """Whether the values are a mask or labels, which are picked and never averaged."""
    calibrations: Mapping[str, Calibration]
    """Where level 0 lies, as far as that is known."""

    @classmethod
    def of(cls, value: Any, axes: str | None = None, mpp: Any = None) -> Self:
        """From a slide, an array, or a list of levels. Nothing is computed."""
        levels, known = _as_levels(value := as_slide(value)), Description()
        if isinstance(value, Slide):
            known = description_of(value)
            if axes is not None and str(axes).find("c") != value.axes.find("c"):
                known = replace(known, channels=())
            axes = value.axes if axes is None else axes
        base = levels[0]
        axes = as_letters(
            guess_axes(base.shape) if axes is None else axes, ascii_letters, base.ndim
        )
        sizes = [_size(level, axes) for level in levels]
        count = channel_count(axes, base.shape)
        if any(channel_count(axes, level.shape) != count for level in levels):
            raise ArgumentError(f"the levels differ in their channels: {_shapes(levels)}")
        if any(math.prod(a) < math.prod(b) for a, b in pairwise(sizes)):
            raise ArgumentError(f"give the finest level first, not {_shapes(levels)}")
        if isinstance(value, Slide):
            factors = pyramid_of(value).factors
        else:
            factors = [level_factors(axes, base.shape, level.shape) for level in levels]
        channels, rgb = completed(known.channels, count, base.dtype, axes)
        discrete = known.label is not None or base.dtype == bool
        known = known.with_steps({} if mpp is None else as_steps(mpp))
        placed = grid_of(known) if isinstance(value, Slide) else known.calibrations
        return cls(levels, axes, tuple(factors), known.mpp, channels, rgb, discrete, placed)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.levels[0].dtype
        return dtype

    @property
    def downsamples(self) -> list[tuple[float, float]]:
        """For each level, how many pixels of level 0 one of its own spans, as (x, y)."""
        return [(each[self.axes.index("x")], each[self.axes.index("y")]) for each in self.factors]

    @property
    def zooms(self) -> dict[int, float]:
        """The downsample of each level that is worth drawing.

        One that is no coarser in y and x than the level before it would only blur along z.
        """
        factors = [min(pair) for pair in self.downsamples]
        return {n: own for n, own in enumerate(factors) if not n or own > factors[n - 1]}

    @property
    def stack(self) -> tuple[tuple[str, int], ...]:
        """The letter and the length of each axis other than y, x and c."""
        pairs = zip(self.axes, self.levels[0].shape, strict=True)
        return tuple((axis, length) for axis, length in pairs if axis not in "yxc")

    def size(self, level: int = 0) -> tuple[int, int]:
        """(width, height)."""
        return _size(self.levels[level], self.axes)

    def level_for(self, downsample: float) -> tuple[int, int]:
        """The coarsest level, and the largest step in it, that are at least this fine."""
        level = max(n for n, own in self.zooms.items() if not n or own <= 1.01 * downsample)
        return level, max(1, int(1.01 * downsample / self.zooms[level]))

    def cutout(
        self,
        level: int,
        rows: range,
        columns: range,
        step: int = 1,
        plane: Sequence[int] | None = None,
        channels: Sequence[int] | None = None,
    ) -> Cutout:
        """A rectangle in a level's own pixels, cut off at its edges, to be shrunk `step` times.

        `plane` has an index of level 0 for each axis of `stack`; by default 0.
        """
        array, (width, height) = self.levels[level], self.size(level)
        plane = [0] * len(self.stack) if plane is None else plane
        picked = tuple(range(len(self.channels)) if channels is None else channels)
        limits = [*(length for _, length in self.stack), *[len(self.channels)] * len(picked)]
        if len(plane) != len(self.stack) or not all(
            0 <= index < limit for index, limit in zip((*plane, *picked), limits, strict=True)
        ):
            raise ArgumentError(f"{self.axes} {array.shape} has no plane {plane} of {picked}")
        spans: dict[str, Pick] = {
            "y": range(max(rows.start, 0), min(rows.stop, height)),
            "x": range(max(columns.start, 0), min(columns.stop, width)),
            "c": picked,
        }
        if not all(spans.values()):
            raise ArgumentError(f"the region holds none of the {width} x {height} pixels")
        indices = iter(plane)
        picks = tuple(
            spans[axis] if axis in spans else int(planes_under(next(indices), 1 / factor, length))
            for axis, length, factor in zip(
                self.axes, array.shape, self.factors[level], strict=True
            )
        )
        kept = "".join(axis for axis in self.axes if axis in spans)
        return Cutout(array, self._sources[level], picks, kept, step, self.discrete)

    @cached_property
    def _sources(self) -> list[Source | None]:
        return [source_of(level) if isinstance(level, da.Array) else None for level in self.levels]


def _as_levels(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Slide):
        return tuple(map(as_real_array, map(pyramid_of(value).array, range(len(value)))))
    listed = isinstance(value, list | tuple) and all(hasattr(v, "shape") for v in value)
    levels = tuple(map(as_real_array, value if listed else [value]))
    if not levels or any(not level.size or level.ndim < 2 for level in levels):
        raise ArgumentError(f"expected pixels in two dimensions or more, not {_shapes(levels)}")
    if len({(level.ndim, level.dtype) for level in levels}) > 1:
        found = reprlib.repr([f"{level.shape} {level.dtype}" for level in levels])
        raise ArgumentError(f"the levels must have the same axes and dtype, not {found}")
    if any(a.shape == b.shape for a, b in pairwise(levels)):
        raise ArgumentError(
            f"a list holds levels, each smaller than the last, not {_shapes(levels)}; "
            "stack channels or planes into one array"
        )
    return levels


def _shapes(levels: Sequence[Any]) -> str:
    """The first few. A loop over an array, in place of its levels, gives thousands."""
    return reprlib.repr([level.shape for level in levels])


def _size(level: Any, axes: str) -> tuple[int, int]:
    return int(level.shape[axes.index("x")]), int(level.shape[axes.index("y")])
