"""Writing images."""

from gpuarrays.writing.ome_zarr import to_zarr
from gpuarrays.writing.sample import write_sample

__all__ = ["to_zarr", "write_sample"]
