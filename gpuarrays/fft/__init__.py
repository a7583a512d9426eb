"""Fourier transforms with NumPy's names and arguments, over any chunking.

Each takes a dask, CuPy or NumPy array and returns the same kind, on the same device. Single
precision stays single, and integers become double, as in NumPy.
"""

from collections.abc import Sequence
from typing import Any

from gpuarrays.fft.passes import Norm, transform

__all__ = ["fft2", "ifft2", "irfft2", "rfft2"]

_Lengths = Sequence[int] | None


def fft2(a: Any, s: _Lengths = None, axes: Sequence[int] = (-2, -1), norm: Norm = None) -> Any:
    """The 2-D discrete Fourier transform, as `numpy.fft.fft2`."""
    return transform(a, s, axes, norm, last="fft", others="fft")


def ifft2(a: Any, s: _Lengths = None, axes: Sequence[int] = (-2, -1), norm: Norm = None) -> Any:
    """The inverse of `fft2`, as `numpy.fft.ifft2`."""
    return transform(a, s, axes, norm, last="ifft", others="ifft")


def rfft2(a: Any, s: _Lengths = None, axes: Sequence[int] = (-2, -1), norm: Norm = None) -> Any:
    """The 2-D transform of a real array, as `numpy.fft.rfft2`.

    The last of `axes` keeps its ``n // 2 + 1`` frequencies that are not negative.

    Examples
    --------
    >>> power = abs(ga.fft.rfft2(slide[0][:8192, :8192, 1].astype("float32"))).mean().compute()
    """
    return transform(a, s, axes, norm, last="rfft", others="fft")


def irfft2(a: Any, s: _Lengths = None, axes: Sequence[int] = (-2, -1), norm: Norm = None) -> Any:
    """The inverse of `rfft2`, as `numpy.fft.irfft2`. Give `s` if the last axis was odd."""
    return transform(a, s, axes, norm, last="irfft", others="ifft")
