"""The analysis jobs, each from a slide to a small result, and what that result has to be."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.ndimage

import gpuarrays as ga
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import Box

SIGMA = 4
REACH = 4 * SIGMA
"""SciPy's Gaussian has this many taps on each side of the centre: 33 in all."""
THRESHOLD = 0.05


@dataclass(frozen=True)
class Job:
    title: str
    run: Callable[[Any], Any]
    """From level 0 to the lazy result that is timed."""
    expected: Callable[[Mosaic], Any]
    checked: Callable[[Any], Any] | None = None
    """The result to compare, if the timed one has no cheap reference."""
    halved: bool = False
    """Whether it works on the top left quarter."""

    def part(self, mosaic: Mosaic) -> Mosaic:
        return mosaic.corner(mosaic.size // 2) if self.halved else mosaic


def smoothed(level: Any) -> Any:
    return ga.ndimage.gaussian_filter(level, SIGMA, axes=(0, 1), output="float32")


def with_halo(box: Box, size: int) -> tuple[Box, tuple[slice, slice]]:
    """What the Gaussian of a box needs of a square, and where the box lies in that."""
    x, y, width, height = box
    left, top = max(0, x - REACH), max(0, y - REACH)
    right, bottom = min(size, x + width + REACH), min(size, y + height + REACH)
    inner = slice(y - top, y - top + height), slice(x - left, x - left + width)
    return (left, top, right - left, bottom - top), inner


def smoothing_error(mosaic: Mosaic, box: Box, found: Any) -> float:
    """The largest difference of a box of the Gaussian from SciPy's in double precision."""
    (x, y, width, height), inner = with_halo(box, mosaic.size)
    pixels = mosaic.expected(range(y, y + height), range(x, x + width))
    expected = scipy.ndimage.gaussian_filter(pixels, SIGMA, axes=(0, 1), output="f8")
    return float(abs(found - expected[inner]).max())


def checked_box(mosaic: Mosaic) -> Box:
    """Where peers' Gaussians are compared: on tissue, and clear of the edges."""
    at = min(1000, mosaic.size // 2)
    return at, at, at // 4, at // 4


def _smooth_sum(level: Any) -> Any:
    return smoothed(level).sum()


def stained(level: Any) -> Any:
    return ga.ndimage.gaussian_filter(ga.color.rgb2hed(level)[..., 0], SIGMA) > THRESHOLD


def _spectrum(level: Any) -> Any:
    return ga.fft.rfft2(level[..., 1].astype("float32"))


def expected_stained(mosaic: Mosaic) -> Any:
    from skimage.color import rgb2hed

    pixels, rows, columns = mosaic.condensed(REACH)
    return (
        rows @ (scipy.ndimage.gaussian_filter(rgb2hed(pixels)[..., 0], SIGMA) > THRESHOLD) @ columns
    )


def _frequencies(size: int) -> list[int]:
    return [0, 1, 14, 16, size // 7, size // 2]


def _some_of_the_spectrum(level: Any) -> Any:
    picked = _frequencies(len(level))
    return _spectrum(level)[picked][:, picked]


def _expected_spectrum(mosaic: Mosaic) -> Any:
    """The definition of the transform, with the terms of each repeated pixel added up first."""
    positions = np.arange(mosaic.size)
    waves = np.exp(-2j * np.pi * np.outer(positions, _frequencies(mosaic.size)) / mosaic.size)
    folded = [np.zeros((period, waves.shape[1]), complex) for period in mosaic.pattern.shape[:2]]
    for sums in folded:
        np.add.at(sums, positions % len(sums), waves)
    return folded[0].T @ mosaic.pattern[..., 1] @ folded[1]


JOBS = {
    # A symmetric kernel keeps the sum when the edges reflect.
    "gaussian": Job(f"Gaussian, sigma {SIGMA}, RGB, then sum", _smooth_sum, Mosaic.total),
    "mean": Job(
        "Per-channel mean",
        lambda level: ga.stats.mean(level, axis=(0, 1)),
        lambda mosaic: mosaic.counts() @ np.arange(256) / mosaic.size**2,
    ),
    "histogram": Job(
        "Per-channel histogram",
        lambda level: ga.stats.histogram(level, 256, (0, 256), axis=(0, 1))[0],
        Mosaic.counts,
    ),
    "stain": Job(
        "rgb2hed, Gaussian, threshold, count",
        lambda level: stained(level).sum(),
        expected_stained,
    ),
    "fft": Job(
        "rfft2 of one channel of a quarter, then sum",
        lambda level: abs(_spectrum(level)).sum(),
        _expected_spectrum,
        checked=_some_of_the_spectrum,
        halved=True,
    ),
}
