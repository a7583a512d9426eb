"""Writing images."""

from gpuarrays.writing.ome_zarr import to_zarr

__all__ = ["to_zarr"]
