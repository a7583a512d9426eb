"""Plans the levels of an image, with their chunks and shards, for any container."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from dask.array.core import normalize_chunks

from gpuarrays.errors import ArgumentError
from gpuarrays.formats.limits import LARGEST_TILE
from gpuarrays.model import Block, Chunks, Region, grid_shape
from gpuarrays.model.axes import AXIS_TYPES, guess_axes
from gpuarrays.writing.halve import Method
from gpuarrays.writing.image import Image
from gpuarrays.writing.options import Options
from gpuarrays.writing.scales import Scales, Zyx, as_zyx, is_deep

Index = tuple[int, ...]

_CHUNK_EDGE = 512
"""A viewer needs a quarter of the requests that it would at 256, and still reads little extra."""
_LARGEST_CHUNK = 4 << 20
_DEPTH = 64
"""Of a volume's chunks. A viewer decodes as many planes to show one."""
_DEEP_CHUNK = 32 << 20
"""Unless their depth is given, a volume's chunks are no deeper than this allows."""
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
    """The neighbouring axes, two unless there is only one, that span a plane."""
    chunk: tuple[int, ...]
    shard: tuple[int, ...]
    step: Zyx = (1, 1, 1)
    """How many samples of the level before make one."""

    @property
    def shards(self) -> Chunks:
        return tuple(normalize_chunks(self.shard, self.shape))

    @property
    def sample_axis(self) -> int | None:
        """Where chunks are flat: the channels' axis, if a chunk holds them all."""
        return next((axis for axis, edge in enumerate(self.chunk[:-2]) if edge > 1), None)

    def as_pixels(self, block: Block) -> Block:
        """With the samples of each pixel along a last axis."""
        axis = self.sample_axis
        return block[..., None] if axis is None else np.moveaxis(block, axis, -1)

    def shrunk(self, step: Zyx) -> Chunks:
        """What is left of the `shards` in the next level."""
        steps = _with_sizes(
            [1] * len(self.shape), self.axes or "", dict(zip("zyx", step, strict=True))
        )
        return tuple(
            grid_shape(each, [by] * len(each)) for each, by in zip(self.shards, steps, strict=True)
        )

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
    def plain(
        cls, image: Image, options: Options, tiling: Tiling, scales: Scales | None = None
    ) -> Self:
        """One level, with its axes as they are."""
        axes, ndim = image.axes or guess_axes(image.array.shape), image.array.ndim
        first = max(axes.find("yx"), axes.find("xy"))
        plane = (first, first + 1) if first >= 0 and ndim > 1 else tuple(range(ndim)[-2:])
        order, scales = tuple(range(ndim)), scales or scales_of(image, 1)
        return cls(image, order, (_base(image, order, image.axes, plane, options, tiling, scales),))

    @classmethod
    def multiscale(
        cls,
        image: Image,
        options: Options,
        tiling: Tiling,
        like: str = "",
        scales: Scales | None = None,
    ) -> Self:
        """It also gets the axes in `like`. Without `scales`, it is stored plane by plane."""
        axes, order = stored_axes(image, like)
        plane = len(axes) - 2, len(axes) - 1
        scales = scales or scales_of(image, options.levels)
        levels = [base := _base(image, order, axes, plane, options, tiling, scales)]
        chunk, most = base.chunk, options.shard_size // base.dtype.itemsize
        steps, is_volume = _largest_steps(axes, plane, scales), _is_volume(axes, base.shape, scales)
        if tiling.copied and (
            min(chunk[-2:]) < _SMALLEST_JPEG or max(chunk[-2:]) > 4 * min(chunk[-2:])
        ):
            chunk = (*chunk[:-2], _CHUNK_EDGE, _CHUNK_EDGE)
        for lengths, step in [*scales.over(as_zyx(axes, base.shape))][1:]:
            shape = _with_sizes(base.shape, axes, dict(zip("zyx", lengths, strict=True)))
            chunk = _rounded(tuple(map(min, chunk, shape)), plane, tiling.multiple)
            shard = tuple(map(min, _cover(base.shard, chunk), _cover(shape, chunk)))
            if is_volume or chunk[-2:] != tuple(map(min, base.chunk, shape))[-2:]:
                finer = (levels[-1] if is_volume else base).shard
                shard = choose_shard(shape, plane, chunk, finer, most, steps, slabs=is_volume)
            levels.append(replace(base, shape=shape, chunk=chunk, shard=shard, step=step))
        return cls(image, order, tuple(levels), _method(image, options))


def scales_of(image: Image, count: int | None, *, volumes: bool = False) -> Scales:
    """Without `volumes`, only y and x are ever halved."""
    lengths, described = as_zyx(image.axes or "", image.array.shape), image.description
    has_z = not image.assumes_z or "z" in described.spacing
    is_volume = volumes and has_z and is_deep(lengths)
    return Scales.planned(lengths, described.calibrations, count, is_volume=is_volume)


def native_of(image: Image) -> tuple[int, ...]:
    """What a volume's shards take in first. A file's are the same on any device."""
    return image.source.native_chunks if image.source else image.native_chunks


def stored_axes(image: Image, like: str = "") -> tuple[str, tuple[int | None, ...]]:
    """The letters of a multiscale's axes, and its `order`."""
    own = image.axes or ""
    axes = "".join(axis for axis in AXIS_TYPES if axis in own + like)
    return axes, tuple(own.index(axis) if axis in own else None for axis in axes)


def _method(image: Image, options: Options) -> Method:
    if options.downsample == "mean" and image.description.label is not None:
        raise ArgumentError("the mean of labels is no label, so downsample cannot be 'mean'")
    return options.downsample or ("mode" if image.description.is_discrete(image.dtype) else "mean")


def _is_volume(axes: str | None, shape: Sequence[int], scales: Scales) -> bool:
    """The labels of a volume may be flat."""
    return scales.is_volume and as_zyx(axes or "", shape)[0] > 1


def _largest_steps(axes: str, plane: Sequence[int], scales: Scales) -> tuple[int, ...]:
    """Along each axis, between any two levels. In the plane it is at least 2."""
    most = dict(zip("zyx", np.max([each.step for each in scales.levels], 0).tolist(), strict=True))
    return tuple(max(most.get(axis, 1), 1 + (n in plane)) for n, axis in enumerate(axes))


def _base(
    image: Image,
    order: tuple[int | None, ...],
    axes: str | None,
    plane: tuple[int, ...],
    options: Options,
    tiling: Tiling,
    scales: Scales,
) -> Resolution:
    def stored(lengths: Sequence[int]) -> tuple[int, ...]:
        return tuple(1 if axis is None else lengths[axis] for axis in order)

    dtype, shape, asked = image.dtype, stored(image.array.shape), options.chunks
    letters, is_volume = axes or guess_axes(shape), _is_volume(axes, shape, scales)
    edge, z = asked if isinstance(asked, int) else None, letters.index("z") if is_volume else None
    given: dict[int, int] = {}
    if isinstance(asked, tuple | Mapping):
        _check_chunks(asked, image)
        if isinstance(asked, tuple):
            given = dict(enumerate(stored(asked)))
        else:
            given = {letters.index(axis): size for axis, size in asked.items()}
    chunk = choose_chunk(shape, plane, dtype.itemsize, edge, tiling.edge, z, given)
    if math.prod(chunk) * dtype.itemsize > LARGEST_TILE:
        raise ArgumentError(f"chunks of {chunk} are over 2 GiB, which is too large to read")
    chunk = _rounded(chunk, plane, tiling.multiple)
    if tiling.copied:
        chunk = (*chunk[:-2], *tiling.copied)
    if tiling.samples and axes:
        chunk = tuple(n if a == "c" else m for a, n, m in zip(axes, shape, chunk, strict=True))
    native = stored(native_of(image) if is_volume else image.native_chunks)
    most, steps = options.shard_size // dtype.itemsize, _largest_steps(letters, plane, scales)
    shard = choose_shard(shape, plane, chunk, native, most, steps, slabs=is_volume)
    return Resolution(axes, shape, dtype, image.fill, plane, chunk, shard)


def _check_chunks(asked: tuple[int, ...] | Mapping[str, int], image: Image) -> None:
    has = f"the axes {image.axes!r}" if image.axes else f"{image.array.ndim} axes with no letters"
    if isinstance(asked, tuple) and len(asked) != image.array.ndim:
        raise ArgumentError(f"chunks has {len(asked)} sizes, but the image has {has}")
    if isinstance(asked, Mapping) and (unknown := asked.keys() - {*(image.axes or "")}):
        raise ArgumentError(f"chunks has a size for {min(unknown)!r}, but the image has {has}")


def _with_sizes(old: Sequence[int], axes: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes.get(axis, size) for axis, size in zip(axes, old, strict=True))


def choose_chunk(
    shape: Sequence[int],
    plane: Sequence[int],
    itemsize: int,
    edge: int | None,
    default: int,
    z: int | None,
    given: Mapping[int, int],
) -> tuple[int, ...]:
    """A square of one plane, with all of the axes that follow the plane's.

    A volume's has several planes along its axis `z`, and by default about the bytes of a plane's.
    The sizes that are `given` stay, and the others make room for them.
    """
    chunk = [1 if axis <= plane[-1] else n for axis, n in enumerate(shape)]
    if z is not None:
        chunk[z] = min(edge or _DEPTH, shape[z])
    for axis in given.keys() - {*plane}:
        chunk[axis] = min(given[axis], shape[axis])
    if (side := edge) is None:
        side, most = default ** (2 // len(plane)), _LARGEST_CHUNK if z is None else 4 * default**2
        while side > 1 and side ** len(plane) * math.prod(chunk) * itemsize > most:
            side //= 2
    for axis in plane:
        chunk[axis] = min(given.get(axis, side), shape[axis])
    if z is not None and z not in given:
        chunk[z] = min(chunk[z], max(1, _DEEP_CHUNK * chunk[z] // (math.prod(chunk) * itemsize)))
    return tuple(chunk)


def choose_shard(
    shape: Sequence[int],
    plane: Sequence[int],
    chunk: Sequence[int],
    native: Sequence[int],
    most: int,
    steps: Sequence[int],
    *,
    slabs: bool = False,
) -> tuple[int, ...]:
    """Up to `most` values, or else a few chunks. Its edges are multiples of the `steps`, or whole.

    It first takes in the planes that the input makes together, as `native` tells. Then it doubles
    along y and x, so that one level's shards halve into the next one's, and then along the rest.

    A volume's are `slabs`: they take in all that the input makes together, and then whole rows and
    whole planes. So the levels are finished in the order in which most files hold the planes.
    """
    unit, whole = tuple(map(math.lcm, chunk, steps)), _cover(shape, chunk)
    shard, native = list(map(min, unit, whole)), _cover(native, unit)
    others = [axis for axis in reversed(range(len(shape))) if axis not in plane]

    def grow(axis: int, to: int) -> None:
        room = most // (math.prod(shard) // shard[axis])
        shard[axis] = max(shard[axis], min(to, whole[axis], room // unit[axis] * unit[axis]))

    for axis in (*others, *(plane[::-1] if slabs else ())):
        grow(axis, native[axis])
    while short := [axis for axis in reversed(plane) if shard[axis] < whole[axis]]:
        axis = short[0] if slabs else min(short, key=shard.__getitem__)
        doubled = min(whole[axis], 2 * shard[axis])
        if math.prod(shard) // shard[axis] * doubled > most:
            return tuple(shard)
        shard[axis] = doubled
    for axis in others:
        grow(axis, whole[axis])
    return tuple(shard)


def _cover(shape: Sequence[int], chunk: Sequence[int]) -> tuple[int, ...]:
    """A shape rounded up to whole chunks."""
    return tuple(map(operator.mul, grid_shape(shape, chunk), chunk))


def _rounded(chunk: Sequence[int], plane: Sequence[int], multiple: int) -> tuple[int, ...]:
    return _cover(chunk, [multiple if axis in plane else 1 for axis in range(len(chunk))])
