"""Made-up spectra, the tables that resample them, and the answer according to NumPy."""

import numpy as np
from numpy.typing import NDArray

SAMPLES = 2048
TOLERANCE = 1e-5
"""Of the strongest reflection. The devices compute in single precision."""

_WAVENUMBERS = 1 / np.linspace(800, 880, SAMPLES)
_SWEEP = (_WAVENUMBERS - _WAVENUMBERS[0]) / (_WAVENUMBERS[-1] - _WAVENUMBERS[0])
"""How far through the range of wavenumbers each sample is, from 0 to 1."""

POSITIONS = np.interp(np.linspace(0, 1, SAMPLES), _SWEEP, np.arange(SAMPLES)).astype(np.float32)
"""Where in a row the evenly spaced wavenumbers lie."""
WINDOW = np.hanning(SAMPLES).astype(np.float32)


def mirror_depths(rows: int) -> NDArray[np.int64]:
    """A tilted mirror. Its depth in each row is the bin in which the transform peaks."""
    return np.linspace(100, 400, rows).astype(np.int64)


def record(rows: int) -> NDArray[np.int16]:
    """The mirror's fringes with noise, as a 12-bit camera gives them once its offset is gone."""
    fringes = 1500 * np.cos(2 * np.pi * mirror_depths(rows)[:, None] * _SWEEP)
    return np.rint(np.random.default_rng(0).normal(fringes, 30)).astype(np.int16)


def reference(spectra: NDArray[np.int16]) -> NDArray[np.complex128]:
    resampled = [np.interp(POSITIONS, np.arange(SAMPLES), row) for row in spectra]
    return np.fft.rfft(WINDOW * np.array(resampled))


def check(profiles: NDArray[np.complex64], spectra: NDArray[np.int16]) -> None:
    expected = reference(spectra)
    error = abs(profiles - expected).max() / abs(expected).max()
    print(f"{len(spectra)} profiles differ from NumPy's by {error:.1e} of the peak")
    if not error < TOLERANCE:
        raise SystemExit(f"that is more than {TOLERANCE}")
