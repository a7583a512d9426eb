"""Plans the arrays that one image is written to: their levels, chunks and shards."""

import math
import operator
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from gpuarrays.codecs.encode import Compression
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Device, grid_shape
from gpuarrays.model.axes import AXIS_TYPES, guess_axes
from gpuarrays.workers.target import block_size
from gpuarrays.writing import ngff
from gpuarrays.writing.arrays import Codec, Compressed, ZarrArray
from gpuarrays.writing.halve import Method, halved
from gpuarrays.writing.image import Image
from gpuarrays.writing.jpeg import CopiedJpeg

Format = Literal["0.5", "0.4", "array"]
CodecName = Compression | Literal["copy"]

_CHUNK_EDGE = 512
"""nvCOMP is as fast here as at 256, and a viewer needs a quarter of the requests."""
_FILE_EDGE = 1024
"""In Zarr v2 each chunk is a file, and making files is what takes the time."""

_LARGEST_CHUNK = 4 << 20
_LARGEST_SHARD = 256 << 20
"""A few shards of this size keep a GPU busy. Larger ones only make a resume repeat more."""
_SMALLEST_JPEG = 128
"""In a smaller chunk, the tables would take up much of the room."""


@dataclass(frozen=True)
class Options:
    """How an image is to be stored, from checked arguments."""

    format: Format
    codec: CodecName
    chunks: int | None = None
    levels: int | None = None
    shard_size: int = 0
    """Zero until the default is settled."""
    downsample: Method | None = None
    properties: bool = False

    @property
    def zarr_format(self) -> int:
        return 2 if self.format == "0.4" else 3

    @property
    def lossless(self) -> Self:
        """For what is written beside the image."""
        return replace(self, codec="zstd") if self.codec == "copy" else self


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
                chunk = (*chunk[:-2], _CHUNK_EDGE, _CHUNK_EDGE)
        for number in range(1, count):
            shape = (*base.shape[:-2], *map(halved, levels[-1].shape[-2:]))
            chunk = tuple(map(min, chunk, shape))
            shard = tuple(map(min, _cover(base.shard, chunk), _cover(shape, chunk)))
            if chunk[-2:] != tuple(map(min, base.chunk, shape))[-2:]:
                most = options.shard_size // base.dtype.itemsize
                shard = choose_shard(shape, plane, chunk, base.shard, most)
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
    return 1 + ((max(plane) - 1) // _CHUNK_EDGE).bit_length()


def _array(
    image: Image,
    order: tuple[int | None, ...],
    axes: str | None,
    path: str,
    plane: tuple[int, ...],
    options: Options,
) -> ZarrArray:
    dtype = image.dtype
    shape, native = (
        tuple(1 if axis is None else lengths[axis] for axis in order)
        for lengths in (image.array.shape, image.native_chunks)
    )
    codec: Codec
    if options.codec == "copy":
        codec = CopiedJpeg.of(image.source, tuple(axis or 0 for axis in order), axes or "")
        chunk = codec.chunk
    else:
        codec = Compressed(options.codec)
        chunk = choose_chunk(
            shape, plane, dtype.itemsize, options.chunks, sharded=options.zarr_format == 3
        )
    shard = choose_shard(shape, plane, chunk, native, options.shard_size // dtype.itemsize)
    zarr_format = options.zarr_format
    return ZarrArray(path, zarr_format, axes, shape, dtype, image.fill, plane, chunk, shard, codec)


def default_shard_size(device: Device) -> int:
    """The bytes that a shard holds at most before compression."""
    return min(_LARGEST_SHARD, block_size(device))


def choose_chunk(
    shape: Sequence[int], plane: Sequence[int], itemsize: int, edge: int | None, *, sharded: bool
) -> tuple[int, ...]:
    """A square of one plane, with all of the axes that follow the plane's."""
    trailing = shape[plane[-1] + 1 :]
    if edge is None:
        edge = (_CHUNK_EDGE if sharded else _FILE_EDGE) ** (2 // len(plane))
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
