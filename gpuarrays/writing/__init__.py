"""Writing images."""

from gpuarrays.writing.zarr.api import to_zarr

__all__ = ["to_zarr"]
