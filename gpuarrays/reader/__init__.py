"""From regions of a level to pixels: a pure plan, then its execution."""

from gpuarrays.reader.execute import Options
from gpuarrays.reader.layouts import current, layout_of
from gpuarrays.reader.locate import stored_tiles, tile_lengths
from gpuarrays.reader.patches import read_patches
from gpuarrays.reader.regions import read, working_bytes
from gpuarrays.reader.route import describe_route, why_gds_off

__all__ = [
    "Options",
    "current",
    "describe_route",
    "layout_of",
    "read",
    "read_patches",
    "stored_tiles",
    "tile_lengths",
    "why_gds_off",
    "working_bytes",
]
