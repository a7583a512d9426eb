"""Stain normalisation after Macenko and others (2009)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpuarrays.color.pipeline import restain
from gpuarrays.color.sample import as_glass, require_enough, sample_tissue
from gpuarrays.color.stages import Stage, affine, clip
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import as_number

_ONE_LEVEL = 1 / 255
"""Added to every value, so that black has a finite density."""
_NEARLY_ALL = 99
_BETA = 0.15
_FADED, _FRESH = 0.75, 2
"""The density of a section's darkest parts."""
_LEAST_ANGLE = math.radians(1)


@dataclass(frozen=True)
class Macenko:
    """How one slide was stained with haematoxylin and eosin.

    Fit it once, and `normalize` any level, crop or patch of that slide alike.

    Attributes
    ----------
    stains
        The optical densities in red, green and blue of haematoxylin, and of eosin.
    maxima
        The 99th percentile of each stain's amount in the tissue.
    background
        Bare glass, from 0 to 1: its red, green and blue, or one number for all. As in the method's
        common form, it is 1 / 255 more than the pixels' value.

    Examples
    --------
    >>> staining = ga.color.Macenko.fit(slide)
    >>> normal = staining.normalize(slide[0], target=ga.color.Macenko.fit(other))
    """

    stains: tuple[tuple[float, ...], ...]
    maxima: tuple[float, ...]
    background: float | tuple[float, ...] = 240 / 255

    def __post_init__(self) -> None:
        shaped = np.shape(self.stains) == (2, 3) and np.shape(self.maxima) == (2,)
        if not (shaped and np.isfinite(self.stains).all() and np.all(np.greater(self.maxima, 0))):
            raise ArgumentError("expected 2 x 3 stains and 2 positive maxima")
        as_glass(self.background)

    @classmethod
    @dataarrays.judged
    def fit(
        cls,
        image: Any,
        *,
        alpha: float = 1,
        beta: float | None = None,
        background: float | Sequence[float] | None = None,
        channel_axis: int = -1,
    ) -> Self:
        """Find the stains of a slide or an RGB array, now, from up to 2 million of its pixels.

        Parameters
        ----------
        image
            A slide, or a dask, CuPy or NumPy array. A large slide is sampled in patches, and
            anything else on a regular grid. Only the pixels that `tissue_mask` finds are used.
        alpha
            The stains are this percentile of the pixels' hues, from either end.
        beta
            Pixels whose density is below this in any channel are left out. By default it is 0.15,
            and less for a faded slide.
        background
            Bare glass, as in the attribute. By default it is measured, and is 240 / 255 if the
            image shows none.
        channel_axis
            The axis of an array that holds red, green and blue. A slide knows its own.
        """
        alpha = as_number("alpha", alpha, 0, 50)
        beta = None if beta is None else as_number("beta", beta)
        given = None if background is None else as_glass(background)
        sample = sample_tissue(image, channel_axis)
        glass = ((255 * sample.glass + 1) / 255).clip(max=1) if given is None else given
        density = -np.log((sample.pixels.clip(0) + _ONE_LEVEL) / glass)
        if beta is None:
            strength = float(np.percentile(density.max(axis=1), _NEARLY_ALL))
            beta = _BETA if strength > _FADED else _BETA * strength / _FRESH
        density = density[density.min(axis=1) >= beta]
        require_enough(density)

        # The plane through the origin that holds the densities, with its first axis among them.
        plane = np.linalg.eigh(density.T @ density).eigenvectors.T[:0:-1]
        plane[0] *= np.sign(plane[0].sum())
        along, across = plane @ density.T
        angles = np.percentile(np.arctan2(across, along), [alpha, 100 - alpha])
        if np.ptp(angles) < _LEAST_ANGLE:
            raise ArgumentError("the image shows one hue only, so two stains cannot be told apart")
        stains = np.column_stack([np.cos(angles), np.sin(angles)]) @ plane
        stains = stains[np.argsort(-stains[:, 0])]  # Haematoxylin absorbs more of the red.
        maxima = np.percentile(density @ np.linalg.pinv(stains), _NEARLY_ALL, axis=0)
        return cls(
            tuple(map(tuple, stains.tolist())), tuple(maxima.tolist()), tuple(glass.tolist())
        )

    @dataarrays.restained
    def normalize(self, image: Any, target: Self | None = None, *, channel_axis: int = -1) -> Any:
        """Restain an RGB array as `target` is stained. It keeps its dtype, and stays lazy.

        Glass, and whatever is brighter, becomes colourless and as bright as the target's glass.

        Parameters
        ----------
        image
            A dask, CuPy or NumPy array from the slide that was fitted. Floats run from 0 to 1, and
            integers over their whole range, so 12-bit values in uint16 are refused.
        target
            The fit of the slide to match. By default it is the reference staining that
            implementations of this method commonly use.
        channel_axis
            The axis that holds red, green and blue.
        """
        goal = _REFERENCE if target is None else target
        if not isinstance(goal, Macenko):
            raise ArgumentError(f"target must be a Macenko.fit(), not {type(target).__name__}")
        amounts = np.linalg.pinv(self.stains) * np.divide(goal.maxima, self.maxima)
        glass, new = as_glass(self.background), float(np.mean(goal.background))
        stages: list[Stage] = [
            clip(0),
            affine(1 / glass, _ONE_LEVEL / glass),
            clip(0, 1),  # Or brighter glass would come out coloured.
            np.log,
            affine((amounts @ goal.stains).T),
            np.exp,
            affine(new, -_ONE_LEVEL),
        ]
        return restain(image, stages, channel_axis, glass - _ONE_LEVEL, new - _ONE_LEVEL)


_REFERENCE = Macenko(((0.5626, 0.7201, 0.4062), (0.2159, 0.8012, 0.5581)), (1.9705, 1.0308))
