"""Huge microscopy slides as lazy dask pyramids, read and decoded on the GPU."""

from gpuarrays import color, errors, fft, filesystem, ndimage, stats
from gpuarrays.deploy import cluster
from gpuarrays.graph import map_overlap, to_numpy
from gpuarrays.slide import Slide, from_raw, open
from gpuarrays.writing import to_zarr, write_sample

__version__ = "0.1.0"

__all__ = [
    "Slide",
    "cluster",
    "color",
    "errors",
    "fft",
    "filesystem",
    "from_raw",
    "map_overlap",
    "ndimage",
    "open",
    "stats",
    "to_numpy",
    "to_zarr",
    "write_sample",
]
