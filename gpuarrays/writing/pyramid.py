"""The arrays that one image is written to."""

import posixpath
from dataclasses import dataclass, replace
from typing import Self

from gpuarrays.errors import ArgumentError
from gpuarrays.model.axes import AXIS_TYPES, guess_axes
from gpuarrays.writing import geometry, ngff
from gpuarrays.writing.arrays import Codec, Compressed, ZarrArray
from gpuarrays.writing.halve import Method, halved
from gpuarrays.writing.image import Image
from gpuarrays.writing.jpeg import CopiedJpeg
from gpuarrays.writing.options import Options

_SMALLEST_JPEG = 128
"""In a smaller chunk, the tables would take up much of the room."""


@dataclass(frozen=True)
class Pyramid:
    image: Image
    order: tuple[int | None, ...]
    """For each stored axis, which of the image's it is. None adds one of length 1."""
    levels: tuple[ZarrArray, ...]
    measured: bool = False
    """Whether each channel's extremes are wanted."""
    method: Method = "mean"

    @classmethod
    def plain(cls, image: Image, path: str, options: Options) -> Self:
        """One array, with its axes as they are."""
        axes, ndim = image.axes or guess_axes(image.array.shape), image.array.ndim
        first = max(axes.find("yx"), axes.find("xy"))
        plane = (first, first + 1) if first >= 0 and ndim > 1 else tuple(range(ndim)[-2:])
        order = tuple(range(ndim))
        return cls(image, order, (_array(image, order, image.axes, path, plane, options),))

    @classmethod
    def multiscale(cls, image: Image, path: str, options: Options, like: str = "") -> Self:
        """Levels that halve y and x. It also gets the axes in `like`."""
        own = image.axes or ""
        axes = "".join(axis for axis in AXIS_TYPES if axis in own + like)
        order = tuple(own.index(axis) if axis in own else None for axis in axes)
        plane = len(axes) - 2, len(axes) - 1
        levels = [_array(image, order, axes, posixpath.join(path, "0"), plane, options)]
        base, codec = levels[0], levels[0].codec
        chunk, count = base.chunk, options.levels or _count_levels(base.shape[-2:])
        if isinstance(codec, CopiedJpeg) and count > 1:
            codec = codec.for_coarser_levels()
            if min(chunk[-2:]) < _SMALLEST_JPEG or max(chunk[-2:]) > 4 * min(chunk[-2:]):
                chunk = (*chunk[:-2], geometry.CHUNK_EDGE, geometry.CHUNK_EDGE)
        for number in range(1, count):
            shape = (*base.shape[:-2], *map(halved, levels[-1].shape[-2:]))
            chunk = tuple(map(min, chunk, shape))
            shard = tuple(map(min, geometry.cover(base.shard, chunk), geometry.cover(shape, chunk)))
            if chunk[-2:] != tuple(map(min, base.chunk, shape))[-2:]:
                most = options.shard_size // base.dtype.itemsize
                shard = geometry.choose_shard(shape, plane, chunk, base.shard, most)
            place = posixpath.join(path, str(number))
            levels.append(
                replace(base, path=place, shape=shape, chunk=chunk, shard=shard, codec=codec)
            )
        measured = image.description.label is None and ngff.needs_extremes(base.dtype)
        return cls(image, order, tuple(levels), measured, _method(image, options))


def _method(image: Image, options: Options) -> Method:
    if options.downsample == "mean" and image.description.label is not None:
        raise ArgumentError("the mean of labels is no label, so downsample cannot be 'mean'")
    return options.downsample or ("mode" if image.description.is_discrete(image.dtype) else "mean")


def _count_levels(plane: tuple[int, ...]) -> int:
    """Until a viewer can show the coarsest at once."""
    return 1 + ((max(plane) - 1) // geometry.CHUNK_EDGE).bit_length()


def _array(
    image: Image,
    order: tuple[int | None, ...],
    axes: str | None,
    path: str,
    plane: tuple[int, ...],
    options: Options,
) -> ZarrArray:
    dtype = image.dtype
    shape, grain = (
        tuple(1 if axis is None else lengths[axis] for axis in order)
        for lengths in (image.array.shape, image.grain)
    )
    codec: Codec
    if options.codec == "copy":
        codec = CopiedJpeg.of(image.source, tuple(axis or 0 for axis in order), axes or "")
        chunk = codec.chunk
    else:
        codec = Compressed(options.codec)
        chunk = geometry.choose_chunk(
            shape, plane, dtype.itemsize, options.chunks, sharded=options.zarr_format == 3
        )
    shard = geometry.choose_shard(shape, plane, chunk, grain, options.shard_size // dtype.itemsize)
    zarr_format = options.zarr_format
    return ZarrArray(path, zarr_format, axes, shape, dtype, image.fill, plane, chunk, shard, codec)
