"""Colour normalisation after Reinhard and others (2001), in CIELAB."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpuarrays.color.pipeline import recolour
from gpuarrays.color.sample import tissue_pixels
from gpuarrays.color.spaces import from_lab, rgb2lab, to_lab
from gpuarrays.color.stages import affine
from gpuarrays.errors import ArgumentError

_LEAST_STD = 1e-6


@dataclass(frozen=True)
class Reinhard:
    """The colours of one slide's tissue.

    Fit it once, and `normalize` any level, crop or patch of that slide alike.

    Attributes
    ----------
    mean, std
        Those of L, a and b.

    Examples
    --------
    >>> colours = ga.color.Reinhard.fit(slide)
    >>> normal = colours.normalize(slide[0], target=ga.color.Reinhard.fit(other))
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        shaped = np.shape(self.mean) == np.shape(self.std) == (3,)
        if not (shaped and np.isfinite([self.mean, self.std]).all()):
            raise ArgumentError("expected a finite mean and std for each of L, a and b")
        if min(self.std) < _LEAST_STD:
            raise ArgumentError(f"the colours have to vary, but their std is {self.std}")

    @classmethod
    def fit(cls, image: Any, *, channel_axis: int = -1) -> Self:
        """Measure the tissue of a slide or an RGB array, now, sampled as `Macenko.fit` does."""
        lab = rgb2lab(tissue_pixels(image, channel_axis))
        return cls(tuple(lab.mean(axis=0).tolist()), tuple(lab.std(axis=0).tolist()))

    def normalize(self, image: Any, target: Self, *, channel_axis: int = -1) -> Any:
        """Give an RGB array the colours of `target`. It keeps its dtype, and stays lazy.

        Floats are from 0 to 1. Glass moves along with the tissue, and can come out strongly
        tinted, so take `tissue_mask` from the original.
        """
        if not isinstance(target, Reinhard):
            raise ArgumentError(f"target must be a Reinhard.fit(), not {type(target).__name__}")
        gain = np.divide(target.std, self.std)
        match = affine(gain, target.mean - gain * self.mean)
        return recolour(image, [*to_lab(), match, *from_lab()], channel_axis)
