"""The steps that colour conversions are made of. Each serves NumPy arrays and formulas alike."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

Pixels: TypeAlias = Any
"""The channels lie along the first axis."""
Stage: TypeAlias = Callable[[Pixels], Pixels]


def in_turn(stages: Sequence[Stage], pixels: Pixels) -> Pixels:
    for stage in stages:
        pixels = stage(pixels)
    return pixels


def affine(matrix: ArrayLike, offset: ArrayLike = 0) -> Stage:
    """``matrix @ pixel + offset``. A number, or three, stand for a diagonal matrix."""
    rows = np.asarray(matrix) if np.ndim(matrix) == 2 else np.eye(3) * np.asarray(matrix)
    return partial(_affine, rows.tolist(), np.broadcast_to(offset, len(rows)).tolist())


def _affine(rows: list[list[float]], offsets: list[float], pixels: Pixels) -> Pixels:
    channels, mixed = [*pixels], []
    for row, offset in zip(rows, offsets, strict=True):
        products = [own * weight for own, weight in zip(channels, row, strict=True) if weight]
        total = reduce(np.add, products or [channels[0] * 0])
        mixed.append(total + offset if offset else total)
    return np.stack(mixed)


def clip(low: float, high: float | None = None) -> Stage:
    return partial(_clip, low, high)


def _clip(low: float, high: float | None, pixels: Pixels) -> Pixels:
    return np.clip(pixels, low, high)


def spare_glass(
    stages: Sequence[Stage], glass: ArrayLike, grey: float, clear: float, stained: float
) -> Stage:
    """Run the stages, but make the pixels that were `glass` grey.

    Those that were darker by up to the share `clear` are wholly grey, and from `stained` on not.
    """
    return partial(_spare_glass, stages, affine(1 / np.asarray(glass)), grey, clear, stained)


def _spare_glass(
    stages: Sequence[Stage], passed: Stage, grey: float, clear: float, stained: float, given: Pixels
) -> Pixels:
    kept = np.clip((1 - clear - reduce(np.minimum, passed(given))) / (stained - clear), 0, 1)
    return kept * in_turn(stages, given) + (1 - kept) * grey


def from_srgb(v: Pixels) -> Pixels:
    return np.where(v > 0.04045, ((v + 0.055) * (1 / 1.055)) ** 2.4, v * (1 / 12.92))


def to_srgb(v: Pixels) -> Pixels:
    return np.where(v > 0.0031308, 1.055 * v ** (1 / 2.4) - 0.055, v * 12.92)


def to_lab(v: Pixels) -> Pixels:
    return np.where(v > 0.008856, np.cbrt(v), 7.787 * v + 16 / 116)


def from_lab(v: Pixels) -> Pixels:
    return np.where(v > 0.2068966, v * v * v, (v - 16 / 116) * (1 / 7.787))


def hsv(pixels: Pixels) -> Pixels:
    red, green, blue = pixels
    value = reduce(np.maximum, pixels)
    chroma = value - reduce(np.minimum, pixels)
    sixths = np.where(green == value, 2 + (blue - red) / chroma, (green - blue) / chroma)
    sixths = np.where(blue == value, 4 + (red - green) / chroma, sixths)
    result = np.stack([sixths / 6 + (sixths < 0), chroma / value, value])
    return np.where(np.isnan(result), 0, result)
