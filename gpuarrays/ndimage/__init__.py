"""Filters, morphology, labels and geometric transforms with SciPy's names and arguments.

Each takes a dask, CuPy or NumPy array and returns the same kind, on the same device. A filter keeps
the chunks. The values are SciPy's on the whole array, except that `output` is a dtype, and an
integer result is rounded half to even and clipped to its range. Filters run along every axis,
colour included, unless you give `axes`. With a DataArray of xarray, axes go by name, c and t are
left alone by default, and the result has coordinates.
"""

from typing import TYPE_CHECKING

from gpuarrays._util.lazy import on_first_use

__all__ = [
    "affine_transform",
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_fill_holes",
    "binary_opening",
    "black_tophat",
    "convolve",
    "correlate",
    "distance_transform_edt",
    "gaussian_filter",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "label",
    "laplace",
    "map_coordinates",
    "maximum_filter",
    "measure",
    "median_filter",
    "minimum_filter",
    "percentile_filter",
    "prewitt",
    "rotate",
    "shift",
    "sobel",
    "uniform_filter",
    "white_tophat",
    "zoom",
]

if TYPE_CHECKING:
    from gpuarrays.ndimage.binary import (
        binary_closing,
        binary_dilation,
        binary_erosion,
        binary_opening,
    )
    from gpuarrays.ndimage.differences import laplace, prewitt, sobel
    from gpuarrays.ndimage.distance import distance_transform_edt
    from gpuarrays.ndimage.gaussian import (
        gaussian_filter,
        gaussian_gradient_magnitude,
        gaussian_laplace,
    )
    from gpuarrays.ndimage.geometry import affine_transform, map_coordinates, rotate, shift, zoom
    from gpuarrays.ndimage.labelling import binary_fill_holes, label
    from gpuarrays.ndimage.linear import convolve, correlate, uniform_filter
    from gpuarrays.ndimage.rank import (
        black_tophat,
        grey_closing,
        grey_dilation,
        grey_erosion,
        grey_opening,
        maximum_filter,
        median_filter,
        minimum_filter,
        percentile_filter,
        white_tophat,
    )
    from gpuarrays.ndimage.table import measure
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "binary": "binary_closing binary_dilation binary_erosion binary_opening",
            "differences": "laplace prewitt sobel",
            "distance": "distance_transform_edt",
            "gaussian": "gaussian_filter gaussian_gradient_magnitude gaussian_laplace",
            "geometry": "affine_transform map_coordinates rotate shift zoom",
            "labelling": "binary_fill_holes label",
            "linear": "convolve correlate uniform_filter",
            "rank": "black_tophat grey_closing grey_dilation grey_erosion grey_opening "
            "maximum_filter median_filter minimum_filter percentile_filter white_tophat",
            "table": "measure",
        },
    )
