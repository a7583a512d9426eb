"""Everyday expressions and filters, each written once for every library, and their true results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.ndimage
from dask.system import CPU_COUNT

from benchmarks.harness.slides import Mosaic

_VALUES = np.arange(256)


@dataclass(frozen=True)
class Expression:
    title: str
    apply: Callable[[Any], list[Any]]
    """Takes a dask or CuPy array of RGB, and gives results that are computed together."""
    from_counts: Callable[[Any], list[Any]]
    """Gives the same from how often each channel has each value."""

    def expected(self, mosaic: Mosaic) -> list[Any]:
        return self.from_counts(mosaic.counts())


@dataclass(frozen=True)
class Filter:
    title: str
    function: str
    """Its name in SciPy, cupyx and gpuarrays."""
    plane: Callable[[Any], Any]
    """Makes its input from RGB."""
    width: int
    """Of the window. Nothing further away than this bears on a pixel, even in an opening."""
    disc: str = ""
    """The argument that takes the window, if that is a disc and not a square."""

    def bound(self, ndimage: Any, xp: Any = np) -> Callable[[Any], Any]:
        """A library's function, which lacks only the plane."""
        radius = self.width // 2
        y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
        disc, square = xp.asarray(y**2 + x**2 <= radius**2), (self.width, self.width)
        window = {self.disc: disc} if self.disc else {"size": square}
        return partial(getattr(ndimage, self.function), **window)

    def expected(self, mosaic: Mosaic) -> list[Any]:
        """The sum of SciPy's result, which is so slow that it needs all the cores."""
        pixels, rows, columns = mosaic.condensed(self.width)
        plane, band = self.plane(pixels), max(self.width, -(-len(pixels) // CPU_COUNT))
        bands, function = da.from_array(plane, (band, -1)), self.bound(scipy.ndimage)
        result = bands.map_overlap(function, (self.width, 0), "none", meta=plane[:0, :0])
        return [rows @ result.compute() @ columns]


def error(found: list[Any], expected: list[Any]) -> float:
    """The largest difference: absolute between integers, and otherwise relative."""
    errors = []
    for result, true in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        if result.shape != true.shape:
            raise AssertionError(f"the shape is {result.shape}, not {true.shape}")
        scale = abs(true).max() if true.dtype.kind == "f" else 1
        errors.append(abs(result.astype(float) - true).max() / scale)
    return float(np.max(errors))


def _mean(counts: Any) -> Any:
    return counts @ _VALUES / counts.sum(axis=1)


def _max(counts: Any) -> Any:
    return ((counts > 0) * _VALUES).max(axis=1)


def _std(counts: Any) -> Any:
    squares = (_VALUES - _mean(counts)[:, None]) ** 2
    return np.sqrt((counts * squares).sum(axis=1) / counts.sum(axis=1))


def _density(x: Any) -> Any:
    return -np.log((x + 1.0) / 256)


def _green(x: Any) -> Any:
    return x[..., 1]


def _sixteen_bits(x: Any) -> Any:
    """Green as the high byte and blue as the low one, so that every bit varies."""
    return x[..., 1].astype("u2") * 256 + x[..., 2]


def _dark(x: Any) -> Any:
    return x[..., 1] < 128


OPERATIONS: dict[str, Expression | Filter] = {
    "mean": Expression(
        "`x.mean(axis=(0, 1))`", lambda x: [x.mean(axis=(0, 1))], lambda counts: [_mean(counts)]
    ),
    "max": Expression(
        "`x.max(axis=(0, 1))`", lambda x: [x.max(axis=(0, 1))], lambda counts: [_max(counts)]
    ),
    "std": Expression(
        "`x.std(axis=(0, 1))`", lambda x: [x.std(axis=(0, 1))], lambda counts: [_std(counts)]
    ),
    "together": Expression(
        "The mean and the maximum together",
        lambda x: [x.mean(axis=(0, 1)), x.max(axis=(0, 1))],
        lambda counts: [_mean(counts), _max(counts)],
    ),
    "grey": Expression(
        "`x.mean(axis=2).sum()`",
        lambda x: [x.mean(axis=2).sum()],
        lambda counts: [(counts @ _VALUES).mean()],
    ),
    "density": Expression(
        "`(-log((x + 1.0) / 256)).sum()`",
        lambda x: [_density(x).sum()],
        lambda counts: [(counts @ _density(_VALUES)).sum()],
    ),
    "median-5": Filter("Median of 5, uint8", "median_filter", _green, 5),
    "median-25": Filter("Median of 25, uint8", "median_filter", _green, 25),
    "median-5-uint16": Filter("Median of 5, uint16", "median_filter", _sixteen_bits, 5),
    "median-25-uint16": Filter("Median of 25, uint16", "median_filter", _sixteen_bits, 25),
    "open-square": Filter("Grey opening, square of 51", "grey_opening", _green, 51),
    "open-disc": Filter("Grey opening, disc of radius 15", "grey_opening", _green, 31, "footprint"),
    "open-binary": Filter(
        "Binary opening, disc of radius 5", "binary_opening", _dark, 11, "structure"
    ),
}
