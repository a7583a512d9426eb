"""From sources to dask arrays and back, with halos and the choice of blocks."""

from gpuarrays.graph.arrays import as_array, as_axes, to_numpy, with_chunks
from gpuarrays.graph.chunks import choose_chunks
from gpuarrays.graph.halo import Stencil, apply_stencil
from gpuarrays.graph.source import LevelSource, Source

__all__ = [
    "LevelSource",
    "Source",
    "Stencil",
    "apply_stencil",
    "as_array",
    "as_axes",
    "choose_chunks",
    "to_numpy",
    "with_chunks",
]
