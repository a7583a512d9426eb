"""NumPy's transforms, each a list of 1-D passes."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError
from gpuarrays.fft.passes import Norm, Pass, run_passes
from gpuarrays.fft.slabs import transform_lazily
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import as_array, as_axes, as_axis

Integers = Sequence[int] | None

_documented = shared_parameters("""
a
    A dask, CuPy or NumPy array. The result is of the same kind, on the same device. Integers are
    transformed in double precision, so convert pixels to float32 first to halve the memory.
n
    The length of the signal, to which the input is cropped or padded with zeros. By default it is
    the input's length m, but `irfft` and `hfft` give ``2 * (m - 1)`` values from m frequencies.
axis
    The axis to transform.
s
    The length of the signal along each of `axes`, to which the input is cropped or padded with
    zeros. By default, or where it is -1, it is the input's length m. But with no `s`, `irfft2` and
    `irfftn` give ``2 * (m - 1)`` values along the last of `axes`.
axes
    The axes to transform. None means the last ``len(s)`` axes, or all of them if there is no `s`.
norm
    Which direction is divided by the number of values: the inverse for None or "backward", and the
    forward transform for "forward". "ortho" divides both by its square root.
""")


@dataarrays.to_frequencies()
@_documented
def fft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Any:
    """The discrete Fourier transform along one axis, as `numpy.fft.fft`."""
    return _along_one("fft", a, n, axis, norm)


@dataarrays.from_frequencies
@_documented
def ifft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Any:
    """The inverse of `fft`, as `numpy.fft.ifft`."""
    return _along_one("ifft", a, n, axis, norm)


@dataarrays.to_frequencies(half=True)
@_documented
def rfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Any:
    """The transform of real rows, without its negative frequencies, as `numpy.fft.rfft`."""
    return _along_one("rfft", a, n, axis, norm)


@dataarrays.from_frequencies
@_documented
def irfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Any:
    """The inverse of `rfft`, as `numpy.fft.irfft`. Give `n` if it was odd."""
    return _along_one("irfft", a, n, axis, norm)


@dataarrays.to_frequencies()
@_documented
def hfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Any:
    """The real transform of rows with Hermitian symmetry, as `numpy.fft.hfft`."""
    return _along_one("hfft", a, n, axis, norm)


@dataarrays.from_frequencies
@_documented
def ihfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Any:
    """The inverse of `hfft`, as `numpy.fft.ihfft`."""
    return _along_one("ihfft", a, n, axis, norm)


@dataarrays.to_frequencies()
@_documented
def fft2(a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Any:
    """The 2-D discrete Fourier transform, as `numpy.fft.fft2`."""
    return _transform("fft", a, s, axes, norm)


@dataarrays.from_frequencies
@_documented
def ifft2(a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Any:
    """The inverse of `fft2`, as `numpy.fft.ifft2`."""
    return _transform("ifft", a, s, axes, norm)


@dataarrays.to_frequencies(half=True)
@_documented
def rfft2(a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Any:
    """The 2-D transform of a real array, as `numpy.fft.rfft2`.

    The last of `axes` keeps its ``n // 2 + 1`` frequencies that are not negative.

    Examples
    --------
    >>> power = abs(ga.fft.rfft2(slide[0][:8192, :8192, 1].astype("float32"))).mean().compute()
    """
    return _transform("rfft", a, s, axes, norm)


@dataarrays.from_frequencies
@_documented
def irfft2(a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Any:
    """The inverse of `rfft2`, as `numpy.fft.irfft2`. Give `s` if the last axis was odd."""
    return _transform("irfft", a, s, axes, norm)


@dataarrays.to_frequencies()
@_documented
def fftn(a: Any, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Any:
    """The N-D discrete Fourier transform, as `numpy.fft.fftn`."""
    return _transform("fft", a, s, axes, norm)


@dataarrays.from_frequencies
@_documented
def ifftn(a: Any, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Any:
    """The inverse of `fftn`, as `numpy.fft.ifftn`."""
    return _transform("ifft", a, s, axes, norm)


@dataarrays.to_frequencies(half=True)
@_documented
def rfftn(a: Any, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Any:
    """The N-D transform of a real array, as `numpy.fft.rfftn`."""
    return _transform("rfft", a, s, axes, norm)


@dataarrays.from_frequencies
@_documented
def irfftn(a: Any, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Any:
    """The inverse of `rfftn`, as `numpy.fft.irfftn`. Give `s` if the last axis was odd."""
    return _transform("irfft", a, s, axes, norm)


def _along_one(kind: str, a: Any, n: int | None, axis: int, norm: Norm) -> Any:
    array = as_array(a)
    if isinstance(n, Integral) and int(n) < 1:
        raise ArgumentError(f"n must be at least 1, not {n}")
    return _transform(kind, array, None if n is None else [n], [as_axis(axis, array.ndim)], norm)


def _transform(kind: str, a: Any, s: Integers, axes: Integers, norm: Norm) -> Any:
    """Apply `kind` to the last of `axes`, and the complex transform that suits it to the rest."""
    array = as_array(a)
    choice("norm", norm, (None, "backward", "ortho", "forward"))
    if kind in ("rfft", "ihfft") and array.dtype.kind == "c":
        raise ArgumentError(f"a real transform cannot take {array.dtype}; use fft, fft2 or fftn")
    if axes is None and s is not None:
        axes = range(-np.size(s), 0)
    axes = as_axes(axes, array.ndim)
    if not axes or (s is not None and np.shape(s) != (len(axes),)):
        raise ArgumentError(f"s={s!r} must have one length for each of axes={axes}")
    gives_real = kind in ("irfft", "hfft")
    lengths = [array.shape[axis] for axis in axes]
    if s is not None:
        lengths = [whole if given == -1 else given for whole, given in zip(lengths, s, strict=True)]
    elif gives_real:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if not all(isinstance(length, Integral) and int(length) > 0 for length in lengths):
        raise ArgumentError(f"a transform needs lengths of at least 1, not {lengths}")

    kinds = ["ifft" if kind.startswith("i") else "fft"] * (len(axes) - 1) + [kind]
    passes = [Pass(*step, norm) for step in zip(kinds, axes, map(int, lengths), strict=True)]
    # The real pass comes first on the way in, and last on the way out.
    passes = passes if gives_real else passes[::-1]
    if isinstance(array, da.Array):
        return transform_lazily(array, passes)
    return run_passes(passes, array)
