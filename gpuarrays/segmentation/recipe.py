"""The steps that find the nuclei in one window of an image.

Lengths are in diameters. Nothing uses a statistic of the whole image, so a halo is all that a block
needs. Filters add up in double precision and round to single, so that the order of their sums,
which differs between blocks and devices, does not show in the result.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpuarrays import ndimage
from gpuarrays.graph.runs import find_pieces
from gpuarrays.model import Block, Region, along
from gpuarrays.pointwise import deferred, evaluated
from gpuarrays.runtime.arrays import module_of
from gpuarrays.segmentation.flooding import watershed
from gpuarrays.segmentation.sizes import remove_small_objects

_FINE, _COARSE, _NEAR, _ROUNDING = 0.05, 0.15, 0.4, 0.1
"""The sigmas that remove noise, remove texture, gather a nucleus's edges, and smooth distances."""
_LEAST_SIGMA, _TRUNCATE = 0.6, 2.5
"""In pixels, and in sigmas."""
_BACKGROUND, _SPACING = 1.5, 0.3
"""How far to each side the background is sought, and how far a seed is at least from the next."""
_NEAR_SHARE = 0.7
"""That of the nearest edges in an outline's level. The wider area has the rest."""
_SMALLEST = 0.05
"""In square diameters."""
_THICK, _THICKEST = 0.2, 0.45
"""Mean distances from the outline: a greater one is no better, and a greater one is a blot."""
_LONGEST, _MARGIN = 4, 3
"""A longer object is no nucleus. The margin holds the holes and the seeds that shape one."""
_TINY = 1e-30


class Maps(NamedTuple):
    """The score of an object comes from its means of the first four."""

    contrast: Block
    """How far a pixel is above the background."""
    noise: Block
    """How far it is from its smoothed value."""
    wide: Block
    """The contrast at the edges in the wider area, which is about half that of its nuclei."""
    clutter: Block
    """The mean slope in that area."""
    relief: Block
    """The contrast over that of an outline."""


@dataclass(frozen=True)
class Recipe(ABC):
    diameter: tuple[float, float]
    """In pixels, along y and x."""
    sensitivity: float

    reach: ClassVar[int]
    """Of the wider area, to each side."""
    level: ClassVar[float]
    """An outline lies at this share of the contrast that the edges round it have."""
    lowest: ClassVar[float]
    """It never lies below this share of that in the wider area."""
    faintest: ClassVar[float] = 0
    """The least contrast of a nucleus."""
    largest_hole: ClassVar[float]
    """In square diameters."""
    dips: ClassVar[float] = 0
    """How many times a narrow dip, as between two nuclei, is deepened."""
    relief: ClassVar[float] = 0
    """How much brightness counts beside shape, in parting nuclei that touch."""
    weighs_clutter: ClassVar[bool] = False
    """Whether its mean is weighted by the slope itself, so that glass does not lower it."""

    @abstractmethod
    def signal(self, channels: list[Any]) -> tuple[Any, Any]:
        """Doubles in which nuclei are bright, and the noise that they do not show."""

    @abstractmethod
    def score(self, depth: Any, contrast: Any, noise: Any, wide: Any, clutter: Any) -> Any:
        """From each object's means, a number that is above 1 for a nucleus."""

    @property
    def map_halo(self) -> list[int]:
        """How far `maps` looks."""
        blurs = np.sum([self._radii(sigma) for sigma in (_COARSE, _COARSE, _NEAR)], axis=0)
        steps = zip(blurs.tolist(), self._pixels(_BACKGROUND), self._pixels(1), strict=True)
        return [blur + 2 * side + 1 + self.reach * step for blur, side, step in steps]

    @property
    def object_halo(self) -> list[int]:
        """How far the objects that reach into a region, and all that shapes them, may lie."""
        return self._pixels(_LONGEST + _MARGIN)

    def maps(self, pixels: Block, place: Region) -> Maps:
        """For a place in a window, whose last axis holds one channel, or red, green and blue."""
        channels = [deferred(pixels)[..., n] for n in range(pixels.shape[-1])]
        if pixels.dtype.kind == "f":
            channels = [np.where(np.isfinite(each), each, 0) for each in channels]
        signal, unseen = self.signal(channels)
        signal = evaluated(signal)
        fine, coarse = self._blurred(signal, _FINE), self._blurred(signal, _COARSE)
        noise = evaluated((abs(deferred(signal).astype("f4") - fine) + unseen)[place.key])
        del channels, signal, unseen

        # A top-hat. Its dilation is the wider, or the bright side of a blurred step would remain.
        sizes = 2 * np.array(self._pixels(_BACKGROUND)) + 1
        background = ndimage.minimum_filter(coarse, sizes)
        background = ndimage.maximum_filter(background, sizes + 2 * np.array(self._radii(_COARSE)))
        contrast = evaluated(np.maximum(deferred(fine) - background, 0))
        dip = np.maximum(deferred(coarse) - fine, 0)[place.key]
        del background

        # Means that are weighted by the slope give the level of the edges. Glass has no weight.
        slope = _slope(contrast)
        total, slope = (self._blurred(x, _NEAR) for x in (deferred(slope) * contrast, slope))
        widely = partial(_grid_mean, self._pixels(1), self.reach, place)
        clutter = widely(slope)
        wide = evaluated(_ratio(widely(total), clutter))
        if self.weighs_clutter:
            clutter = evaluated(_ratio(widely(evaluated(deferred(slope) * slope)), clutter))
        near, contrast = _ratio(total[place.key], slope[place.key]), contrast[place.key]
        level = self.level * (_NEAR_SHARE * near + (1 - _NEAR_SHARE) * deferred(wide))
        level = reduce(np.maximum, [level, self.lowest * deferred(wide), self.faintest / 2])
        relief = evaluated(_ratio(deferred(contrast) - self.dips * dip, level))
        return Maps(contrast, noise, wide, clutter, relief)

    def objects(self, maps: Maps) -> tuple[Block, Block, Block]:
        """Labels, and for each object the flat position of its seed and whether it is a nucleus."""
        xp, (height, width) = module_of(maps.relief), self.diameter
        largest = self.largest_hole * height * width
        solid = ~remove_small_objects(maps.relief <= 1, max_size=largest)
        sampling = (1, round(height / width, 2))
        depth = ndimage.distance_transform_edt(solid, sampling, max_distance=height, output="f4")
        relief = np.clip(deferred(maps.relief) - 1, 0, 2) * (self.relief * height)
        valleys = self._blurred(-(relief + depth), _ROUNDING)

        floors = ndimage.minimum_filter(valleys, [2 * n + 1 for n in self._pixels(_SPACING)])
        is_seed = evaluated((deferred(valleys) == floors) & solid)
        del floors
        runs, seeds = find_pieces(is_seed, np.ones((3, 3), bool))  # `label`, with first pixels.
        labels = watershed(valleys, runs.paint(xp.arange(len(seeds) + 1, dtype="i4")), mask=solid)
        del valleys, runs, is_seed

        planes, wanted = xp.stack([depth, *maps[:4]]), ["area", "bbox", "intensity_mean"]
        table = ndimage.measure(labels, planes, properties=wanted, channel_axis=0).to_numpy(float)
        return labels, seeds.astype("i8"), xp.asarray(self._are_nuclei(table))

    def _are_nuclei(self, table: Any) -> Any:
        _, area, top, left, bottom, right, depth, contrast, *others = table.T
        height, width = self.diameter
        others = [each + _TINY for each in others]
        score = self.score(np.minimum(depth, _THICK * height), contrast, *others)
        return (
            (score * self.sensitivity > 1)
            & (contrast * self.sensitivity > self.faintest)
            & (depth < _THICKEST * height)
            & (area >= _SMALLEST * height * width)
            & (np.maximum((bottom - top) / height, (right - left) / width) <= _LONGEST)
        )

    def _pixels(self, length: float) -> list[int]:
        return [max(1, round(length * pixels)) for pixels in self.diameter]

    def _radii(self, sigma: float) -> list[int]:
        return [math.ceil(_TRUNCATE * max(sigma * n, _LEAST_SIGMA)) for n in self.diameter]

    def _blurred(self, image: Any, sigma: float) -> Block:
        sigmas = [max(sigma * pixels, _LEAST_SIGMA) for pixels in self.diameter]
        doubles = image if image.dtype == "f8" else evaluated(deferred(image).astype("f8"))
        return ndimage.gaussian_filter(doubles, sigmas, radius=self._radii(sigma), output="f4")


def _ratio(above: Any, below: Any) -> Any:
    return deferred(above) / (deferred(below) + _TINY)


def _slope(image: Block) -> Block:
    padded = deferred(module_of(image).pad(image, 1, "edge"))
    down, across = padded[2:, 1:-1] - padded[:-2, 1:-1], padded[1:-1, 2:] - padded[1:-1, :-2]
    return evaluated(np.sqrt(down * down + across * across))


def _grid_mean(steps: list[int], count: int, place: Region, image: Block) -> Block:
    """The mean of `count` samples to each side. Of a blurred image, that is a cheap wide filter."""
    xp, shape = module_of(image), image.shape
    outside = zip(place, steps, shape, strict=True)
    margins = [(max(0, count * k - s.start), max(0, s.stop + count * k - n)) for s, k, n in outside]
    image = xp.pad(image, margins) if np.any(margins) else image
    for axis, (step, span, (before, _)) in enumerate(zip(steps, place, margins, strict=True)):
        starts = [before + span.start + n * step for n in range(-count, count + 1)]
        samples = (deferred(image)[along(axis, slice(n, n + len(span)))] for n in starts)
        places = np.add.outer(np.arange(span.start, span.stop), np.arange(-count, count + 1) * step)
        inside = ((places >= 0) & (places < shape[axis])).sum(axis=1, dtype="f4")
        image = evaluated(reduce(np.add, samples) / xp.asarray(np.expand_dims(inside, 1 - axis)))
    return image
