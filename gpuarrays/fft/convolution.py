"""Convolution by FFT, block by block with halos."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.fft.passes import Pass, real_dtype, run_passes
from gpuarrays.graph import Stencil, apply_stencil, small_array
from gpuarrays.graph.arguments import as_array, as_axes, as_number, per_axis
from gpuarrays.graph.boundary import as_cval, as_mode, surround
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.settings import choice

Axes = int | Sequence[int] | None
Sigma = float | Sequence[float]

_WORKING_COPIES = 6


def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Axes = None) -> Any:
    """Convolve an array with a kernel, as `scipy.signal.fftconvolve`.

    Parameters
    ----------
    in1
        A dask, CuPy or NumPy array, which is 0 beyond its edges. A NaN spoils its whole block.
    in2
        The kernel, with as many axes. It is computed now, and travels with each task. The result
        is in single precision only if both are.
    mode
        "full", "same" or "valid".
    axes
        The axes to convolve; by default all. Along the others, `in2` has length 1 or that of `in1`.

    Examples
    --------
    >>> blurred = ga.fft.fftconvolve(haematoxylin, point_spread.astype("float32"), mode="same")
    """
    array, kernel = as_array(in1), small_array("in2", in2)
    choice("mode", mode, ("full", "same", "valid"))
    if kernel.ndim != array.ndim or not (kernel.size and array.size):
        raise ArgumentError(f"{array.shape} and {kernel.shape} need as many axes, and none empty")
    if not np.isfinite(kernel).all():
        raise ArgumentError("in2 must be finite")
    axes = as_axes(axes, array.ndim)
    pairs = list(zip(array.shape, kernel.shape, strict=True))
    if not axes or any(k not in (1, n) for a, (n, k) in enumerate(pairs) if a not in axes):
        raise ArgumentError(f"outside axes={axes}, in2 {kernel.shape} must fit in1 {array.shape}")
    signs = {n > k for n, k in (pairs[axis] for axis in axes) if n != k and min(n, k) > 1}
    if mode == "valid" and len(signs) > 1:
        raise ArgumentError(
            f"for mode='valid', one of {array.shape} and {kernel.shape} must hold the other"
        )
    box = Region.whole(array.shape)
    for axis in axes:
        n, k = pairs[axis]
        centre = (k - 1) // 2
        ends = {
            "full": (0, n + k - 1),
            "same": (centre, centre + n),
            "valid": (min(n, k) - 1, max(n, k)),
        }
        box = box.replace(axis, range(*(end - centre for end in ends[mode])))
    real = real_dtype(array.dtype, kernel.dtype)
    return _Convolution(kernel, axes, ("constant",) * array.ndim, 0, real).apply(array, box)


def bandpass(
    input: Any,
    low_sigma: Sigma,
    high_sigma: Sigma | None = None,
    *,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    axes: Axes = None,
) -> Any:
    """Keep the detail between two scales: a Gaussian of `low_sigma` less one of `high_sigma`.

    It equals the difference of two `gpuarrays.ndimage.gaussian_filter` calls, in a time that hardly
    grows with sigma. The gain at f cycles a pixel is ``g(low_sigma) - g(high_sigma)``, where
    ``g(s) = exp(-2 * (pi * s * f) ** 2)``.

    Parameters
    ----------
    input
        A dask, CuPy or NumPy array. Integers become double, and are not scaled.
    low_sigma, high_sigma
        In pixels: one for all `axes`, or one for each. A `low_sigma` of 0 only removes the
        background. `high_sigma` is by default 1.6 times `low_sigma`.
    mode, cval, truncate
        As for `gpuarrays.ndimage.gaussian_filter`.
    axes
        The axes to filter; by default all of them, colour included.

    Examples
    --------
    >>> blobs = ga.fft.bandpass(haematoxylin, 2, 40)
    """
    array = as_array(input)
    axes, truncate = as_axes(axes, array.ndim), as_number("truncate", truncate)
    low = [as_number("low_sigma", s) for s in per_axis("low_sigma", low_sigma, len(axes))]
    high_sigma = [1.6 * s for s in low] if high_sigma is None else high_sigma
    high = [as_number("high_sigma", s) for s in per_axis("high_sigma", high_sigma, len(axes))]
    if np.any(np.less(high, low)) or high == low:
        raise ArgumentError(f"high_sigma {high} must be above low_sigma {low}")
    reaches = [int(truncate * sigma + 0.5) for sigma in high]

    def gaussian(sigmas: Sequence[float]) -> Any:
        kernel = np.ones((1,) * array.ndim)
        for axis, sigma, reach in zip(axes, sigmas, reaches, strict=True):
            radius = int(truncate * sigma + 0.5)
            line = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (sigma or 1)) ** 2)
            line = np.pad(line / line.sum(), reach - radius)
            kernel = kernel * line.reshape(-1, *(1,) * (array.ndim - axis - 1))
        return kernel

    modes, cval = (as_mode(mode),) * array.ndim, as_cval(cval, array.dtype)
    job = _Convolution(gaussian(low) - gaussian(high), axes, modes, cval, real_dtype(array.dtype))
    return job.apply(array, Region.whole(array.shape))


@dataclass(frozen=True, eq=False)
class _Convolution:
    kernel: NDArray[Any]
    """Its centre is at ``(length - 1) // 2``."""
    axes: tuple[int, ...]
    modes: tuple[str, ...]
    cval: Any
    real: np.dtype[Any]

    @property
    def depth(self) -> tuple[int, ...]:
        return tuple(k // 2 * (axis in self.axes) for axis, k in enumerate(self.kernel.shape))

    def dtype(self, given: np.dtype[Any]) -> np.dtype[Any]:
        is_complex = "c" in (given.kind, self.kernel.dtype.kind)
        return np.result_type(self.real, np.complex64 if is_complex else np.float32)

    def apply(self, array: Any, box: Region) -> Any:
        dtype = self.dtype(array.dtype)
        wraps = tuple(axis for axis in self.axes if self.modes[axis] == "wrap")
        stencil = Stencil(
            self, dtype, self.depth, _WORKING_COPIES * dtype.itemsize, wraps, self.paired
        )
        return apply_stencil(stencil, array, box)

    @property
    def paired(self) -> tuple[int, ...]:
        """The axes along which each index has a kernel of its own."""
        return tuple(a for a, k in enumerate(self.kernel.shape) if k > 1 and a not in self.axes)

    def __call__(self, window: Block, place: Region) -> Block:
        from scipy.fft import next_fast_len

        xp, dtype = module_of(window), self.dtype(window.dtype)
        padded = surround(
            window.astype(dtype, copy=False), place, self.depth, self.modes, self.cval
        )
        own = (place.key[a] if a in self.paired else slice(None) for a in range(window.ndim))
        kernel = xp.asarray(self.kernel[tuple(own)], dtype)
        axes = [axis for axis in sorted(self.axes, reverse=True) if kernel.shape[axis] > 1]
        kinds = ["fft" if n or dtype.kind == "c" else "rfft" for n in range(len(axes))]
        lengths = [next_fast_len(padded.shape[axis], real=True) for axis in axes]
        forward = list(map(Pass, kinds, axes, lengths))
        back = [Pass(f"i{step.kind}", step.axis, step.length) for step in reversed(forward)]
        circular = run_passes(back, run_passes(forward, padded) * run_passes(forward, kernel))
        # Only the first results are spoilt by wrapping round.
        first = [
            reach + (k - 1) // 2 * (reach > 0)
            for reach, k in zip(self.depth, kernel.shape, strict=True)
        ]
        return circular[Region.whole(place.shape).shift(first).key]
