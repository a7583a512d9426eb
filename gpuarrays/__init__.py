"""Huge microscopy slides as lazy dask pyramids, read and decoded on the GPU."""

from typing import TYPE_CHECKING

# `process` and `local` register the hooks that must precede any fork, and our keys in dask.config.
from gpuarrays._util import process as _process  # noqa: F401
from gpuarrays._util.lazy import on_first_use as _on_first_use
from gpuarrays.workers import local as _local  # noqa: F401

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Patches",
    "Slide",
    "cluster",
    "color",
    "errors",
    "fft",
    "filesystem",
    "from_raw",
    "interop",
    "kernels",
    "map_overlap",
    "ndimage",
    "open",
    "patches",
    "plot",
    "segmentation",
    "shapes",
    "stats",
    "to_napari",
    "to_numpy",
    "to_tiff",
    "to_zarr",
    "view",
    "write_sample",
]

# A public name is imported when it is first used. Submodules need no entry in the second branch.
if TYPE_CHECKING:
    from gpuarrays import (
        color,
        errors,
        fft,
        filesystem,
        interop,
        kernels,
        ndimage,
        segmentation,
        shapes,
        stats,
    )
    from gpuarrays.deploy import cluster
    from gpuarrays.graph import map_overlap, to_numpy
    from gpuarrays.sample import write_sample
    from gpuarrays.slide import Batch, Patches, Slide, from_raw, open, patches
    from gpuarrays.viewer.interactive import view
    from gpuarrays.viewer.napari import to_napari
    from gpuarrays.viewer.plot import plot
    from gpuarrays.writing import to_tiff, to_zarr
else:
    __getattr__, __dir__ = _on_first_use(
        __name__,
        {
            "deploy": "cluster",
            "graph": "map_overlap to_numpy",
            "sample": "write_sample",
            "slide": "Batch Patches Slide from_raw open patches",
            "viewer.interactive": "view",
            "viewer.napari": "to_napari",
            "viewer.plot": "plot",
            "writing": "to_tiff to_zarr",
        },
    )
