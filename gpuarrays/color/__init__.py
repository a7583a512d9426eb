"""Colour spaces, stains and their normalisation, tissue masks and ICC profiles.

The conversions have scikit-image's names and results. Each takes a dask, CuPy or NumPy array and
returns the same kind, on the same device. A DataArray of xarray needs no `channel_axis`.

Colours run from 0 to 1 in floats, and over the whole range of an 8-bit or 16-bit integer. Floats
beyond 2 are refused when they are computed, and wider integers are refused at once.
"""

from gpuarrays.color.icc import apply_icc
from gpuarrays.color.macenko import Macenko
from gpuarrays.color.reinhard import Reinhard
from gpuarrays.color.spaces import rgb2gray, rgb2hsv, rgb2lab
from gpuarrays.color.stains import (
    combine_stains,
    hed2rgb,
    hed_from_rgb,
    rgb2hed,
    rgb_from_hed,
    separate_stains,
)
from gpuarrays.color.tissue import tissue_mask

__all__ = [
    "Macenko",
    "Reinhard",
    "apply_icc",
    "combine_stains",
    "hed2rgb",
    "hed_from_rgb",
    "rgb2gray",
    "rgb2hed",
    "rgb2hsv",
    "rgb2lab",
    "rgb_from_hed",
    "separate_stains",
    "tissue_mask",
]
