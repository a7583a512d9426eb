"""Filters, morphology and labels with SciPy's names and arguments.

Each takes a dask, CuPy or NumPy array and returns the same kind, on the same device, with the same
chunks. The values are SciPy's on the whole array, except that `output` is a dtype, and an integer
result is rounded half to even and clipped to its range. Filters run along every axis, colour
included, unless you give `axes`.
"""

from typing import TYPE_CHECKING

from gpuarrays._util.lazy import on_first_use

__all__ = [
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_opening",
    "convolve",
    "correlate",
    "gaussian_filter",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "label",
    "laplace",
    "maximum_filter",
    "measure",
    "median_filter",
    "minimum_filter",
    "percentile_filter",
    "prewitt",
    "sobel",
    "uniform_filter",
]

if TYPE_CHECKING:
    from gpuarrays.ndimage.binary import (
        binary_closing,
        binary_dilation,
        binary_erosion,
        binary_opening,
    )
    from gpuarrays.ndimage.differences import laplace, prewitt, sobel
    from gpuarrays.ndimage.gaussian import (
        gaussian_filter,
        gaussian_gradient_magnitude,
        gaussian_laplace,
    )
    from gpuarrays.ndimage.labelling import label
    from gpuarrays.ndimage.linear import convolve, correlate, uniform_filter
    from gpuarrays.ndimage.rank import (
        grey_closing,
        grey_dilation,
        grey_erosion,
        grey_opening,
        maximum_filter,
        median_filter,
        minimum_filter,
        percentile_filter,
    )
    from gpuarrays.ndimage.table import measure
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "binary": "binary_closing binary_dilation binary_erosion binary_opening",
            "differences": "laplace prewitt sobel",
            "gaussian": "gaussian_filter gaussian_gradient_magnitude gaussian_laplace",
            "labelling": "label",
            "linear": "convolve correlate uniform_filter",
            "rank": "grey_closing grey_dilation grey_erosion grey_opening "
            "maximum_filter median_filter minimum_filter percentile_filter",
            "table": "measure",
        },
    )
