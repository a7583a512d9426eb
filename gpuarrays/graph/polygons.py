"""Polygons as runs of pixels, found row by row on the host.

A pixel is inside if its centre is. A centre that lies exactly on an edge belongs to the side to the
right of it, or below a level edge, so polygons that share an edge neither overlap nor leave a gap.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from dask.delayed import Delayed
from dask.tokenize import normalize_token
from numpy.typing import NDArray

from gpuarrays._util.optional import loaded, require
from gpuarrays.errors import ArgumentError, GPUArraysWarning
from gpuarrays.graph.spans import spread, topmost
from gpuarrays.model import Region
from gpuarrays.model.tiles import Column
from gpuarrays.workers.warn import warn

_BAND = 256
"""The rows that are scanned together."""
_LONGEST_ARC = 256
_MOST_CROSSINGS = 1 << 19
"""Of edges with rows, at one time."""
FARTHEST = 1e15
_POLYGON, _FIRST_COLLECTION = 3, 4
"""Of shapely's numbers for types."""


@dataclass(frozen=True)
class Drawn:
    """Shapes on an image whose y and x are known to be these axes."""

    shapes: Any
    plane: tuple[int, ...]


def are_shapes(value: Any) -> bool:
    """Whether it is a GeoDataFrame, a GeoSeries, a geometry or a list of them, or lazy outlines."""
    if isinstance(value, list | tuple):
        return not value or are_shapes(next((each for each in value if each is not None), None))
    if isinstance(value, (Delayed, getattr(loaded("geopandas"), "GeoDataFrame", ()))):
        return True
    is_column = str(getattr(value, "dtype", "")) in ("geometry", "object")
    return is_column or isinstance(value, getattr(loaded("shapely"), "Geometry", ()))


def computed(shapes: Any) -> Any:
    return shapes.compute() if isinstance(shapes, Delayed) else shapes


def as_geometries(name: str, shapes: Any) -> NDArray[Any]:
    shapely, shapes = require("shapely", "gpuarrays[shapes]"), computed(shapes)
    if are_shapes(shapes):
        geometries = np.atleast_1d(np.asarray(getattr(shapes, "geometry", shapes), object))
        if geometries.ndim == 1 and shapely.is_valid_input(geometries).all():
            return geometries
    raise ArgumentError(
        f"{name} must be a GeoDataFrame, a GeoSeries, a shapely geometry or a list of geometries, "
        f"not this {type(shapes).__name__}"
    )


@dataclass(frozen=True, eq=False)
class Polygons:
    """Their rings, cut into arcs of a few hundred edges, and listed by the bands of a grid."""

    points: NDArray[Any]
    """(n, 2): x and y."""
    arcs: Column
    """(n, 3): the first point, the number of edges, and the polygon."""
    boxes: Column
    """(n, 4): top, bottom, left and right of the pixels that an arc bears on."""
    owners: Column
    """Each polygon's shape, counted from 1. They rise."""
    listed: Column
    """The arcs of each band, end to end."""
    bands: Column
    """Where each band starts among those."""

    @classmethod
    def of(
        cls, geometries: NDArray[Any], shape: tuple[int, ...], downsample: tuple[float, float]
    ) -> Self:
        """On a grid whose pixels span `downsample` units of y and x."""
        shapely = loaded("shapely")
        rings, owners = _polygons_in(geometries)
        parts = np.arange(len(rings))
        if (holed := shapely.get_num_interior_rings(rings) > 0).any():
            more, of = shapely.get_rings(rings[holed], return_index=True)
            rings, parts = np.r_[rings[~holed], more], np.r_[parts[~holed], parts[holed][of]]
        points, sizes = shapely.get_coordinates(rings), shapely.get_num_coordinates(rings)
        if not -FARTHEST < points.min(initial=0) <= points.max(initial=0) < FARTHEST:
            raise ArgumentError(f"a shape has a coordinate that is NaN, or beyond {FARTHEST:g}")
        points /= downsample[::-1]

        firsts = np.cumsum(sizes, dtype=np.int64) - sizes
        ring, nth = spread(0, -(-(sizes - 1) // _LONGEST_ARC))
        starts = firsts[ring] + nth * _LONGEST_ARC
        edges = np.minimum(sizes[ring] - 1 - nth * _LONGEST_ARC, _LONGEST_ARC)
        (x, y), ends = points.T, (np.minimum, np.maximum)
        # A whole ring to one side of a pixel changes nothing, but a part of one does.
        sides = [end(end.reduceat(y, starts), y[starts + edges]) for end in ends]
        sides += [end.reduceat(x, firsts)[ring] for end in ends]
        boxes = _first_pixel(np.column_stack(sides), 0, np.repeat(shape, 2))
        top, bottom, left, right = boxes.T
        counts = ((bottom - 1) // _BAND - top // _BAND + 1) * ((top < bottom) & (left < right))
        arc, band = spread(top // _BAND, counts)
        bands = np.r_[0, np.bincount(band, minlength=shape[0] // _BAND + 1).cumsum()]
        arcs = np.column_stack((starts, edges, parts[ring]))
        return cls(points, arcs, boxes, owners + 1, arc[np.argsort(band, kind="stable")], bands)

    def __sizeof__(self) -> int:
        return sum(getattr(self, field.name).nbytes for field in fields(self))

    def __dask_tokenize__(self) -> object:
        return normalize_token([self.points, self.arcs, self.boxes, self.owners, self.bands])

    def box_in(self, region: Region) -> Region:
        """A box that holds all of a region's pixels that are inside. It may be empty."""
        boxes = np.concatenate([self.boxes[self._arcs_in(band)] for band in bands_of(region)])
        if not len(boxes):
            return Region.whole((0, 0))
        lows, highs = boxes[:, ::2].min(axis=0).tolist(), boxes[:, 1::2].max(axis=0).tolist()
        sides = zip(region, lows, highs, strict=True)
        return Region(tuple(range(max(a, span.start), min(b, span.stop)) for span, a, b in sides))

    def runs(self, band: Region) -> Iterator[tuple[Column, Column, Column]]:
        """Where runs start and stop among a band's pixels, and their shapes, in rising order.

        None passes the end of a row. Where shapes overlap, the last one has the pixels.
        """
        firsts, counts, parts = self.arcs[self._arcs_in(band)].T
        arc, at = spread(firsts, counts)
        rows, y = band.spans[0], self.points[:, 1]
        a, b = (_first_pixel(y[at + n], rows.start, rows.stop) for n in (0, 1))
        kept = np.flatnonzero(a != b)
        a, b, at = a[kept], b[kept], at[kept]
        # Each edge is taken from its top, so that both its polygons get the same crossings.
        (x0, y0), (x1, y1) = (self.points.take(at + down, 0).T for down in (a > b, a < b))
        edges = x0, y0, x1 - x0, y1 - y0, parts[arc[kept]]
        yield from self._scan(band, rows, np.minimum(a, b), np.maximum(a, b), edges)

    def _arcs_in(self, band: Region) -> Column:
        rows, columns = band
        arcs = self.listed[slice(*self.bands[rows.start // _BAND :][:2])]
        top, bottom, left, right = self.boxes[arcs].T
        meets = (top < rows.stop) & (bottom > rows.start)
        return arcs[meets & (left < columns.stop) & (right > columns.start)]  # type: ignore[no-any-return]

    def _scan(
        self, band: Region, rows: range, tops: Column, bottoms: Column, edges: tuple[Any, ...]
    ) -> Iterator[tuple[Column, Column, Column]]:
        tops, bottoms = (each.clip(rows.start, rows.stop) for each in (tops, bottoms))
        if len(rows) > 1 and (bottoms - tops).sum() > _MOST_CROSSINGS:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                yield from self._scan(band, half, tops, bottoms, edges)
            return
        edge, row = spread(tops, bottoms - tops)
        (x, y, dx, dy, part), (top, left), width = edges, band.start, band.shape[1]
        x = x[edge] + (row + 0.5 - y[edge]) * dx[edge] / dy[edge]
        places = (row - top) * width + _first_pixel(x, left, left + width) - left
        # In one polygon's row, the crossings take turns to enter and to leave.
        bits = band.size.bit_length()
        keys = np.sort(part[edge] << bits | places).reshape(-1, 2)
        keys = keys[keys[:, 0] != keys[:, 1]]
        starts, stops = (keys & (1 << bits) - 1).T
        order = np.argsort(starts)
        starts, stops, owners = starts[order], stops[order], self.owners[keys[order, 0] >> bits]
        is_apart = (starts[1:] >= stops[:-1]).all()
        yield (starts, stops, owners) if is_apart else topmost(starts, stops, owners)


def bands_of(region: Region) -> list[Region]:
    rows = region.spans[0]
    tops = range(rows.start - rows.start % _BAND, rows.stop, _BAND)
    return [region.replace(0, range(max(n, rows.start), min(n + _BAND, rows.stop))) for n in tops]


def _polygons_in(geometries: NDArray[Any]) -> tuple[NDArray[Any], Column]:
    """And the position of the geometry that each is from, in rising order."""
    shapely, owners = loaded("shapely"), np.arange(len(geometries))
    while (several := shapely.get_type_id(geometries) >= _FIRST_COLLECTION).any():
        parts, of = shapely.get_parts(geometries[several], return_index=True)
        geometries = np.r_[geometries[~several], parts]
        owners = np.r_[owners[~several], owners[several][of]]
    is_drawn = shapely.get_num_coordinates(geometries) > 0
    has_area = shapely.get_type_id(geometries) == _POLYGON
    if (thin := is_drawn & ~has_area).any():
        kinds = Counter(each.geom_type for each in geometries[thin])
        found = " and ".join(f"{n:,} {kind}{'s' * (n > 1)}" for kind, n in kinds.items())
        message = f"points and lines cover no pixel, so this leaves out {found}"
        warn(GPUArraysWarning(f"{message}; give them a width with buffer(), or remove them"))
    kept = np.flatnonzero(is_drawn & has_area)
    kept = kept[np.argsort(owners[kept], kind="stable")]
    return geometries[kept], owners[kept]


def _first_pixel(places: NDArray[Any], low: Any, high: Any) -> Column:
    """The first whose centre is not before each place, held between two limits."""
    return np.ceil(places - 0.5).clip(low, high).astype(np.int64)  # type: ignore[no-any-return]
