"""Plans the levels of an image, with their chunks and shards, for any container."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from dask.array.core import normalize_chunks

from gpuarrays.errors import ArgumentError
from gpuarrays.model import Chunks, Device, Region, grid_shape
from gpuarrays.model.axes import AXIS_TYPES, guess_axes
from gpuarrays.workers.target import block_size
from gpuarrays.writing.halve import Method, halved
from gpuarrays.writing.image import Image
from gpuarrays.writing.options import Options

Index = tuple[int, ...]

_CHUNK_EDGE = 512
"""nvCOMP is as fast here as at 256, and a viewer needs a quarter of the requests."""
_LARGEST_CHUNK = 4 << 20
_LARGEST_SHARD = 256 << 20
"""A few shards of this size keep a GPU busy. Larger ones only make a resume repeat more."""
_SMALLEST_JPEG = 128
"""In a smaller chunk, the tables would take up much of the room."""


@dataclass(frozen=True)
class Tiling:
    """What a container asks of the chunks."""

    edge: int = _CHUNK_EDGE
    """Unless the user gives one."""
    multiple: int = 1
    """Of a chunk's height and width."""
    samples: bool = False
    """Whether a chunk holds all the channels."""
    copied: tuple[int, int] | None = None
    """The height and width of the source's tiles, if those are level 0's chunks."""


@dataclass(frozen=True)
class Resolution:
    """One level. A *chunk* is what is compressed as one, and a *shard* what one task writes."""

    axes: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: float
    plane: tuple[int, ...]
    """The neighbouring axes, two unless there is only one, along which chunks are cut."""
    chunk: tuple[int, ...]
    shard: tuple[int, ...]

    @property
    def shards(self) -> Chunks:
        return tuple(normalize_chunks(self.shard, self.shape))

    def region(self, index: Index) -> Region:
        steps = zip(index, self.shard, strict=True)
        return Region(tuple(range(n * step, (n + 1) * step) for n, step in steps)).clip(self.shape)


@dataclass(frozen=True)
class Pyramid:
    image: Image
    order: tuple[int | None, ...]
    """For each stored axis, which of the image's it is. None adds one of length 1."""
    levels: tuple[Resolution, ...]
    method: Method = "mean"

    @classmethod
    def plain(cls, image: Image, options: Options, tiling: Tiling) -> Self:
        """One level, with its axes as they are."""
        axes, ndim = image.axes or guess_axes(image.array.shape), image.array.ndim
        first = max(axes.find("yx"), axes.find("xy"))
        plane = (first, first + 1) if first >= 0 and ndim > 1 else tuple(range(ndim)[-2:])
        order = tuple(range(ndim))
        return cls(image, order, (_base(image, order, image.axes, plane, options, tiling),))

    @classmethod
    def multiscale(cls, image: Image, options: Options, tiling: Tiling, like: str = "") -> Self:
        """Levels that halve y and x. It also gets the axes in `like`."""
        axes, order = stored_axes(image, like)
        plane = len(axes) - 2, len(axes) - 1
        levels = [base := _base(image, order, axes, plane, options, tiling)]
        chunk, count = base.chunk, options.levels or _count_levels(base.shape[-2:])
        if tiling.copied and (
            min(chunk[-2:]) < _SMALLEST_JPEG or max(chunk[-2:]) > 4 * min(chunk[-2:])
        ):
            chunk = (*chunk[:-2], _CHUNK_EDGE, _CHUNK_EDGE)
        for _ in range(1, count):
            shape = (*base.shape[:-2], *map(halved, levels[-1].shape[-2:]))
            chunk = _rounded(tuple(map(min, chunk, shape)), plane, tiling.multiple)
            shard = tuple(map(min, _cover(base.shard, chunk), _cover(shape, chunk)))
            if chunk[-2:] != tuple(map(min, base.chunk, shape))[-2:]:
                most = options.shard_size // base.dtype.itemsize
                shard = choose_shard(shape, plane, chunk, base.shard, most)
            levels.append(replace(base, shape=shape, chunk=chunk, shard=shard))
        return cls(image, order, tuple(levels), _method(image, options))


def stored_axes(image: Image, like: str = "") -> tuple[str, tuple[int | None, ...]]:
    """The letters of a multiscale's axes, and its `order`."""
    own = image.axes or ""
    axes = "".join(axis for axis in AXIS_TYPES if axis in own + like)
    return axes, tuple(own.index(axis) if axis in own else None for axis in axes)


def _method(image: Image, options: Options) -> Method:
    if options.downsample == "mean" and image.description.label is not None:
        raise ArgumentError("the mean of labels is no label, so downsample cannot be 'mean'")
    return options.downsample or ("mode" if image.description.is_discrete(image.dtype) else "mean")


def _count_levels(plane: tuple[int, ...]) -> int:
    """Until a viewer can show the coarsest at once."""
    return 1 + ((max(plane) - 1) // _CHUNK_EDGE).bit_length()


def _base(
    image: Image,
    order: tuple[int | None, ...],
    axes: str | None,
    plane: tuple[int, ...],
    options: Options,
    tiling: Tiling,
) -> Resolution:
    dtype = image.dtype
    shape, native = (
        tuple(1 if axis is None else lengths[axis] for axis in order)
        for lengths in (image.array.shape, image.native_chunks)
    )
    chunk = choose_chunk(shape, plane, dtype.itemsize, options.chunks, tiling.edge)
    chunk = _rounded(chunk, plane, tiling.multiple)
    if tiling.copied:
        chunk = (*chunk[:-2], *tiling.copied)
    if tiling.samples and axes:
        chunk = tuple(n if a == "c" else m for a, n, m in zip(axes, shape, chunk, strict=True))
    shard = choose_shard(shape, plane, chunk, native, options.shard_size // dtype.itemsize)
    return Resolution(axes, shape, dtype, image.fill, plane, chunk, shard)


def default_shard_size(device: Device) -> int:
    """The bytes that a shard holds at most before compression."""
    return min(_LARGEST_SHARD, block_size(device))


def choose_chunk(
    shape: Sequence[int], plane: Sequence[int], itemsize: int, edge: int | None, default: int
) -> tuple[int, ...]:
    """A square of one plane, with all of the axes that follow the plane's."""
    trailing = shape[plane[-1] + 1 :]
    if edge is None:
        edge = default ** (2 // len(plane))
        while edge > 1 and edge ** len(plane) * math.prod(trailing) * itemsize > _LARGEST_CHUNK:
            edge //= 2
    return (*(1,) * plane[0], *(min(edge, shape[axis]) for axis in plane), *trailing)


def choose_shard(
    shape: Sequence[int],
    plane: Sequence[int],
    chunk: Sequence[int],
    native: Sequence[int],
    most: int,
) -> tuple[int, ...]:
    """Up to `most` values, or else a few chunks.

    It first takes in the planes that the input makes together, as `native` tells. Then it doubles
    along y and x, so that one level's shards halve into the next one's, and then along the rest.
    """
    shard, whole = list(chunk), _cover(shape, chunk)

    def grow(axis: int, to: int) -> None:
        room = most // (math.prod(shard) // shard[axis])
        shard[axis] = max(shard[axis], min(to, whole[axis], room // chunk[axis] * chunk[axis]))

    for axis in plane:  # An odd edge would not halve.
        shard[axis] = min(whole[axis], shard[axis] * (1 + shard[axis] % 2))
    for axis in reversed(range(plane[0])):
        grow(axis, native[axis])
    while short := [axis for axis in reversed(plane) if shard[axis] < whole[axis]]:
        axis = min(short, key=shard.__getitem__)
        doubled = min(whole[axis], 2 * shard[axis])
        if math.prod(shard) // shard[axis] * doubled > most:
            return tuple(shard)
        shard[axis] = doubled
    for axis in reversed(range(plane[0])):
        grow(axis, whole[axis])
    return tuple(shard)


def _cover(shape: Sequence[int], chunk: Sequence[int]) -> tuple[int, ...]:
    """A shape rounded up to whole chunks."""
    return tuple(map(operator.mul, grid_shape(shape, chunk), chunk))


def _rounded(chunk: Sequence[int], plane: Sequence[int], multiple: int) -> tuple[int, ...]:
    return _cover(chunk, [multiple if axis in plane else 1 for axis in range(len(chunk))])
