"""Richardson-Lucy deconvolution, in rounds of iterations within blocks."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import format_bytes
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError, DeviceMemoryError, GPUArraysWarning
from gpuarrays.fft import cufft
from gpuarrays.fft.passes import real_dtype
from gpuarrays.fft.rounds import plan_rounds
from gpuarrays.graph import BlockOp, dataarrays, map_regions, small_array
from gpuarrays.graph.arguments import as_integer, as_number, as_real_array
from gpuarrays.graph.arrays import to_host_unmasked
from gpuarrays.graph.build import as_lazy
from gpuarrays.graph.find_source import chain_for, planned_device
from gpuarrays.graph.halo import Halo
from gpuarrays.graph.windows import Window, sizes_of
from gpuarrays.model import Block, Region, along
from gpuarrays.runtime.arrays import device_of, meta_for, module_of, to_device
from gpuarrays.runtime.memory import device_budget
from gpuarrays.workers.target import block_size
from gpuarrays.workers.warn import warn

_FIRST_ESTIMATE, _LEAST_BLUR = 0.5, 1e-12
"""scikit-image's."""
_WORKING_COPIES = 9
"""The image, the estimate, two gains, two plans, a transform's two sides, and the result."""
_BLOCKS_PER_WINDOW = 2
_MOST_BLOCKS_HELD = 4
"""A larger image waits on the host between rounds, and so does its estimate."""
_EXCHANGE, _EXCHANGE_THROUGH_HOST = 2, 30
"""In the time of one iteration."""
_MOST_AXES = 3
_CLIPPED = (
    "richardson_lucy clips its result to [-1, 1], and this image is not scaled to that range. "
    "Pass clip=False to keep its values"
)


@dataarrays.deconvolved
def richardson_lucy(
    image: Any,
    psf: Any,
    num_iter: int = 50,
    clip: bool = True,
    filter_epsilon: float | None = None,
) -> Any:
    """Undo a known blur, as `skimage.restoration.richardson_lucy`.

    Parameters
    ----------
    image
        A dask, CuPy or NumPy array of finite numbers, which is 0 beyond its edges. Integers become
        double and are not scaled, so convert pixels to float32 first to halve the memory.
    psf
        The point spread function, with as many axes. It may be longer than 1 along up to three of
        them; along the others, such as time, each plane or volume is restored by itself. It is
        computed now, and travels with each task.
    num_iter
        The number of iterations. More give a sharper result, with more noise.
    clip
        Whether to limit the result to [-1, 1]. Pass False for counts from a camera. An image of
        integers, or one with values beyond that range, otherwise gives a warning.
    filter_epsilon
        Where the blurred estimate is below this, the image is taken as 0 and is not divided by it.

    Returns
    -------
    array
        Of the same kind as `image`, on the same device. A lazy one has chunks that suit the halo.

    Examples
    --------
    >>> sharp = ga.fft.richardson_lucy(haematoxylin, point_spread, num_iter=10, clip=False)
    """
    array, kernel = as_real_array(image), as_real_array(small_array("psf", psf))
    if kernel.ndim != array.ndim or not (kernel.size and array.size and array.ndim):
        raise ArgumentError(
            f"image {array.shape} and psf {kernel.shape} need as many axes, and none empty"
        )
    if sum(length > 1 for length in kernel.shape) > _MOST_AXES:
        raise ArgumentError(f"psf may extend along {_MOST_AXES} axes at most, not {kernel.shape}")
    if not np.isfinite(kernel).all():
        raise ArgumentError("psf must be finite")
    num_iter = as_integer("num_iter", num_iter, 0)
    least = as_number("filter_epsilon", filter_epsilon or 0)
    if clip and array.dtype.kind in "iu":
        warnings.warn(_CLIPPED, GPUArraysWarning, stacklevel=3)
    real = real_dtype(array.dtype)
    job = _Round(array.shape, real, kernel.astype(real), num_iter, bool(clip), least, array.shape)
    return _in_rounds(job, array)


def _in_rounds(job: "_Round", array: Any) -> Any:
    is_lazy = isinstance(array, da.Array)
    device = planned_device(array) if is_lazy else device_of(array)
    values = block_size(device) // job.dtype.itemsize
    through_host = device == "cuda" and array.size > _MOST_BLOCKS_HELD * values
    exchange = _EXCHANGE_THROUGH_HOST if through_host else _EXCHANGE
    plan = plan_rounds(job.shape, job.reach, job.count, _BLOCKS_PER_WINDOW * values, exchange)
    if plan.block == job.shape and not is_lazy:
        return map_regions(job, array)

    chunks, inputs = normalize_chunks(plan.block, job.shape), [as_lazy(array)]
    host = partial(meta_for, "cpu", array.ndim)
    if through_host and is_lazy and not chain_for(array, chunks):
        # Windows arrive on the first input's device, so a single value there leads the image.
        lead = da.zeros((1,) * array.ndim).map_blocks(
            to_device, device, meta=meta_for(device, array.ndim, float)
        )
        inputs = [lead, array.map_blocks(to_host_unmasked, meta=host(array.dtype))]
    job, estimate = replace(job, block=plan.block, has_lead=len(inputs) > 1), list[Any]()
    for number, count in enumerate(plan.iterations, 1):
        step = replace(
            job, count=count, is_first=number == 1, is_last=number == len(plan.iterations)
        )
        result = map_regions(step, *inputs, *estimate, chunks=chunks)
        # Either function also ends a fused chain, in which the rounds' halos would add up.
        keep, meta = (to_host_unmasked, host(job.dtype)) if through_host else (_same, result._meta)
        estimate = [result.map_blocks(keep, meta=meta)]
    return result if is_lazy else result.compute(scheduler="threads")


def _same(block: Block) -> Block:
    return block


@dataclass(frozen=True, eq=False)
class _Round(BlockOp):
    """Some iterations, from the image and from the estimate of any earlier round."""

    psf: NDArray[Any]
    count: int
    clip: bool
    filter_epsilon: float
    block: tuple[int, ...]
    has_lead: bool = False
    """Whether an input comes before the image, only to give the device."""
    is_first: bool = True
    is_last: bool = True

    @property
    def axes(self) -> tuple[int, ...]:
        """Those to transform."""
        return tuple(a for a, k in enumerate(self.psf.shape) if k > 1) or (0,)

    @property
    def reach(self) -> tuple[int, ...]:
        """That of one iteration, which convolves twice."""
        return tuple(length // 2 * 2 for length in self.psf.shape)

    @property
    def halo(self) -> Halo:
        return Halo(self.shape, tuple(self.count * reach for reach in self.reach), (), ())

    def needs(self, region: Region) -> Sequence[Window]:
        lead: list[Window] = [[[range(1)]] * len(self.shape)] * self.has_lead
        return lead + [self.halo.window(region)[0]] * (1 if self.is_first else 2)

    def working_bytes(self, region: Region) -> int:
        shape = [*map(sum, sizes_of(self.halo.window(region)[0]))]
        return _WORKING_COPIES * math.prod(self._padded(shape)) * self.dtype.itemsize

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        return self.block

    def apply(self, region: Region, *windows: Block) -> Block:
        image, *estimate = windows[self.has_lead :]
        if not region.size:
            return module_of(image).empty(region.shape, self.dtype)
        self._check(region, image)
        result = self._iterate(image, *estimate)[self.halo.window(region)[1].key]
        return result.clip(-1, 1) if self.clip and self.is_last else result.copy()

    def _check(self, region: Region, image: Block) -> None:
        if device_of(image) == "cuda" and (size := self.working_bytes(region)) > device_budget():
            raise DeviceMemoryError(
                f"a psf of {self.psf.shape} needs {format_bytes(size)} for a block with its halo, "
                f"and the device budget is {format_bytes(device_budget())}. Crop the psf, or "
                "raise gpuarrays.device-budget"
            )
        if self.is_first and image.dtype.kind == "f":
            # A transform would carry NaN across this window, and so show where the blocks are.
            if not math.isfinite(peak := float(abs(image).max())):
                raise ArgumentError("the image holds NaN or infinity; replace those values first")
            if self.clip and peak > 1:
                warn(GPUArraysWarning(_CLIPPED))

    def _padded(self, shape: Sequence[int]) -> list[int]:
        """Long enough that the PSF wraps round only into zeros."""
        from scipy.fft import next_fast_len

        return [
            2 * next_fast_len(-(-max(n + k // 2, k) // 2), real=True) if axis in self.axes else n
            for axis, (n, k) in enumerate(zip(shape, self.psf.shape, strict=True))
        ]

    def _iterate(self, window: Block, start: Block = _FIRST_ESTIMATE) -> Block:
        xp, lengths = module_of(window), self._padded(window.shape)
        # The transformed axes go last in memory, so that the others are cuFFT's batch.
        last = tuple(range(window.ndim - len(self.axes), window.ndim))
        order = sorted(range(window.ndim), key=lambda axis: axis in self.axes)

        def in_order(stored: Block) -> Block:
            return xp.moveaxis(stored, last, self.axes)

        def padded(values: Block, shape: Sequence[int] = window.shape) -> Block:
            stored = xp.zeros([lengths[axis] for axis in order], self.dtype)
            in_order(stored)[Region.whole(shape).key] = values
            return stored

        def gain_of(psf: NDArray[Any]) -> Block:
            shape = [k if a in self.axes else lengths[a] for a, k in enumerate(psf.shape)]
            to_origin = [-((psf.shape[axis] - 1) // 2) for axis in self.axes]
            return forward(xp.roll(padded(xp.asarray(psf), shape), to_origin, last), norm="forward")

        def blur(spectrum: Block, gain: Block) -> Block:
            spectrum *= gain
            return back(spectrum, norm="forward", overwrite_x=True)

        def ratio() -> Block:
            blurred = blur(forward(estimate), gain)
            blurred += _LEAST_BLUR
            if self.filter_epsilon:
                xp.copyto(blurred, self.dtype.type("inf"), where=blurred < self.filter_epsilon)
            for axis in self.axes:
                in_order(blurred)[along(axis, slice(window.shape[axis], None))] = 1
            return xp.divide(image, blurred, out=blurred)

        image = padded(window)
        forward, back = _transforms(image, last)
        gain, mirrored = gain_of(self.psf), gain_of(np.flip(self.psf))
        estimate = padded(start)
        for _ in range(self.count):
            estimate *= blur(forward(ratio()), mirrored)
        return in_order(estimate)


def _transforms(like: Block, axes: tuple[int, ...]) -> Sequence[Callable[..., Block]]:
    """SciPy's `rfftn` and `irfftn` for arrays like this one, along its last axes."""
    if device_of(like) == "cuda":
        return cufft.real_transforms(like, axes)
    from scipy import fft

    return partial(fft.rfftn, axes=axes), partial(fft.irfftn, s=like.shape[axes[0] :], axes=axes)
