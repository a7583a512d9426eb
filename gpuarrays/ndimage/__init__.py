"""Filters with SciPy's names and arguments, for dask, CuPy and NumPy arrays."""

from gpuarrays.ndimage.gaussian import gaussian_filter

__all__ = ["gaussian_filter"]
