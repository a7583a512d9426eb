"""Scores the finding of nuclei against people's outlines, beside a plain scikit-image pipeline."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from scipy import ndimage

import gpuarrays as ga
from benchmarks.harness.records import Figure, Role

Image = NDArray[Any]

SETS = {"he": "Brightfield, taken as 0.25 µm", "fluorescence": "Fluorescence, given the diameter"}
_DIAMETER, _MPP = 7, 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = "he-NAME.png and fluorescence-NAME.png, each with a he-NAME-labels.png or the like"
    parser.add_argument("images", type=Path, help=f"a folder of {names}")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    methods: list[tuple[str, Role, Any]] = [
        ("`ga.segmentation.nuclei`", "ours", partial(ours, scratch=scratch)),
        ("Plain scikit-image pipeline", "peer", plain),
    ]
    for name, title in SETS.items():
        if not (given := cases(options.images, name)):
            raise SystemExit(f"{options.images} has no {name}-NAME-labels.png")
        for row, role, method in methods:
            score = np.mean([f1(truth, method(*case)) for truth, *case in given])
            yield Figure("Method", row, title, "F1", float(score), role)


def cases(folder: Path, name: str) -> list[tuple[Image, Image, float]]:
    """The true labels, the image, and the diameter in pixels that the methods are told."""
    found = []
    for path in sorted(folder.glob(f"{name}-*-labels.png")):
        image = imagecodecs.imread(path.with_name(path.name.replace("-labels", "")))
        truth = imagecodecs.imread(path)
        areas = np.unique(truth[truth > 0], return_counts=True)[1]
        median = float(np.median(2 * np.sqrt(areas / np.pi)))
        found.append((truth, image, _DIAMETER / _MPP if name == "he" else median))
    return found


def f1(truth: Image, labels: Image) -> float:
    """Two objects match if their intersection is more than half of their union."""
    rows, columns = (
        np.unique(np.append(0, x), return_inverse=True)[1][1:] for x in (truth, labels)
    )
    shared = np.zeros((rows.max() + 1, columns.max() + 1), int)
    np.add.at(shared, (rows, columns), 1)
    unions = shared.sum(axis=1, keepdims=True) + shared.sum(axis=0) - shared
    return float(2 * (2 * shared > unions)[1:, 1:].sum() / (rows.max() + columns.max()))


def ours(image: Image, diameter: float, scratch: Path) -> Image:
    tifffile.imwrite(path := scratch / f"{len([*scratch.iterdir()])}.tif", image)
    labels = ga.segmentation.nuclei(ga.open(path, mpp=_DIAMETER / diameter))
    return np.asarray(ga.to_numpy(labels))


def plain(image: Image, diameter: float) -> Image:
    """Smooth, remove the background, Otsu, fill holes, and flood from the distance's peaks.

    The first two sizes are the best of a few, for each kind of image.
    """
    from skimage import color, feature, filters, segmentation

    signal = color.rgb2hed(image)[..., 0] if image.ndim == 3 else image.astype(float)
    sigma, size = (
        (diameter / 14, 5 * diameter) if image.ndim == 3 else (diameter / 20, 3 * diameter)
    )
    signal = ndimage.gaussian_filter(signal, sigma)
    signal = ndimage.white_tophat(signal, round(size) | 1)
    mask = ndimage.binary_fill_holes(signal > filters.threshold_otsu(signal))
    depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(mask), diameter / 20)
    peaks = feature.peak_local_max(depth, round(diameter / 3), labels=mask, exclude_border=False)
    markers = np.zeros(mask.shape, int)
    markers[*peaks.T] = np.arange(1, len(peaks) + 1)
    labels = segmentation.watershed(-depth, markers, mask=mask)
    return np.asarray(labels * (np.bincount(labels.ravel()) > diameter**2 / 10)[labels])
