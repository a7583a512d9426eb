"""From the totals of objects to scikit-image's properties."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuarrays.ndimage import perimeter
from gpuarrays.ndimage.hulls import pixels_in_hulls
from gpuarrays.ndimage.moments import Columns, covariance, place
from gpuarrays.ndimage.totals import Totals


@dataclass(frozen=True)
class Objects:
    """A property with several values has a row for each, in the order of the axes or channels."""

    totals: Totals
    spacing: tuple[float, ...]
    """For each axis. The integer 1 leaves areas as integers."""

    def __getitem__(self, name: str) -> Columns:
        return self.totals.columns[name]

    @property
    def ndim(self) -> int:
        return len(self.spacing)

    @cached_property
    def count(self) -> Columns:
        return np.asarray(self["moments"][0], np.int64)

    def area(self) -> Columns:
        return self.count * math.prod(self.spacing)

    def centroid(self) -> Columns:
        sums = np.array([self["moments"][place(0, j)] for j in range(self.ndim, 0, -1)], float)
        sums /= self.count
        sums *= np.array(self.spacing)[:, None]
        return sums

    def bbox(self) -> Columns:
        return np.concatenate([-self["box"][-2::-2], self["box"][::-2]])

    def extent(self) -> Columns:
        return np.asarray(self.count / np.prod(self["box"][::2] + self["box"][1::2], 0, float))

    def diameter(self) -> Columns:
        return np.asarray((2 * self.ndim * self.area() / math.pi) ** (1 / self.ndim))

    def perimeter(self) -> Columns:
        return perimeter.length_of(self["steps"]) * (sum(self.spacing) / 2)

    @cached_property
    def hull(self) -> Columns:
        points = self.totals.points
        return pixels_in_hulls(self.totals.label, points["left"], points["right"])

    def spread(self, i: int, j: int) -> Columns:
        """The covariance of two coordinates, which are numbered as in the moments."""
        sums, scale = self["moments"], self.spacing[-i] * self.spacing[-j]
        return covariance(sums[0], sums[place(0, i)], sums[place(0, j)], sums[place(i, j)]) * scale

    @cached_property
    def plane(self) -> tuple[Columns, Columns, Columns]:
        return self.spread(1, 1), self.spread(1, 2), self.spread(2, 2)

    @cached_property
    def variances(self) -> tuple[Columns, Columns]:
        """Along the major axis, and along the minor one."""
        if self.ndim == 3:
            matrices = np.array([[self.spread(i, j) for i in (1, 2, 3)] for j in (1, 2, 3)]).T
            least, _, most = np.linalg.eigvalsh(matrices).T
            return most, least.clip(0)
        xx, xy, yy = self.plane
        middle, half = (xx + yy) / 2, np.sqrt((xx - yy) ** 2 / 4 + xy * xy)
        return middle + half, (middle - half).clip(0)

    def axis_length(self, number: int) -> Columns:
        """That of the ellipse or the ellipsoid with the same moments."""
        return np.asarray(np.sqrt(4 * (self.ndim + 2) * self.variances[number]))

    def eccentricity(self) -> Columns:
        most, least = self.variances
        return np.asarray(np.sqrt(1 - np.where(most > 0, least / most, 1)))

    def orientation(self) -> Columns:
        xx, xy, yy = self.plane
        tie = np.where(xy > 0, math.pi / 4, -math.pi / 4)
        return np.where(xx == yy, tie, np.arctan2(2 * xy + 0.0, yy - xx) / 2)

    def mean(self) -> Columns:
        mean = self["powers"][0].astype(float) / self.count
        return np.asarray(mean + self["pivots"] if "pivots" in self.totals.columns else mean)

    def deviation(self) -> Columns:
        sums, squares = self["powers"]
        if "pivots" in self.totals.columns:
            return np.asarray(np.sqrt((squares / self.count - (sums / self.count) ** 2).clip(0)))
        return np.sqrt(covariance(self.count, sums, sums, squares))


class Property(NamedTuple):
    values: Callable[[Objects], Columns]
    needs: str = ""
    """What `Survey` has to gather, beside the moments."""
    ndims: tuple[int, ...] = ()
    """If only some numbers of dimensions will do."""


PROPERTIES = {
    "label": Property(lambda objects: objects.totals.label),
    "area": Property(Objects.area),
    "centroid": Property(Objects.centroid),
    "bbox": Property(Objects.bbox, "box"),
    "extent": Property(Objects.extent, "box"),
    "equivalent_diameter_area": Property(Objects.diameter),
    "perimeter": Property(Objects.perimeter, "steps", (2,)),
    "axis_major_length": Property(lambda objects: objects.axis_length(0), ndims=(2, 3)),
    "axis_minor_length": Property(lambda objects: objects.axis_length(1), ndims=(2, 3)),
    "eccentricity": Property(Objects.eccentricity, ndims=(2,)),
    "orientation": Property(Objects.orientation, ndims=(2,)),
    "area_convex": Property(lambda o: o.hull * math.prod(o.spacing), "corners", (2, 3)),
    "solidity": Property(lambda objects: objects.count / objects.hull, "corners", (2, 3)),
    "intensity_mean": Property(Objects.mean, "powers"),
    "intensity_std": Property(Objects.deviation, "powers"),
    "intensity_min": Property(lambda objects: -objects["extremes"][0], "extremes"),
    "intensity_max": Property(lambda objects: objects["extremes"][1], "extremes"),
    "intensity_median": Property(lambda objects: objects["medians"], "medians"),
}
