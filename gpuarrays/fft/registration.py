"""The shift between two images, from the peak of their cross-correlation.

The images go through every transform as one array, with the pair along its last axis. Otherwise
one spectrum would wait in memory for the other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from numpy.typing import NDArray

from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError
from gpuarrays.fft.disambiguation import disambiguated
from gpuarrays.fft.passes import real_dtype
from gpuarrays.fft.slabs import transform_images
from gpuarrays.graph import BlockOp, dataarrays, map_regions
from gpuarrays.graph.arguments import as_array, as_number
from gpuarrays.graph.build import as_lazy
from gpuarrays.graph.chunks import without_empty
from gpuarrays.graph.find_source import planned_device
from gpuarrays.graph.summary import as_one_block, summarise, then
from gpuarrays.graph.windows import Window, window_of
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import device_of, module_of, to_host
from gpuarrays.workers.target import block_size

_MOST_BLOCKS_AT_ONCE = 4
"""Eager images with larger spectra than this are cut into blocks too."""
_MOST_UPSAMPLED = 1 << 25
_SEARCHED_PIXELS = 1.5
"""The width of the neighbourhood that is upsampled."""


@dataarrays.registered
def phase_cross_correlation(
    reference_image: Any,
    moving_image: Any,
    *,
    upsample_factor: float = 1,
    space: str = "real",
    disambiguate: bool = False,
    reference_mask: None = None,
    moving_mask: None = None,
    overlap_ratio: float = 0.3,
    normalization: str | None = "phase",
) -> tuple[Any, Any, Any]:
    """The shift that aligns two images, as `skimage.registration.phase_cross_correlation`.

    Parameters
    ----------
    reference_image, moving_image
        dask, CuPy or NumPy arrays of one shape, with finite values. Every axis is searched, so pick
        one channel. Integers are transformed in double precision, and float32 in half the memory.
    upsample_factor
        The shift is found to ``1 / upsample_factor`` of a pixel.
    space
        "real" for images, or "fourier" for their transforms by `fftn`.
    disambiguate
        A transform cannot tell a shift from one that differs by the image's length. By default the
        shorter is given. With True, it is the one for which the overlapping parts correlate best.
    reference_mask, moving_mask, overlap_ratio
        Masks are refused, and the ratio applies only to them.
    normalization
        "phase" weighs all frequencies alike, which suits images that differ in lighting. None is
        plain cross-correlation, which suits noisy or smooth images.

    Returns
    -------
    shift
        For each axis, how many pixels `moving_image` has to move to lie on `reference_image`.
    error
        The normalised RMS difference that remains. It is informative only with no `normalization`.
    phasediff
        The difference in global phase, which is 0 for images that are not negative.

    All three are on the host. They are lazy if either image is; compute them together.

    Examples
    --------
    >>> here, there = haematoxylin[:512, :512], haematoxylin[20:532, 7:519]
    >>> shift, error, phase = ga.fft.phase_cross_correlation(here, there, upsample_factor=10)
    >>> shift.compute().round().tolist()
    [20.0, 7.0]
    """
    if reference_mask is not None or moving_mask is not None:
        raise ArgumentError(
            "masks are not supported. Crop both images to a valid part, fill what is masked with "
            "the mean, or give a coarse level to scikit-image's phase_cross_correlation"
        )
    images = [as_array(reference_image), as_array(moving_image)]
    shape, other = (image.shape for image in images)
    if shape != other or not shape or 0 in shape:
        raise ArgumentError(f"the images need one shape that is not empty, not {shape} and {other}")
    space = choice("space", space.lower() if isinstance(space, str) else space, ("real", "fourier"))
    choice("normalization", normalization, ("phase", None))
    factor = as_number("upsample_factor", upsample_factor, 1)
    if (searched := math.ceil(_SEARCHED_PIXELS * factor) ** len(shape)) > _MOST_UPSAMPLED:
        raise ArgumentError(f"upsample_factor={factor:g} would search {searched:,} shifts")

    pair = _paired(*images)
    real = real_dtype(pair.dtype)
    found = _register(pair, space == "real", normalization == "phase", factor, disambiguate)
    results = (
        as_one_block(then(itemgetter(n), found), size, real, "cpu")
        for n, size in enumerate([(len(shape),), (), ()])
    )
    if any(isinstance(image, da.Array) for image in images):
        shift, error, phase = results
    else:
        shift, error, phase = dask.compute(*results, scheduler="threads")
    return shift, error, phase


def _paired(first: Any, second: Any) -> Any:
    real = real_dtype(first.dtype, second.dtype)
    same = first.dtype == second.dtype
    dtype = np.result_type(first.dtype, second.dtype, first.dtype if same else real)
    op, spectral = _Pair((*first.shape, 2), dtype), np.result_type(real, np.complex64)
    is_lazy = isinstance(first, da.Array)
    size = block_size(planned_device(first) if is_lazy else device_of(first))
    is_small = math.prod(op.shape) * spectral.itemsize <= _MOST_BLOCKS_AT_ONCE * size
    if is_small and not (is_lazy or isinstance(second, da.Array)):
        return map_regions(op, first, second)
    given = (*without_empty(first.chunks), (2,)) if is_lazy else None
    chunks = normalize_chunks((*["auto"] * first.ndim, 2), op.shape, size, spectral, given)
    return map_regions(op, as_lazy(first), second, chunks=chunks)


@dataclass(frozen=True, eq=False)
class _Pair(BlockOp):
    def needs(self, region: Region) -> Sequence[Window]:
        return [window_of(region)[:-1]] * 2

    def apply(self, region: Region, *windows: Block) -> Block:
        pair = module_of(windows[0]).empty(region.shape, self.dtype)
        for place, number in enumerate(region.spans[-1]):
            pair[..., place] = windows[number]
        return pair

    def working_bytes(self, region: Region) -> int:
        return region.size * self.dtype.itemsize

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        return (*map(max, *inputs), 1)


@dataclass(frozen=True, eq=False)
class _CrossPower(BlockOp):
    is_phase: bool

    def needs(self, region: Region) -> Sequence[Window]:
        return [[*window_of(region), [range(2)]]]

    @np.errstate(invalid="ignore")
    def apply(self, region: Region, *windows: Block) -> Block:
        product = windows[0][..., 1].astype(self.dtype).conj()
        product *= windows[0][..., 0]
        if self.is_phase:
            product /= abs(product).clip(100 * np.finfo(self.dtype).eps, None)
        return product

    def working_bytes(self, region: Region) -> int:
        return 2 * region.size * self.dtype.itemsize


class _Peak(NamedTuple):
    place: tuple[int, ...]
    value: complex


def _register(pair: Any, is_real: bool, is_phase: bool, factor: float, disambiguate: bool) -> Any:
    """A summary that holds the three results."""
    shape, real = pair.shape[:-1], real_dtype(pair.dtype)
    spectral = np.result_type(real, np.complex64)
    spectra = transform_images("fft", pair, len(shape)) if is_real else pair
    chunks = spectra.chunks[:-1] if isinstance(spectra, da.Array) else None
    product = map_regions(_CrossPower(shape, spectral, is_phase), spectra, chunks=chunks)
    correlation = transform_images("ifft", product, len(shape))
    peak = summarise(_peak_of, _highest, [correlation], spectral.itemsize)
    energies = summarise(_energies, sum, [pair], spectral.itemsize)
    # By Parseval's theorem, these are the energies of the images.
    energies = then(partial(_checked, 1 if is_real else math.prod(shape)), energies)
    shift = then(partial(_signed, shape), peak)
    if factor != 1:
        width = math.ceil(_SEARCHED_PIXELS * factor)
        places = then(partial(_places_round, factor, width), shift)
        size = _upsampling_bytes(width, getattr(product, "chunksize", shape), spectral)
        upsampled = summarise(partial(_upsampled, shape), sum, [product], size, places)
        peak = then(partial(_peak_of, Region.whole([width] * len(shape))), upsampled)
        shift = then(partial(_place_of, shape), peak, places)
    if disambiguate:
        shift = disambiguated(spectra, shift, energies)
    # scikit-image leaves the upsampled correlation and its energies unscaled.
    scale = 1 if factor == 1 else math.prod(shape)
    return then(partial(_results, real, scale), shift, peak, energies)


def _peak_of(region: Region, block: Block) -> _Peak:
    index = tuple(map(int, np.unravel_index(int(abs(block).argmax()), block.shape)))
    return _Peak(tuple(np.add(index, region.start).tolist()), complex(block[index]))


def _highest(peaks: Sequence[_Peak]) -> _Peak:
    return min(peaks, key=lambda peak: (-abs(peak.value), peak.place))


def _energies(region: Region, block: Block) -> NDArray[Any]:
    energies = np.zeros(2)
    for place, number in enumerate(region.spans[-1]):
        part = block[..., place]
        sizes = (abs(part) if part.dtype.kind == "c" else part).astype(float)
        sizes *= sizes
        energies[number] = float(sizes.sum())
    return energies


def _checked(divisor: int, energies: NDArray[Any]) -> Any:
    if not np.isfinite(energies).all():
        raise ArgumentError("an image holds NaN or infinity; replace those values first")
    if not energies.all():
        raise ArgumentError("an image is 0 everywhere, so there is nothing to align")
    return energies / divisor


def _signed(shape: Sequence[int], peak: _Peak) -> NDArray[Any]:
    return np.array([at - n * (at > n // 2) for at, n in zip(peak.place, shape, strict=True)])


def _places_round(factor: float, width: int, shift: NDArray[Any]) -> Any:
    """For each axis, the shifts to try."""
    return (np.round(shift * factor)[:, None] + np.arange(width) - width // 2) / factor


def _place_of(shape: Sequence[int], peak: _Peak, places: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.equal(shape, 1), 0, places[range(len(shape)), peak.place])


def _upsampled(shape: Sequence[int], region: Region, block: Block, places: NDArray[Any]) -> Any:
    """A block's share of the inverse transform at those places, as a matrix product an axis."""
    xp = module_of(block)
    # With the longest axis first, no product is larger than both the block and the result.
    for axis in sorted(range(block.ndim), key=lambda axis: -region.shape[axis]):
        frequencies = xp.asarray(np.fft.fftfreq(shape[axis])[region.key[axis]])
        waves = xp.exp(xp.asarray(2j * np.pi * places[axis])[:, None] * frequencies)
        block = xp.moveaxis(xp.tensordot(waves.astype(block.dtype), block, (1, axis)), 0, axis)
    return to_host(block)


def _upsampling_bytes(width: int, block: Sequence[int], dtype: np.dtype[Any]) -> int:
    """For each value of a block: three products, and three matrices of waves."""
    products = max(math.prod(block), width ** len(block)) * dtype.itemsize
    waves = width * max(block) * np.dtype(complex).itemsize
    return math.ceil(3 * (products + waves) / math.prod(block))


def _results(
    real: np.dtype[Any], scale: int, shift: NDArray[Any], peak: _Peak, energies: NDArray[Any]
) -> tuple[Any, ...]:
    if not np.isfinite(peak.value):
        raise ArgumentError(f"the correlation overflows {real}; scale the images down first")
    error = math.sqrt(abs(1 - abs(peak.value / scale) ** 2 / energies.prod()))
    return shift.astype(real), real.type(error), real.type(np.angle(peak.value))
