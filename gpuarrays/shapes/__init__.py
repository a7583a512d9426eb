"""Objects and annotations as polygons, in GeoDataFrames. It needs `gpuarrays[shapes]`.

Coordinates are in pixels, with x across and y down. The first pixel is the square from (0, 0) to
(1, 1), as in QuPath.
"""

from gpuarrays.shapes.rasterizing import rasterize
from gpuarrays.shapes.reading import read
from gpuarrays.shapes.tracing import outlines
from gpuarrays.shapes.writing import write

__all__ = ["outlines", "rasterize", "read", "write"]
