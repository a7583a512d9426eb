"""Cuts labels at the places of an image's patches: each pixel gets the label under its centre."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import dask.array as da
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.progress import progress
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.chunks import without_empty
from gpuarrays.graph.find_source import chain_of
from gpuarrays.graph.polygons import Polygons, are_shapes
from gpuarrays.graph.raster import paint, prepared
from gpuarrays.graph.summary import summarise
from gpuarrays.graph.windows import Grid, join, window_of
from gpuarrays.model import Block, Chunks, Device, Region, along
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import device_of, finish, module_of, to_device, to_host
from gpuarrays.slide.arguments import check_alike
from gpuarrays.slide.computed import FromArray, compute_here
from gpuarrays.slide.derived import Pyramid, scale_over
from gpuarrays.slide.grids import level_for, planes_under
from gpuarrays.slide.loader.cutter import Cutter
from gpuarrays.slide.pixels import Pixels, batch_bytes
from gpuarrays.workers.tasks import task

_TILE = 256
_MOST_COVERED = 4 << 30


@dataclass(frozen=True)
class LabelCutter:
    image: Cutter
    boxes: Cutter
    """It cuts the labels' own pixels, in boxes that each hold all that lies under a patch."""
    steps: tuple[float, ...]
    """The labels' pixels for one of the image's level, along y and x."""
    planes: Column | None
    """Which of the labels' planes lies under each of the image's, unless they are the same."""

    @classmethod
    def of(cls, image: Cutter, slide: Pyramid, labels: Any) -> Self:
        """`labels` is one of `as_overlays`."""
        if labels is None:
            raise ArgumentError(f"labels: there are none for {slide.name}; an empty list will do")
        pixels, (thickness, *scale) = _level_of(labels, image, slide)
        steps = tuple(np.divide(image.downsample, scale).tolist())
        y, x = (
            math.ceil(n * step) + (step != 1) for n, step in zip(image.extent, steps, strict=True)
        )
        if y * x * pixels.dtype.itemsize > _MOST_COVERED:
            raise ArgumentError(f"a patch covers {y:,} x {x:,} labels; give coarser ones")
        count, planes = dict(zip(pixels.axes, pixels.shape, strict=True)).get("z", 1), None
        if "z" in slide.axes and count not in (1, image.depth[0]):
            planes = planes_under(range(image.depth[0]), image.depth[1] / thickness, count)
        return cls(image, Cutter(image.name, pixels, (1, 1), (y, x), (y, x), True), steps, planes)

    @property
    def shape(self) -> tuple[int, ...]:
        box = self.boxes.source.rectangle((0, 0), self.image.size)
        if self.planes is not None:
            box = box.replace(self.boxes.source.axes.index("z"), range(len(self.planes)))
        return box.shape

    @task
    def cut(self, locations: Column, out: Block) -> Block:
        """Fill `out`, and return it complete. Outside the image, the labels are 0."""
        image, source, corners = self.image, self.boxes.source, self.image.corners_of(locations)
        is_alike = _lengths(source) == _lengths(image.source) and image.extent == image.size
        is_alike &= self.steps == (1, 1) and not source.background
        if is_alike and source.device == image.source.device and self.planes is None:
            return source.read_patches(corners, out)
        count = max(1, batch_bytes(source.device) // (math.prod(self.boxes.shape) * out.itemsize))
        for start in range(0, len(out), count):
            some, part = corners[start : start + count], out[start : start + count]
            if is_alike:
                part[...] = self._boxes_at(some, device_of(out))
            else:
                self._nearest(some, part)
        return finish(out)

    def _boxes_at(self, corners: Column, device: Device) -> Block:
        boxes = self.boxes.source.read_patches(corners, self.boxes.allocate(len(corners)))
        if self.planes is not None:
            z = 1 + self.boxes.source.axes.index("z")
            boxes = boxes.take(module_of(boxes).asarray(self.planes), z)
        return to_device(boxes, device)

    def _nearest(self, corners: Column, out: Block) -> None:
        image, source, xp = self.image, self.boxes.source, module_of(out)
        under, outside = [], []
        for axis, (size, extent) in enumerate(zip(image.size, image.extent, strict=True)):
            centres = corners[:, axis, None] + (np.arange(size) + 0.5) * extent / size
            outside.append((centres < 0) | (centres >= _lengths(image.source)[axis]))
            last = _lengths(source)[axis] - 1
            under.append((centres * self.steps[axis]).clip(0, last).astype(int))
        boxes = self._boxes_at(np.column_stack([each[:, 0] for each in under]), device_of(out))
        plane = [axis + 1 for axis in source.plane]
        boxes, out = (xp.moveaxis(each, plane, (1, 2)) for each in (boxes, out))
        rows, columns = (xp.asarray(each - each[:, :1]) for each in under)
        if device_of(out) == "cpu":  # NumPy takes along one axis far faster than along three.
            for n, box in enumerate(boxes):
                out[n] = box.take(columns[n], 1)[rows[n]]
        else:
            out[...] = boxes[xp.arange(len(out))[:, None, None], rows[:, :, None], columns[:, None]]
        for n in np.flatnonzero(outside[0].any(axis=1) | outside[1].any(axis=1)).tolist():
            for axis, beyond in enumerate(outside):
                out[n][along(axis, xp.asarray(np.flatnonzero(beyond[n])))] = 0


def label_cutters(
    images: Sequence[Cutter], slides: Sequence[Pyramid], labels: Sequence[Any]
) -> list[LabelCutter]:
    cutters, device = list(map(LabelCutter.of, images, slides, labels)), images[0].source.device
    check_alike(
        (f"labels= of {each.image.name}", replace(each.boxes.source, device=device), each.shape)
        for each in cutters
    )
    return cutters


def _lengths(pixels: Pixels) -> tuple[int, ...]:
    return tuple(pixels.shape[axis] for axis in pixels.plane)


def _level_of(labels: Any, image: Cutter, slide: Pyramid) -> tuple[Pixels, tuple[float, ...]]:
    """What to cut from, and how many pixels of level 0 one of its own spans along z, y and x."""
    if are_shapes(labels):
        shape, (y, x) = _lengths(image.source), image.source.plane
        painted = _Painted(*prepared("labels", labels, shape, image.downsample), shape, x < y)
        axes, shape = ("xy", shape[::-1]) if x < y else ("yx", shape)
        return FromArray(axes, shape, painted.values.dtype, "cpu", 0, painted), (
            1,
            *image.downsample,
        )
    wanted = np.multiply(image.downsample, image.extent) / image.size
    wanted = np.r_[image.depth[1] if labels.depth(0)[0] > 1 else np.inf, wanted]
    scales = [scale_over(slide, labels, level) for level in range(len(labels.shapes))]
    level = level_for(max(scale / wanted) for scale in scales)
    pixels = labels.pixels(level)
    if (
        isinstance(pixels, FromArray)
        and isinstance(array := pixels.array, da.Array)
        and not chain_of(array)
    ):
        pixels = replace(pixels, device="cpu", array=_Compressed.of(array, pixels.plane))
    pixels.prepare()
    return pixels, scales[level]


@dataclass(frozen=True, eq=False)
class _Painted:
    polygons: Polygons
    values: NDArray[Any]
    shape: tuple[int, ...]
    """Along y and x."""
    is_transposed: bool

    def __getitem__(self, key: tuple[slice, ...]) -> Block:
        region, _ = Region.around(key[::-1] if self.is_transposed else key, self.shape)
        block = paint(self.polygons, self.values, region, "cpu")
        return block.T if self.is_transposed else block


@dataclass(frozen=True, eq=False)
class _Compressed:
    """A lazy array, computed once. Any part of it might otherwise cost a pass over the slide."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: Chunks
    grid: Grid
    tiles: dict[tuple[int, ...], bytes]
    """By their indices. Those that are all 0 are absent."""

    @classmethod
    def of(cls, array: da.Array, plane: Sequence[int]) -> Self:
        chunks = _in_tiles(without_empty(array.chunks), plane)
        compress = partial(_compress, plane, grid := Grid(chunks))
        with progress("computing labels"):
            (tiles,) = compute_here([summarise(compress, _merged, [array], 0)])
        return cls(array.shape, array.dtype, chunks, grid, tiles)

    def __getitem__(self, key: tuple[slice, ...]) -> Block:
        sizes, pieces = self.grid.cut(window_of(Region.around(key, self.shape)[0]))
        return join(sizes, (self._tile(index)[part.key] for index, part in pieces))

    def _tile(self, index: tuple[int, ...]) -> NDArray[Any]:
        shape = [sizes[n] for sizes, n in zip(self.chunks, index, strict=True)]
        if index not in self.tiles:
            return np.zeros(shape, self.dtype)
        return np.frombuffer(imagecodecs.zstd_decode(self.tiles[index]), self.dtype).reshape(shape)


def _in_tiles(chunks: Chunks, plane: Sequence[int]) -> Chunks:
    return tuple(
        tuple(min(_TILE, size - at) for size in sizes for at in range(0, size, _TILE))
        if axis in plane
        else sizes
        for axis, sizes in enumerate(chunks)
    )


def _compress(plane: Sequence[int], grid: Grid, region: Region, block: Block) -> dict[Any, bytes]:
    """One row of tiles at a time comes to the host."""
    tiles, spans = {}, Region.spans_of(_in_tiles(tuple((n,) for n in region.shape), plane))
    for rows in spans[plane[0]]:
        band = Region.whole(region.shape).replace(plane[0], rows)
        values, spans[plane[0]] = to_host(block[band.key]), [rows]
        for tile in map(Region, itertools.product(*spans)):
            if (own := values[tile.within(band)]).any():
                index = grid.block_at(tile.shift(region.start).start)
                tiles[index] = bytes(imagecodecs.zstd_encode(own.tobytes(), 1))
    return tiles


def _merged(parts: Sequence[dict[Any, bytes]]) -> dict[Any, bytes]:
    return {index: tile for part in parts for index, tile in part.items()}
