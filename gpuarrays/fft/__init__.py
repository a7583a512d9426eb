"""Fourier transforms with NumPy's names and arguments, over any chunking.

Each takes a dask, CuPy or NumPy array and returns the same kind, on the same device. Single
precision stays single, and integers become double, as in NumPy.
"""

from gpuarrays.fft.convolution import bandpass, fftconvolve
from gpuarrays.fft.shifts import fftshift, ifftshift
from gpuarrays.fft.transforms import (
    fft,
    fft2,
    fftn,
    hfft,
    ifft,
    ifft2,
    ifftn,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "bandpass",
    "fft",
    "fft2",
    "fftconvolve",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftn",
]
