"""From sources to dask arrays and back, with halos, summaries and the choice of blocks."""

from gpuarrays.graph.arrays import settled, small_array, to_numpy, with_chunks
from gpuarrays.graph.chunks import choose_chunks
from gpuarrays.graph.halo import Stencil, apply_stencil
from gpuarrays.graph.overlap import map_overlap
from gpuarrays.graph.source import Derived, LevelSource, Source

__all__ = [
    "Derived",
    "LevelSource",
    "Source",
    "Stencil",
    "apply_stencil",
    "choose_chunks",
    "map_overlap",
    "settled",
    "small_array",
    "to_numpy",
    "with_chunks",
]
