"""NumPy's Fourier transforms over any chunking, and convolution, registration and deconvolution.

Each takes a dask, CuPy or NumPy array and returns the same kind, on the same device. Single
precision stays single, and integers become double, as in NumPy. For a DataArray of xarray, axes go
by name, c and t are left alone by default, and a spectrum has its frequencies as coordinates.
"""

from gpuarrays.fft.convolution import bandpass, fftconvolve
from gpuarrays.fft.deconvolution import richardson_lucy
from gpuarrays.fft.registration import phase_cross_correlation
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
    "phase_cross_correlation",
    "rfft",
    "rfft2",
    "rfftn",
    "richardson_lucy",
]
