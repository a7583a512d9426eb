"""Runs a list of stages over an image: as a formula on the GPU, and in slabs on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuarrays.color.bits import if_all_bits_are_used
from gpuarrays.color.section import LEAST_DARKNESS
from gpuarrays.color.stages import Stage, affine, clip, in_turn, spare_glass
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Stencil, apply_stencil
from gpuarrays.graph.arguments import as_axis, as_dtype, as_real_array
from gpuarrays.model import Block, Region
from gpuarrays.ndimage.arguments import real_dtype
from gpuarrays.pointwise import Formula, deferred, is_held, rounded
from gpuarrays.runtime.arrays import as_computable, cast

_HOST_SLAB = 1 << 15
"""Pixels that stay in a core's cache through all the stages."""
_BRIGHTEST = 2
"""Filtering makes floats overshoot 1 a little. Beyond this, their scale is another."""


def as_colour_image(image: Any, channel_axis: int) -> tuple[Any, int]:
    array = as_real_array(image)
    axis = as_axis(channel_axis, array.ndim, "channel_axis")
    if array.shape[axis] != 3:
        raise ArgumentError(
            f"expected 3 channels along channel_axis={channel_axis}, but the shape is {array.shape}"
        )
    return array, axis


def full_scale(dtype: np.dtype[Any]) -> int:
    """The value that stands for 1."""
    if dtype.kind in "iu" and dtype.itemsize > 2:
        raise ArgumentError(
            f"the scale of {dtype} colours is unknown, and its whole range would make them black; "
            "use astype('uint8') for 0 to 255, or divide to get floats from 0 to 1"
        )
    return np.iinfo(dtype).max if dtype.kind in "iu" else 1


def check_scale(block: Block) -> None:
    """Refuse floats that do not run from 0 to 1. NaN and infinity say nothing of that."""
    if not block.size:
        return
    if isinstance(block := deferred(block), np.ndarray) and abs(block).max() <= _BRIGHTEST:
        return
    if (reach := float(np.max(np.where(np.isfinite(block), abs(block), 0)))) > _BRIGHTEST:
        raise ArgumentError(
            f"floats have to be on a scale from 0 to 1, but these reach {reach:.4g}; if they run "
            "from 0 to 255, divide them by 255"
        )


def convert(
    image: Any,
    stages: Sequence[Stage],
    channel_axis: int,
    dtype: DTypeLike | None,
    channels: int = 3,
    *,
    is_rgb: bool = True,
) -> Any:
    """Run the stages on an image scaled as scikit-image scales it, and give floats."""
    array, axis = as_colour_image(image, channel_axis)
    single = array.dtype.kind == "f" and array.itemsize <= 4
    real = as_dtype("dtype", dtype or ("f4" if single else "f8"))
    if real.char not in "fd":
        raise ArgumentError(f"dtype must be float32 or float64, not {real}")
    stages, checked = (*_to_unit(array.dtype), *stages), is_rgb and array.dtype.kind == "f"
    return _Pipeline(stages, axis, real, real, checked).apply(array, channels)


def restain(image: Any, stages: Sequence[Stage], channel_axis: int, glass: Any, grey: float) -> Any:
    """Run stages that lead from RGB to RGB, and keep the image's dtype and scale.

    Pixels that are about as bright as `glass` become `grey`, since the stages would colour their
    noise.
    """
    array, axis = as_colour_image(image, channel_axis)
    dtype = array.dtype.newbyteorder("=")
    scale = full_scale(dtype)
    clear = spare_glass([*stages, clip(0, 1)], glass, grey, LEAST_DARKNESS, 2 * LEAST_DARKNESS)
    stages = (*_to_unit(dtype), clear, affine(scale))
    pipeline = _Pipeline(stages, axis, real_dtype(dtype, dtype), dtype, dtype.kind == "f")
    result = pipeline.apply(array, 3)
    if dtype.kind == "f" or dtype.itemsize == 1:
        return result
    return if_all_bits_are_used(result, array, axis, float(np.max(glass)) * scale)


def _to_unit(dtype: np.dtype[Any]) -> list[Stage]:
    scale = [affine(1 / full_scale(dtype))] if dtype.kind in "iu" else []
    return scale + [clip(-1)] * (dtype.kind == "i")


@dataclass(frozen=True)
class _Pipeline:
    stages: tuple[Stage, ...]
    axis: int
    real: np.dtype[Any]
    dtype: np.dtype[Any]
    checks_scale: bool

    def apply(self, array: Any, channels: int) -> Any:
        fuses = is_held(array.dtype) and is_held(self.dtype) and self.dtype != bool
        size = self.dtype.itemsize if fuses else array.itemsize + 2 * self.real.itemsize
        stencil = Stencil(self, self.dtype, (0,) * array.ndim, size, (), (self.axis,), fuses)
        box = Region.whole(array.shape).replace(self.axis, range(channels))
        return apply_stencil(stencil, array, box)

    def __call__(self, window: Block, place: Region) -> Block:
        if not isinstance(window, Formula):
            window = deferred(as_computable(window))
        return (self._as_formula if isinstance(window, Formula) else self._on_host)(window, place)

    def _as_formula(self, window: Formula, place: Region) -> Block:
        if self.checks_scale:
            check_scale(window)
        order = [self.axis, *(axis for axis in range(window.ndim) if axis != self.axis)]
        pixels = in_turn(self.stages, np.stack([*window.transpose(order)]).astype(self.real))
        pixels = pixels[place.key[self.axis]].transpose(np.argsort(order).tolist())
        return rounded(pixels, self.dtype)

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def _on_host(self, block: Block, place: Region) -> Block:
        pixels = np.moveaxis(block, self.axis, -1)
        flat, channels = pixels.reshape(-1, 3), place.key[self.axis]
        out = np.empty((len(flat), place.shape[self.axis]), self.dtype)
        for start in range(0, len(flat), _HOST_SLAB):
            slab = flat[start : start + _HOST_SLAB].T.astype(self.real, order="C")
            if self.checks_scale:
                check_scale(slab)
            slab = in_turn(self.stages, slab)
            out[start : start + _HOST_SLAB] = cast(slab[channels], self.dtype).T
        return np.moveaxis(out.reshape(*pixels.shape[:-1], -1), -1, self.axis)
