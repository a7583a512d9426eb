"""The levels of a slide that are computed: from a user's arrays, or by resampling another's."""

import itertools
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_array
from gpuarrays.graph.find_source import planned_device
from gpuarrays.graph.masks import is_scaled
from gpuarrays.model import Description, Device
from gpuarrays.model.axes import channel_count
from gpuarrays.ndimage.resample import rescale
from gpuarrays.runtime.arrays import device_of
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.slide.computed import FromArray
from gpuarrays.slide.grids import Factors, level_for, regridded, spanned
from gpuarrays.slide.metadata import Corrections, Metadata
from gpuarrays.slide.stored import Stored
from gpuarrays.workers.local import current_client

_NEXT_LEVEL = 1.4
"""A stored level joins a resampled slide's pyramid if it is at least this much coarser."""


@dataclass(eq=False)
class Derived(Metadata):
    arrays: Sequence[Any]
    """dask, CuPy or NumPy arrays, finest first."""
    axes: str
    description: Description
    factors: Sequence[Factors]
    background: float = 0
    original: Stored | None = None
    """The slide that was opened, which has the same extent."""
    is_named_by_user: bool = True

    def __post_init__(self) -> None:
        base, (y, x) = self.arrays[0], self.plane
        self.path, self.dtype = self.original.path if self.original else "", base.dtype
        self.shapes = [array.shape for array in self.arrays]
        self.downsamples = tuple((each[y] + each[x]) / 2 for each in self.factors)
        self.device: Device = (
            planned_device(base) if isinstance(base, da.Array) else device_of(base)
        )

    def array(self, level: int) -> Any:
        return self.arrays[level]

    def pixels(self, level: int) -> FromArray:
        return self._pixels[level]

    @cached_property
    def _pixels(self) -> list[FromArray]:
        device = "cpu" if current_client() and why_no_gpu() else self.device
        common = self.dtype, device, self.background
        return [FromArray(self.axes, array.shape, *common, array) for array in self.arrays]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pixels"}


Pyramid = Stored | Derived


def with_pixels(under: Pyramid, pixels: Any, given: Corrections) -> Derived:
    """`pixels` is an array or a list of levels, over the same extent as `under`."""
    is_list = isinstance(pixels, list | tuple) and all(hasattr(each, "shape") for each in pixels)
    arrays = [*map(as_array, pixels if is_list else [pixels])]
    if len({(array.ndim, array.dtype) for array in arrays}) != 1:
        raise ArgumentError("the levels must be one or more arrays with the same axes and dtype")
    base = arrays[0]
    axes = given.axes or _axes_of(under, base.shape)
    factors = [_factors(under, axes, array.shape) for array in arrays]
    counts = {channel_count(axes, array.shape) for array in arrays}
    if len(counts) > 1 or any(a.size <= b.size for a, b in itertools.pairwise(arrays)):
        shapes = reprlib.repr([array.shape for array in arrays])
        raise ArgumentError(
            f"a list holds levels with the same channels, finest first, not {shapes}"
        )
    known = under.description
    same_channels = counts == {channel_count(under.axes, under.shapes[0])}
    same_values = same_channels and base.dtype == under.dtype
    channels = known.channels if same_channels else ()
    if not same_values:
        channels = tuple(replace(each, window=None, limits=None) for each in channels)
    is_integer = base.dtype.kind in "iu"
    description = replace(
        _on_grid(known, axes, factors[0]),
        channels=channels,
        icc_profile=None,
        label=known.label if is_integer and same_channels else None,
        discrete=known.discrete and is_integer,
    )
    return Derived(
        arrays,
        axes,
        given.applied(description, axes, base.shape),
        [tuple(np.divide(each, factors[0]).tolist()) for each in factors],
        under.background if same_values else 0,
        under.original,
        under.is_named_by_user or bool(given.channel_names),
    )


def scale_over(under: Pyramid, other: Pyramid, level: int) -> tuple[float, ...]:
    """The pixels of level 0, along z, y and x, that one of another slide over its extent spans."""
    factors = dict(zip(other.axes, _factors(under, other.axes, other.shapes[0]), strict=True))
    own = other.depth(level)[1], *other.scale(level)
    return tuple(factors.get(axis, 1) * factor for axis, factor in zip("zyx", own, strict=True))


def resampled(under: Pyramid, steps: dict[str, float]) -> Derived:
    """With these micrometres between samples. The coarser levels of `under` follow."""
    axes, spacing, base = under.axes, under.description.spacing, under.shapes[0]
    if unknown := sorted(steps.keys() - spacing.keys()):
        raise ArgumentError(
            f"{under.name} does not state its step along {unknown[0]}; give it with ga.open(mpp=)"
        )
    wanted = tuple(steps[axis] / spacing[axis] if axis in steps else 1 for axis in axes)
    shape = tuple(max(1, round(n / factor)) for n, factor in zip(base, wanted, strict=True))
    ratios = [tuple(np.divide(each, wanted).tolist()) for each in under.factors]
    # Along an axis that is enlarged, no level does better than the finest.
    level = level_for(max(np.divide(each, np.maximum(ratios[0], 1))) for each in ratios)
    array = under.array(level)
    # A step that moves no sample by a whole one is the level's own, as far as its size can tell.
    per_axis = zip(ratios[level], shape, array.shape, strict=True)
    by = tuple(
        1 if n == own and abs(1 / ratio - 1) * n < 1 else 1 / ratio for ratio, n, own in per_axis
    )
    if {*by} != {1}:
        array = rescale(array, shape, by, discrete=under.is_discrete)
    coarser = [
        n for n, each in enumerate(ratios) if min(each[a] for a in under.plane) >= _NEXT_LEVEL
    ]
    return Derived(
        [array, *map(under.array, coarser)],
        axes,
        _on_grid(under.description, axes, wanted).with_steps(steps),
        [(1.0,) * len(axes), *(ratios[n] for n in coarser)],
        under.background,
        under.original,
        under.is_named_by_user,
    )


def _on_grid(description: Description, axes: str, factors: Factors) -> Description:
    kept = {axis.upper() for axis, factor in zip(axes, factors, strict=True) if factor == 1}
    gone = {f"default{axis}" for axis in "TZ" if axis not in kept}
    first_view = {key: value for key, value in description.first_view.items() if key not in gone}
    calibrations = regridded(description.calibrations, axes, factors)
    return replace(description, calibrations=calibrations, first_view=first_view)


def _axes_of(under: Pyramid, shape: tuple[int, ...]) -> str:
    """The slide's axes in their order, less those that the array lacks, or with a new c."""
    own = under.axes
    orders = [own] if "c" in own else [own, f"{own}c", f"c{own}"]
    kept = ("".join(each) for order in orders for each in itertools.combinations(order, len(shape)))
    changes: dict[str, tuple[int, int]] = {}
    problem = ArgumentError(f"an array of {shape} has no axes y and x of {own!r}; give axes=")
    levels = [dict(zip(own, each, strict=True)) for each in under.shapes]
    for axes in sorted({each for each in kept if {*"yx"} <= {*each}}, key=lambda a: a == own):
        try:
            _factors(under, axes, shape)
        except ArgumentError as error:
            problem = error
            continue
        others = [(a, n) for a, n in zip(axes, shape, strict=True) if a not in "yx"]
        size = shape[axes.index("y")], shape[axes.index("x")]
        alike = [each for each in levels if (each["y"], each["x"]) == size] or levels[:1]
        differing = (sum(lengths.get(axis) != n for axis, n in others) for lengths in alike)
        changes[axes] = axes != own, min(differing)
    best = [axes for axes, count in changes.items() if count == min(changes.values())]
    if len(best) > 1:
        options = " or ".join(map(repr, sorted(best)))
        raise ArgumentError(f"an array of {shape} may have the axes {options}; give axes=")
    if not best:
        raise problem
    return best[0]


def _factors(under: Pyramid, axes: str, shape: tuple[int, ...]) -> Factors:
    """How many samples of the slide's level 0 one of an array's spans."""
    if len(axes) != len(shape) or not all(shape):
        raise ArgumentError(f"expected pixels along the axes {axes!r}, not the shape {shape}")
    own, base = under.axes, under.shapes[0]
    if axes == own and shape in under.shapes:
        return under.factors[under.shapes.index(shape)]
    lengths, given = dict(zip(own, base, strict=True)), dict(zip(axes, shape, strict=True))
    found = {}
    if "z" in given and "z" in own:
        depths = dict(map(under.depth, reversed(range(len(under.shapes)))))
        found["z"] = depths.get(given["z"], lengths["z"] / given["z"])
    sizes = [tuple(each[n] for n in under.plane) for each in under.shapes]
    problem = f"an array of {axes} {shape} cannot cover the extent of {under.name}, {own} {base}"
    if (size := (given["y"], given["x"])) in sizes:
        found |= zip("yx", (under.factors[sizes.index(size)][n] for n in under.plane), strict=True)
    elif any(
        is_scaled(np.multiply(sizes[0], pixel), size) for pixel in (1, (under.mpp or (1, 1))[::-1])
    ):
        found |= zip("yx", spanned(sizes[0], size, guesses=False), strict=True)
    else:
        raise ArgumentError(
            f"{problem}: it has other proportions, as a crop would, or else needs axes="
        )
    for axis in {*axes} & {*own} - {*"czyx"}:
        ours = (n for letter, n in zip(own, base, strict=True) if letter == axis)
        if not all(n in ours for letter, n in zip(axes, shape, strict=True) if letter == axis):
            raise ArgumentError(f"{problem}: it differs along {axis}")
    return tuple(found.get(axis, 1.0) for axis in axes)
