"""A made-up slide, for trying the library without a file."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from gpuarrays.errors import DestinationExistsError

_HEIGHT, _WIDTH = 4096, 6144
_MPP = 0.5
_NUCLEI = 40_000
_GLASS = np.array([244, 243, 245], np.float32)
_EOSIN = np.array([0.10, 0.62, 0.28], np.float32)
_HAEMATOXYLIN = np.array([0.85, 0.95, 0.35], np.float32)
"""Optical densities in red, green and blue."""


def write_sample(path: str | os.PathLike[str]) -> None:
    """Write a generated slide that looks like stained tissue, and is the same every time.

    It is a pyramidal TIFF of JPEG tiles: 6,144 x 4,096 pixels of 0.5 micrometres, in three levels.
    An existing file is never replaced.

    Examples
    --------
    >>> ga.write_sample("sample.tif")
    >>> slide = ga.open("sample.tif")
    """
    if Path(path).exists():
        raise DestinationExistsError(f"{os.fspath(path)} exists")
    pixels = _tissue(np.random.default_rng(0))
    with tifffile.TiffWriter(path, mode="x") as tiff:
        for level in range(3):
            per_centimetre = 1e4 / (_MPP * 4**level)
            tiff.write(
                pixels,
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 85},
                subfiletype=int(level > 0),
                resolution=(per_centimetre, per_centimetre),
                resolutionunit="centimeter",
                metadata=None,
            )
            corners = (pixels[y::4, x::4].astype(np.float32) for y, x in np.ndindex(4, 4))
            pixels = np.rint(sum(corners) / 16).astype(np.uint8)


def _tissue(rng: np.random.Generator) -> NDArray[np.uint8]:
    y, x = np.ogrid[-1 : 1 : _HEIGHT * 1j, -1 : 1 : _WIDTH * 1j]
    depth = 0.72 - (y * y).astype(np.float32) - (x * x).astype(np.float32) + 0.3 * _noise(rng, 512)
    section = (60 * depth).clip(0, 1) * (6 + 9 * _noise(rng, 128)).clip(0, 1)
    eosin = section * (1 + 0.4 * _noise(rng, 256) + 0.5 * _noise(rng, 8))

    nuclei = np.zeros_like(eosin)
    crowding = _noise(rng, 256)
    dy, dx = np.mgrid[-12:13, -12:13]
    for row, column in rng.integers(12, (_HEIGHT - 12, _WIDTH - 12), (_NUCLEI, 2)):
        if section[row, column] == 1 and crowding[row, column] > rng.uniform(-0.9, 0.3):
            angle, length = rng.uniform(0, math.pi), rng.uniform(6, 11)
            along = dx * math.cos(angle) + dy * math.sin(angle)
            radius = np.sqrt((along / length) ** 2 + (dx * dx + dy * dy - along**2).clip(0) / 30)
            spot = nuclei[row - 12 : row + 13, column - 12 : column + 13]
            np.maximum(spot, (4 * (1 - radius)).clip(0, 1), out=spot)

    pixels = np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
    for c in range(3):
        pixels[..., c] = _GLASS[c] * np.exp(-eosin * _EOSIN[c] - nuclei * _HAEMATOXYLIN[c])
    return pixels


def _noise(rng: np.random.Generator, scale: int) -> NDArray[Any]:
    """Values between -1 and 1 that change smoothly over `scale` pixels."""
    field = rng.uniform(-1, 1, (_HEIGHT // scale + 1, _WIDTH // scale + 1)).astype(np.float32)
    t = np.arange(scale, dtype=np.float32) / scale
    ease = t * t * (3 - 2 * t)
    rows = field[:, :-1, None] + np.diff(field, axis=1)[:, :, None] * ease
    rows = rows.reshape(-1, _WIDTH)
    full = rows[:-1, None] + np.diff(rows, axis=0)[:, None] * ease[:, None]
    return full.reshape(_HEIGHT, _WIDTH)
