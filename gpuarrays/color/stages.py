"""The steps that colour conversions are made of, on the host. ``stages.cu`` is the GPU's twin."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Pixels = NDArray[Any]
"""(3, pixels)"""

PARAMETERS = 12


@dataclass(frozen=True)
class Stage:
    kind: str
    parameters: tuple[float, ...] = ()

    def __call__(self, pixels: Pixels, given: Pixels) -> Pixels:
        """`given` is what the pixels were before the first stage."""
        inputs = (pixels, given) if self.kind == "spare_glass" else (pixels,)
        return KINDS[self.kind](*inputs, *self.parameters)


def affine(matrix: ArrayLike, offset: ArrayLike = 0) -> Stage:
    """``matrix @ pixel + offset``. A number, or three, stand for a diagonal matrix."""
    square = np.asarray(matrix) if np.ndim(matrix) == 2 else np.eye(3) * np.asarray(matrix)
    rows = np.column_stack([square, np.broadcast_to(offset, 3)])
    return Stage("affine", tuple(rows.ravel().tolist()))


def clip(low: float, high: float = np.inf) -> Stage:
    return Stage("clip", (low, high))


def spare_glass(glass: ArrayLike, new: ArrayLike, clear: float, stained: float) -> Stage:
    """Give the colour `new` to pixels that were `glass`, on the input's own scale.

    Those that were darker by up to the share `clear` get all of it, and from `stained` on none.
    """
    return Stage("spare_glass", (*np.ravel([glass, new]).tolist(), clear, stained))


def _spare_glass(pixels: Pixels, given: Pixels, *parameters: float) -> Pixels:
    glass, new = np.array(parameters[:6], pixels.dtype).reshape(2, 3, 1)
    clear, stained = parameters[6:]
    kept = ((1 - (given / glass).min(axis=0) - clear) / (stained - clear)).clip(0, 1)
    mixed: Pixels = kept * pixels + (1 - kept) * new
    return mixed


def _affine(pixels: Pixels, *parameters: float) -> Pixels:
    rows = np.array(parameters, pixels.dtype).reshape(3, 4)
    # einsum, unlike matmul, starts no BLAS threads beside dask's.
    mixed: Pixels = np.einsum("ij,jn->in", rows[:, :3], pixels) + rows[:, 3:]
    return mixed


def _from_srgb(v: Pixels) -> Pixels:
    return np.where(v > 0.04045, ((v + 0.055) / 1.055) ** 2.4, v / 12.92)


def _to_srgb(v: Pixels) -> Pixels:
    return np.where(v > 0.0031308, 1.055 * v ** (1 / 2.4) - 0.055, v * 12.92)


def _to_lab(v: Pixels) -> Pixels:
    return np.where(v > 0.008856, np.cbrt(v), 7.787 * v + 16 / 116)


def _from_lab(v: Pixels) -> Pixels:
    return np.where(v > 0.2068966, v * v * v, (v - 16 / 116) / 7.787)


def _hsv(pixels: Pixels) -> Pixels:
    red, green, blue = pixels
    value = pixels.max(axis=0)
    chroma = value - pixels.min(axis=0)
    sectors = [4 + (red - green) / chroma, 2 + (blue - red) / chroma]
    sixths = np.select([blue == value, green == value], sectors, (green - blue) / chroma)
    hsv = np.stack([sixths / 6 % 1, chroma / value, value])
    return np.where(np.isnan(hsv), 0, hsv)


KINDS: dict[str, Callable[..., Pixels]] = {
    "affine": _affine,
    "clip": np.clip,
    "log": np.log,
    "exp": np.exp,
    "from_srgb": _from_srgb,
    "to_srgb": _to_srgb,
    "to_lab": _to_lab,
    "from_lab": _from_lab,
    "hsv": _hsv,
    "spare_glass": _spare_glass,
}
"""In the order of ``Kind`` in ``stages.cu``."""
