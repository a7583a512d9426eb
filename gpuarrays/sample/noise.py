"""Random fields, and the means to spread them over an image."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Field = NDArray[Any]


def noise(rng: np.random.Generator, shape: tuple[int, int], sigma: Any) -> Field:
    """Smooth values of deviation 1 that tile without a seam. `sigma` is one length, or (y, x)."""
    sigma_y, sigma_x = np.broadcast_to(sigma, 2)
    y, x = np.fft.fftfreq(shape[0])[:, None] * sigma_y, np.fft.rfftfreq(shape[1]) * sigma_x
    gain = np.exp(-2 * np.pi**2 * y * y) * np.exp(-2 * np.pi**2 * x * x)
    gain[0, 0] = 0
    field = np.fft.irfft2(np.fft.rfft2(rng.standard_normal(shape)) * gain, shape)
    return np.asarray(field / field.std(), np.float32)


def tiled(field: Field, rows: slice, columns: slice) -> Field:
    """A window on the field, repeated for ever."""
    strip = field.take(np.arange(rows.start, rows.stop), axis=0, mode="wrap")
    return np.tile(strip, columns.stop // field.shape[1] + 1)[:, columns]


def enlarged(field: Field, factor: int, rows: slice) -> Field:
    """Some rows of the field, interpolated. Its last row and column only close the others."""
    part = field[rows.start // factor : rows.stop // factor + 1].astype(np.float32)
    steps = np.arange(factor, dtype=np.float32) / factor
    wide = (part[:, :-1, None] + np.diff(part, axis=1)[:, :, None] * steps).reshape(len(part), -1)
    full = wide[:-1, None] + np.diff(wide, axis=0)[:, None] * steps[:, None]
    return full.reshape(-1, wide.shape[1])


def ramp(values: Field, width: float) -> Field:
    """From 0 to 1 as the values pass through 0."""
    return (values / width + 0.5).clip(0, 1)
