"""From sources to dask arrays and back, with halos and the choice of blocks."""

from gpuarrays.graph.arrays import as_array, as_axes, to_numpy, with_chunks
from gpuarrays.graph.chunks import choose_chunks
from gpuarrays.graph.halo import Stencil, apply_stencil
from gpuarrays.graph.recover import files_behind
from gpuarrays.graph.source import Derived, LevelSource, Source

__all__ = [
    "Derived",
    "LevelSource",
    "Source",
    "Stencil",
    "apply_stencil",
    "as_array",
    "as_axes",
    "choose_chunks",
    "files_behind",
    "to_numpy",
    "with_chunks",
]
