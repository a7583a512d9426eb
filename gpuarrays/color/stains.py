"""Colour deconvolution, after Ruifrok and Johnston (2001)."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuarrays.color.pipeline import convert
from gpuarrays.color.stages import Stage, affine, clip
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import small_array

rgb_from_hed = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
"""The optical densities of haematoxylin, eosin and DAB, one to a row."""
hed_from_rgb = np.linalg.inv(rgb_from_hed)
rgb_from_hed.flags.writeable = hed_from_rgb.flags.writeable = False

_DARKEST = 1e-6
"""The transmittance that scikit-image gives a density of 1."""


def separate_stains(
    rgb: Any, conv_matrix: Any, *, channel_axis: int = -1, dtype: DTypeLike | None = None
) -> Any:
    """The amount of each of three stains, as `skimage.color.separate_stains`.

    `conv_matrix` is 3 x 3, such as `hed_from_rgb` or any of scikit-image's ``*_from_rgb``.
    """
    unmix = affine(_as_matrix(conv_matrix).T / math.log(_DARKEST))
    return convert(rgb, [clip(_DARKEST), Stage("log"), unmix, clip(0)], channel_axis, dtype)


def combine_stains(
    stains: Any, conv_matrix: Any, *, channel_axis: int = -1, dtype: DTypeLike | None = None
) -> Any:
    """RGB from 0 to 1, as `skimage.color.combine_stains`, given a matrix like `rgb_from_hed`."""
    mix = affine(_as_matrix(conv_matrix).T * math.log(_DARKEST))
    return convert(stains, [mix, Stage("exp"), clip(0, 1)], channel_axis, dtype, is_rgb=False)


def rgb2hed(rgb: Any, *, channel_axis: int = -1, dtype: DTypeLike | None = None) -> Any:
    """Haematoxylin, eosin and DAB, as `skimage.color.rgb2hed`.

    Examples
    --------
    >>> haematoxylin = ga.color.rgb2hed(slide[0], dtype="float32")[..., 0]
    """
    return separate_stains(rgb, hed_from_rgb, channel_axis=channel_axis, dtype=dtype)


def hed2rgb(hed: Any, *, channel_axis: int = -1, dtype: DTypeLike | None = None) -> Any:
    """The inverse of `rgb2hed`, as `skimage.color.hed2rgb`."""
    return combine_stains(hed, rgb_from_hed, channel_axis=channel_axis, dtype=dtype)


def _as_matrix(values: Any) -> NDArray[np.float64]:
    matrix = small_array("conv_matrix", values)
    if matrix.shape != (3, 3) or matrix.dtype.kind == "c" or not np.isfinite(matrix).all():
        raise ArgumentError(f"conv_matrix must be 3 x 3 finite real numbers, not {matrix!r}")
    return matrix.astype(float)
