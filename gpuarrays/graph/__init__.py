"""From files to dask arrays and back: regions, halos, passes and the choice of blocks."""

from gpuarrays.graph.arrays import fused, small_array, to_numpy, with_chunks
from gpuarrays.graph.chunks import choose_chunks
from gpuarrays.graph.halo import Stencil, apply_stencil
from gpuarrays.graph.overlap import map_overlap
from gpuarrays.graph.regions import map_regions
from gpuarrays.graph.source import BlockOp, LevelSource, Source

__all__ = [
    "BlockOp",
    "LevelSource",
    "Source",
    "Stencil",
    "apply_stencil",
    "choose_chunks",
    "fused",
    "map_overlap",
    "map_regions",
    "small_array",
    "to_numpy",
    "with_chunks",
]
