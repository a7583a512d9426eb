"""Colour normalisation after Reinhard and others (2001), in CIELAB."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpuarrays.color.glass import USUAL_GLASS
from gpuarrays.color.pipeline import restain
from gpuarrays.color.sample import as_glass, sample_tissue
from gpuarrays.color.spaces import from_lab, rgb2lab, to_lab
from gpuarrays.color.stages import affine
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays

_LEAST_STD = 1e-6


@dataclass(frozen=True)
class Reinhard:
    """The colours of one slide's tissue.

    Fit it once, and `normalize` any level, crop or patch of that slide alike.

    Attributes
    ----------
    mean, std
        The tissue's mean and standard deviation in each of CIELAB's L, a and b.
    background
        The red, green and blue of bare glass, from 0 to 1.

    Examples
    --------
    >>> colours = ga.color.Reinhard.fit(slide)
    >>> normal = colours.normalize(slide[0], target=ga.color.Reinhard.fit(other))
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    background: tuple[float, ...] = (USUAL_GLASS,) * 3

    def __post_init__(self) -> None:
        shaped = np.shape(self.mean) == np.shape(self.std) == (3,)
        if not (shaped and np.isfinite([self.mean, self.std]).all()):
            raise ArgumentError("expected a finite mean and std for each of L, a and b")
        if min(self.std) < _LEAST_STD:
            raise ArgumentError(f"the colours have to vary, but their std is {self.std}")
        as_glass(self.background)

    @classmethod
    @dataarrays.judged
    def fit(cls, image: Any, *, channel_axis: int = -1) -> Self:
        """Measure the tissue of a slide or an RGB array, now, from up to 2 million of its pixels.

        Parameters
        ----------
        image
            A slide, or a dask, CuPy or NumPy array. It is sampled as in `Macenko.fit`.
        channel_axis
            The axis of an array that holds red, green and blue. A slide knows its own.
        """
        sample = sample_tissue(image, channel_axis)
        lab = rgb2lab(sample.pixels)
        return cls(*(tuple(row.tolist()) for row in (lab.mean(0), lab.std(0), sample.glass)))

    @dataarrays.restained
    def normalize(self, image: Any, target: Self, *, channel_axis: int = -1) -> Any:
        """Give an RGB array the colours of `target`. It keeps its dtype, and stays lazy.

        Glass, and whatever is brighter, becomes colourless and as bright as the target's glass. The
        published method would tint it along with the tissue.

        Parameters
        ----------
        image
            A dask, CuPy or NumPy array from the slide that was fitted. Floats run from 0 to 1, and
            integers over their whole range, so 12-bit values in uint16 are refused.
        target
            The fit of the slide to match.
        channel_axis
            The axis that holds red, green and blue.
        """
        if not isinstance(target, Reinhard):
            raise ArgumentError(f"target must be a Reinhard.fit(), not {type(target).__name__}")
        gain = np.divide(target.std, self.std)
        match = affine(gain, target.mean - gain * self.mean)
        stages, new = [*to_lab(), match, *from_lab()], float(np.mean(target.background))
        return restain(image, stages, channel_axis, as_glass(self.background), new)
