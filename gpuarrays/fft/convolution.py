"""Convolution by FFT, block by block with halos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add, mul
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError
from gpuarrays.fft.passes import Pass, real_dtype, run_passes
from gpuarrays.graph import Stencil, apply_stencil, dataarrays, small_array
from gpuarrays.graph.arguments import Axes, as_array, as_axes, as_number, per_axis
from gpuarrays.graph.boundary import as_cval, as_mode, surround
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import module_of

Sigma = float | Sequence[float]

_WORKING_COPIES = 6
_MOST_COLOURS = 4
_HUGE = 1e9
"""Beyond this lie the values that stand for no data, such as -3.4e38."""
_BAND = 1e6
"""Values that differ by a greater factor are transformed apart."""


@dataarrays.convolved
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Axes = None) -> Any:
    """Convolve an array with a kernel, as `scipy.signal.fftconvolve`.

    Parameters
    ----------
    in1
        A dask, CuPy or NumPy array, which is 0 beyond its edges. A result is NaN where a
        weight other than 0 meets NaN or infinity. A huge value, such as -3.4e38 for no data,
        likewise changes only the results that it meets.
    in2
        The kernel, with as many axes. It is computed now, and travels with each task. The result
        is in single precision only if both are.
    mode
        How much of the result to keep: "full" is every place where the two overlap, "same" is the
        middle of that in the shape of `in1`, and "valid" is only where they overlap completely.
    axes
        The axes to convolve; by default all. Along the others, the two are broadcast.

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
    # Broadcasting in1 is the same as convolving it.
    axes += tuple(a for a, (n, k) in enumerate(pairs) if n == 1 < k and a not in axes)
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
    return _Convolution([[kernel]], axes, "constant", 0, real).apply(array, box)


@dataarrays.filtered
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
        A dask, CuPy or NumPy array. Integers become double, and are not scaled. NaN or infinity
        gives NaN as far as the wider Gaussian reaches.
    low_sigma, high_sigma
        In pixels: one for all `axes`, or one for each. A `low_sigma` of 0 only removes the
        background. `high_sigma` is by default 1.6 times `low_sigma`.
    mode, cval
        How the array continues beyond its edges: "reflect", "mirror", "nearest", "wrap", or
        "constant" with the value `cval`. `gpuarrays.ndimage.gaussian_filter` shows each of them.
    truncate
        How many standard deviations each Gaussian reaches on either side.
    axes
        The axes to filter; by default all of them. An image with channels has to name them.

    Examples
    --------
    >>> blobs = ga.fft.bandpass(haematoxylin, 2, 40)
    """
    array = as_array(input)
    if axes is None and array.ndim > 2 and min(array.shape) <= _MOST_COLOURS:
        raise ArgumentError(f"give the axes to filter, such as (0, 1): {array.shape} has channels")
    axes, truncate = as_axes(axes, array.ndim), as_number("truncate", truncate)
    low = [as_number("low_sigma", s) for s in per_axis("low_sigma", low_sigma, len(axes))]
    high_sigma = [1.6 * s for s in low] if high_sigma is None else high_sigma
    high = [as_number("high_sigma", s) for s in per_axis("high_sigma", high_sigma, len(axes))]
    if np.any(np.less(high, low)) or high == low:
        raise ArgumentError(f"high_sigma {high} must be above low_sigma {low}")
    reaches = {axis: int(truncate * sigma + 0.5) for axis, sigma in zip(axes, high, strict=True)}

    def gaussian(axis: int, sigma: float) -> NDArray[Any]:
        radius = int(truncate * sigma + 0.5)
        line = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (sigma or 1)) ** 2)
        shape = [-1 if n == axis else 1 for n in range(array.ndim)]
        return np.pad(line / line.sum(), reaches[axis] - radius).reshape(shape)

    terms = [[*map(gaussian, axes, low)], [*map(gaussian, axes, high)]]
    terms[1][0] *= -1
    mode, cval = as_mode(mode), as_cval(cval, array.dtype)
    job = _Convolution(terms, axes, mode, cval, real_dtype(array.dtype))
    return job.apply(array, Region.whole(array.shape))


@dataclass(frozen=True, eq=False)
class _Convolution:
    terms: Sequence[Sequence[NDArray[Any]]]
    """The kernel, as a sum of products whose factors lie along different axes."""
    axes: tuple[int, ...]
    mode: str
    cval: Any
    real: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        """The kernel's. Its centre is at ``(length - 1) // 2``."""
        return np.broadcast_shapes(*(factor.shape for factor in self.terms[0]))

    @property
    def depth(self) -> tuple[int, ...]:
        return tuple(k // 2 * (axis in self.axes) for axis, k in enumerate(self.shape))

    @property
    def paired(self) -> tuple[int, ...]:
        """The axes along which each index has a kernel of its own."""
        return tuple(axis for axis, k in enumerate(self.shape) if k > 1 and axis not in self.axes)

    def dtype(self, given: np.dtype[Any]) -> np.dtype[Any]:
        is_complex = "c" in (given.kind, self.terms[0][0].dtype.kind)
        return np.result_type(self.real, np.complex64 if is_complex else np.float32)

    def apply(self, array: Any, box: Region) -> Any:
        dtype = self.dtype(array.dtype)
        wraps = self.axes if self.mode == "wrap" else ()
        size = _WORKING_COPIES * dtype.itemsize
        return apply_stencil(Stencil(self, dtype, self.depth, size, wraps, self.paired), array, box)

    def __call__(self, window: Block, place: Region) -> Block:
        window = window.astype(self.dtype(window.dtype), copy=False)
        padded = surround(window, place, self.depth, [self.mode] * window.ndim, self.cval)
        if not padded.size or abs(padded).max() <= _HUGE:
            return self._convolve(padded, place)
        return self._convolve_apart(padded, place)

    @np.errstate(over="ignore", invalid="ignore")
    def _convolve_apart(self, padded: Block, place: Region) -> Block:
        """Keep NaN, and the rounding errors of huge values, to where the kernel reaches.

        A transform would carry them to every result.
        """
        xp, size, zero = module_of(padded), abs(padded), padded.dtype.type(0)
        counting = replace(self, terms=[[factor != 0 for factor in term] for term in self.terms])

        def reach_of(values: Block) -> Block:
            # Doubles count exactly, however many values lie under the kernel.
            return counting._convolve(values.astype(float), place) > 0.5

        result = self._convolve(xp.where(size <= _HUGE, padded, zero), place)
        if (unknown := ~xp.isfinite(size)).any():
            result[reach_of(unknown)] = np.nan
            size[unknown] = 0
        while (peak := float(size.max())) > _HUGE:
            band = size > max(_HUGE, peak / _BAND)
            scaled = xp.where(band, padded, zero).astype(np.result_type(padded.dtype, float)) / peak
            result += xp.where(reach_of(band), self._convolve(scaled, place), 0) * peak
            size[band] = 0
        return result

    def _convolve(self, padded: Block, place: Region) -> Block:
        from scipy.fft import next_fast_len

        axes = [axis for axis in sorted(self.axes, reverse=True) if self.depth[axis]]
        kinds = ["fft" if n or padded.dtype.kind == "c" else "rfft" for n in range(len(axes))]
        lengths = [next_fast_len(padded.shape[axis], real=True) for axis in axes]
        forward = list(map(Pass, kinds, axes, lengths))
        back = [Pass(f"i{step.kind}", step.axis, step.length) for step in reversed(forward)]

        def spectrum(factor: NDArray[Any]) -> Block:
            own = (place.key[a] if a in self.paired else slice(None) for a in range(padded.ndim))
            values = module_of(padded).asarray(factor[tuple(own)], padded.dtype)
            return run_passes([step for step in forward if factor.shape[step.axis] > 1], values)

        gain = reduce(add, (reduce(mul, map(spectrum, term)) for term in self.terms))
        circular = run_passes(back, run_passes(forward, padded) * gain)
        # Only the first results are spoilt by wrapping round.
        first = [(k - 1) * (axis in self.axes) for axis, k in enumerate(self.shape)]
        return circular[Region.whole(place.shape).shift(first).key]
