"""Writing images."""

from gpuarrays.writing.tiff.api import to_tiff
from gpuarrays.writing.zarr.api import to_zarr

__all__ = ["to_tiff", "to_zarr"]
