"""Geometries from what a person drew, which need not be tidy, and their colours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.optional import loaded

COLOURS = ("color", "classificationColor")
"""The columns for a shape's own colour and for that of its class, as in "#ff8000"."""


def line_of(points: NDArray[Any]) -> Any:
    shapely = loaded("shapely")
    return shapely.points(points[0]) if len(points) == 1 else shapely.linestrings(points)


def polygon_of(rings: Sequence[NDArray[Any]]) -> Any:
    """Rings need not be closed. A click or two with a polygon tool gives a point or a line."""
    shapely = loaded("shapely")
    if not (rings and len(rings[0])):
        return shapely.Polygon()
    if len(rings[0]) < 3:
        return line_of(rings[0])
    holes = [shapely.linearrings(ring) for ring in rings[1:] if len(ring) > 2]
    return shapely.polygons(shapely.linearrings(rings[0]), holes or None)


def repaired(geometries: Any) -> Any:
    """Outlines that cross themselves become valid, and keep all that they go round."""
    shapely, geometries = loaded("shapely"), geometries.copy()
    invalid = np.flatnonzero(~shapely.is_valid(np.asarray(geometries)))
    geometries[invalid] = shapely.make_valid(np.asarray(geometries)[invalid], method="structure")
    return geometries
