"""Colour deconvolution, after Ruifrok and Johnston (2001)."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays.color.pipeline import convert
from gpuarrays.color.spaces import PARAMETERS
from gpuarrays.color.stages import affine, clip
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays, small_array
from gpuarrays.model.layout import RGB_NAMES

rgb_from_hed = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
"""The optical densities of haematoxylin, eosin and DAB, one to a row."""
hed_from_rgb = np.linalg.inv(rgb_from_hed)
"""The inverse of `rgb_from_hed`, which separates those stains."""
rgb_from_hed.flags.writeable = hed_from_rgb.flags.writeable = False

_documented = shared_parameters(
    PARAMETERS,
    """
stains
    A dask, CuPy or NumPy array with the amounts of three stains, as `separate_stains` gives them.
hed
    A dask, CuPy or NumPy array with the amounts of haematoxylin, eosin and DAB.
conv_matrix
    A 3 x 3 matrix. To combine stains, each row is one stain's optical density in red, green and
    blue, as in `rgb_from_hed`. To separate them, give the inverse of that, such as `hed_from_rgb`.
    scikit-image's matrices serve too.
""",
)

_DARKEST = 1e-6
"""The transmittance that scikit-image gives a density of 1."""


@dataarrays.recoloured()
@_documented
def separate_stains(
    rgb: Any, conv_matrix: Any, *, channel_axis: int = -1, dtype: DTypeLike | None = None
) -> Any:
    """The amount of each of three stains, as `skimage.color.separate_stains`."""
    unmix = affine(_as_matrix(conv_matrix).T / math.log(_DARKEST))
    return convert(rgb, [clip(_DARKEST), np.log, unmix, clip(0)], channel_axis, dtype)


@dataarrays.recoloured(*RGB_NAMES)
@_documented
def combine_stains(
    stains: Any, conv_matrix: Any, *, channel_axis: int = -1, dtype: DTypeLike | None = None
) -> Any:
    """RGB from 0 to 1, given the amounts of three stains, as `skimage.color.combine_stains`."""
    mix = affine(_as_matrix(conv_matrix).T * math.log(_DARKEST))
    return convert(stains, [mix, np.exp, clip(0, 1)], channel_axis, dtype, is_rgb=False)


@dataarrays.recoloured("haematoxylin", "eosin", "DAB")
@_documented
def rgb2hed(rgb: Any, *, channel_axis: int = -1, dtype: DTypeLike | None = None) -> Any:
    """The amounts of haematoxylin, eosin and DAB, as `skimage.color.rgb2hed`.

    Examples
    --------
    >>> haematoxylin = ga.color.rgb2hed(slide[0], dtype="float32")[..., 0]
    """
    return separate_stains(rgb, hed_from_rgb, channel_axis=channel_axis, dtype=dtype)


@dataarrays.recoloured(*RGB_NAMES)
@_documented
def hed2rgb(hed: Any, *, channel_axis: int = -1, dtype: DTypeLike | None = None) -> Any:
    """The inverse of `rgb2hed`, as `skimage.color.hed2rgb`."""
    return combine_stains(hed, rgb_from_hed, channel_axis=channel_axis, dtype=dtype)


def _as_matrix(values: Any) -> NDArray[np.float64]:
    matrix = small_array("conv_matrix", values)
    if matrix.shape != (3, 3) or matrix.dtype.kind == "c" or not np.isfinite(matrix).all():
        raise ArgumentError(f"conv_matrix must be 3 x 3 finite real numbers, not {matrix!r}")
    return matrix.astype(float)
