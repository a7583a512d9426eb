"""Averages an RGB image of any size down to one that the host can judge whole."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import numpy as np

from gpuarrays.color.planes import Colours, Plane
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_axis, as_real_array
from gpuarrays.graph.find_source import source_of
from gpuarrays.graph.summary import summarise
from gpuarrays.model import Block, Device, Region
from gpuarrays.runtime.arrays import as_computable, device_of, module_of, to_host

_PIXELS = 1 << 22
_SCALES = (255, 1023, 4095, 16383, 65535)
"""Cameras of 10, 12 and 14 bits store their values in 16."""


@dataclass(frozen=True)
class Picture:
    """An RGB or RGBA array. Its other axes, such as focal planes, show the same place."""

    array: Any
    plane: tuple[int, int]
    """The positions of y and x, in the array's order."""
    channel_axis: int

    @classmethod
    def of(cls, image: Any, channel_axis: int) -> "Picture":
        array = as_real_array(image)
        axis = as_axis(channel_axis, array.ndim, "channel_axis")
        if array.ndim < 3 or array.shape[axis] not in (3, 4) or not array.size:
            raise ArgumentError(
                f"expected an RGB or RGBA image, with its channels along "
                f"channel_axis={channel_axis}, but the shape is {array.shape}"
            )
        *_, down, across = (n for n in range(array.ndim) if n != axis)
        return cls(array, (down, across), axis)

    @classmethod
    def with_axes(cls, array: Any, axes: str) -> "Picture":
        if "c" not in axes or array.shape[axes.index("c")] not in (3, 4):
            raise ArgumentError(f"expected an RGB slide, not one of {axes} {array.shape}")
        down, across = sorted(map(axes.index, "yx"))
        return cls(as_real_array(array), (down, across), axes.index("c"))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in self.plane)


@dataclass(frozen=True)
class Overview:
    colours: Colours
    factor: int
    """How many of the picture's pixels lie along one of these."""
    scale: float
    """The picture's value that 1 stands for."""
    device: Device
    """Where the picture's blocks are."""


def overview_of(picture: Picture, pixels: int = _PIXELS) -> Overview:
    """It is computed now. Sums of integers are exact, so the chunks make no difference."""
    array, shape = picture.array, picture.shape
    factor = math.ceil(math.sqrt(math.prod(shape) / pixels))
    function = partial(_sums, (picture.channel_axis, *picture.plane), factor)
    (parts,) = dask.compute(summarise(function, _joined, [array], 2 * array.itemsize + 8))

    rows, columns = (np.diff([*range(0, n, factor), n]) for n in shape)
    channels = array.shape[picture.channel_axis]
    means = np.zeros((channels, len(rows), len(columns)), parts[0].sums.dtype)
    for part in parts:
        means[Region.whole(part.sums.shape).shift(part.corner).key] += part.sums
    means /= np.outer(rows, columns) * (array.size // channels // math.prod(shape))
    colours = np.nan_to_num(means[:3], copy=False, posinf=0, neginf=0).astype("f4", copy=False)
    if channels == 4 and means[3].any():
        colours *= means[3] > 0  # What is transparent becomes black padding.
    scale = _scale(array.dtype, float(colours.max()))
    colours /= scale
    source = source_of(array) if dask.is_dask_collection(array) else None
    return Overview(colours.clip(0, 1), factor, scale, source.device if source else parts[0].device)


def _scale(dtype: np.dtype[Any], brightest: float) -> float:
    """Filtering makes floats overshoot their scale a little."""
    scales = (1, *_SCALES) if dtype.kind in "bf" else _SCALES
    slack = 2 if dtype.kind == "f" else 1
    return float(next((scale for scale in scales if brightest <= slack * scale), brightest))


@dataclass(frozen=True)
class _Part:
    corner: tuple[int, ...]
    sums: Plane
    device: Device

    def __sizeof__(self) -> int:
        return int(self.sums.nbytes)


def _sums(axes: tuple[int, ...], factor: int, region: Region, block: Block) -> list[_Part]:
    xp, corner = module_of(block), [region.start[axis] for axis in axes]
    sums = as_computable(block)
    if others := tuple(axis for axis in range(block.ndim) if axis not in axes):
        sums = sums.sum(others, float, keepdims=True)
    for n, axis in enumerate(axes[1:] if factor > 1 else (), 1):
        corner[n], before = divmod(corner[n], factor)
        after = -(before + sums.shape[axis]) % factor
        if before or after:
            sums = xp.pad(
                sums, [(before, after) if a == axis else (0, 0) for a in range(sums.ndim)]
            )
        squares = (*sums.shape[:axis], -1, factor, *sums.shape[axis + 1 :])
        sums = sums.reshape(squares).sum(axis + 1, float)
    on_host = to_host(sums).transpose(*others, *axes)[(0,) * len(others)]
    exact = on_host.astype(np.result_type(on_host.dtype, "f4"), order="C")
    return [_Part(tuple(corner), exact, device_of(block))]


def _joined(lists: Sequence[list[_Part]]) -> list[_Part]:
    return list(itertools.chain(*lists))
