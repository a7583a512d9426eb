"""Chooses among the shifts that differ by an image's length, which a transform cannot tell apart.

The moving image is shifted round and round. Its old edges then cut it into two parts along each
axis, and each of the resulting corners is the overlap for one of the shifts.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from numpy.typing import NDArray

from gpuarrays.errors import GPUArraysWarning
from gpuarrays.fft.passes import real_dtype
from gpuarrays.fft.slabs import transform_images
from gpuarrays.graph.build import new_array
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.recompute import after
from gpuarrays.graph.summary import summarise, then
from gpuarrays.graph.windows import window_of
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import device_of, module_of
from gpuarrays.workers.warn import warn

_TIE = 1e-5
"""Of the overlaps that correlate this nearly as well as the best, the largest is chosen."""
_FLAT = 1e-10
"""An overlap whose variance is below this share of the image's has only rounding errors."""
_SUMS_BYTES = 32


def disambiguated(spectra: Any, shift: Any, energies: Any) -> Any:
    """The best shift, from the spectra of a pair and from summaries of their shift and energies."""
    shape, real = spectra.shape[:-1], real_dtype(spectra.dtype)
    align = partial(_aligned, shape, np.result_type(real, np.complex64))
    if isinstance(spectra, da.Array):
        name, spectra = f"aligned-{tokenize(spectra, shift)}", after(spectra, [shift])
        inputs, size = Inputs(name, [spectra]), 2 * real.itemsize
        tasks = {
            (name, *index): inputs.task(
                partial(align, region), [window_of(region)], size * region.size, shift.key
            )
            for index, region in Region.grid(spectra.chunks).items()
        }
        graph, dtype = inputs.graph(tasks, shift), np.result_type(real, np.complex64)
        aligned = new_array(name, graph, spectra.chunks, dtype, device_of(spectra._meta))
        pair = transform_images("ifft", aligned, len(shape)).rechunk({-1: 2})
    else:
        aligned = align(Region.whole(spectra.shape), spectra, shift)
        pair = transform_images("ifft", aligned, len(shape))
    sums = summarise(partial(_sums, shape), sum, [pair], _SUMS_BYTES, shift)
    return then(partial(_best, shape, real), sums, shift, energies)


def _aligned(
    shape: Sequence[int], dtype: np.dtype[Any], region: Region, block: Block, shift: NDArray[Any]
) -> Block:
    """Spectra with the moving image shifted, and with no means, which would spoil the sums."""
    block = block.astype(dtype)
    if not any(region.start[:-1]):
        block[(0,) * len(shape)] = 0
    for axis, length in enumerate(shape if 1 in region.spans[-1] else ()):
        gain = _spline_gain(np.fft.fftfreq(length)[region.key[axis]], shift[axis]).astype(dtype)
        block[..., -1] *= module_of(block).asarray(gain).reshape(-1, *[1] * len(shape[axis + 1 :]))
    return block


def _spline_gain(frequencies: NDArray[Any], shift: float) -> Any:
    """What a shift by cubic splines, as in `scipy.ndimage.shift`, does to each frequency."""
    knots = math.floor(shift) + np.arange(-1, 3)
    distances = abs(knots - shift)
    weights = ((2 - distances) ** 3 - 4 * (1 - distances).clip(0) ** 3) / 6
    turns = 2 * np.pi * frequencies
    return np.exp(-1j * np.outer(turns, knots)) @ weights * 3 / (2 + np.cos(turns))


def _corners(shape: Sequence[int], shift: NDArray[Any]) -> Iterator[tuple[range, ...]]:
    edges = zip(np.round(shift % shape).astype(int).tolist(), shape, strict=True)
    return itertools.product(*((range(edge), range(edge, length)) for edge, length in edges))


def _sums(shape: Sequence[int], region: Region, block: Block, shift: NDArray[Any]) -> NDArray[Any]:
    """For each corner, those of both images, of their squares, and of their product."""
    rows = []
    for corner in _corners(shape, shift):
        spans = zip(corner, region.start, strict=False)
        part = block[tuple(slice(max(s.start - at, 0), max(s.stop - at, 0)) for s, at in spans)]
        a, b = (part[..., n].astype(complex).ravel() for n in range(2))
        products = (module_of(block).vdot(x, y) for x, y in ((a, a), (b, b), (a, b)))
        rows.append([*map(complex, (a.sum(), b.sum(), *products))] if a.size else [0] * 5)
    return np.array(rows, complex)


@np.errstate(invalid="ignore", divide="ignore")
def _best(
    shape: Sequence[int],
    real: np.dtype[Any],
    sums: NDArray[Any],
    shift: NDArray[Any],
    energies: NDArray[Any],
) -> Any:
    counts = np.array([Region(corner).size for corner in _corners(shape, shift)])
    totals, squares, products = sums[:, :2].T, sums[:, 2:4].T.real, sums[:, 4]
    spreads = squares - abs(totals) ** 2 / counts
    noise = _FLAT * squares.sum(axis=1) + (10 * np.finfo(real).eps) ** 2 * energies
    varies = (counts > 2) & (spreads > np.outer(noise, counts / counts.sum())).all(axis=0)
    if not varies.any():
        warn(GPUArraysWarning("the images vary in no overlap, so the shift stays ambiguous"))
        return shift
    covariances = (products - totals[0].conj() * totals[1] / counts).real
    correlations = np.where(varies, covariances / np.sqrt(spreads.prod(axis=0)), -np.inf)
    best = np.argmax(counts * (correlations >= correlations.max() - _TIE))
    is_first = np.equal(np.unravel_index(best, [2] * len(shape)), 0)
    return shift % shape - is_first * shape
