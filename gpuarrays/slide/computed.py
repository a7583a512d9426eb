"""Reads regions and patches of an array that has to be computed.

If the array is a point-wise function of one level, as a normalised slide is, the level's patches
are read together and computed as one column. Otherwise, patches that lie close together are cut
from a box round them. The values are the same.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.system import CPU_COUNT

from gpuarrays._util.optional import loaded
from gpuarrays._util.process import TaskThreadPool
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import LevelSource, Source, to_numpy
from gpuarrays.graph.find_source import chain_of
from gpuarrays.graph.plan import Plan
from gpuarrays.graph.source import Computed, TaskResult
from gpuarrays.graph.windows import window_of
from gpuarrays.model import Block, Region
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import compact, finish, module_of, to_device
from gpuarrays.runtime.memory import reserve
from gpuarrays.slide.pixels import FromFile, Pixels
from gpuarrays.workers.local import current_client, current_worker
from gpuarrays.workers.target import block_size
from gpuarrays.workers.tasks import task

T = TypeVar("T")

_MOST_WASTE = 2
"""How many times its patches' area a box may have."""
_COLUMN = "column of patches"
_CORNER = 2, 3
"""Only steps that leave y and x in place need this corner of a level for that of their result."""


class _PointWise(NamedTuple):
    level: FromFile
    source: Source
    """The array's source, with the result `_COLUMN` in place of the level."""


@dataclass(frozen=True, eq=False)
class FromArray(Pixels):
    array: Any
    """A dask, CuPy or NumPy array."""

    def read(self, region: Region) -> Block:
        return finish(self._reader([region])(region))

    def read_patches(self, corners: Column, out: Block) -> Block:
        size = np.array([out.shape[axis + 1] for axis in self.plane])
        limits = np.take(self.shape, self.plane)
        rows = np.flatnonzero(((corners + size > 0) & (corners < limits)).all(axis=1))
        inside = corners.clip(0, np.maximum(0, limits - size))
        fits, moved = (size <= limits).all(), (inside != corners).any(axis=1)
        if moved.any() or not fits:
            out.fill(self.background)
        if self._point_wise and fits:
            # A patch that sticks out is computed from within the level, and then moved back.
            self._as_columns(self._point_wise, inside, rows, out)
            for row in rows[moved[rows]].tolist():
                pixels, box = out[row].copy(), self.rectangle(inside[row].tolist(), size.tolist())
                out[row].fill(self.background)
                self._paste(pixels, box, corners[row], out[row])
        elif len(rows):
            self._from_boxes(corners, size, rows, out)
        return finish(out)

    def prepare(self) -> None:
        _ = self._results

    def in_blocks(self) -> tuple[Any, bool]:
        return self.array, self._source is not None and not self._source.keys

    @cached_property
    def _source(self) -> Source | None:
        source = chain_of(self.array) if isinstance(self.array, da.Array) else None
        return source if source and source.device == self.device else None

    @cached_property
    def _results(self) -> dict[Any, Block]:
        """Small operands, such as the mean of the whole slide, are computed once."""
        keys = self._source.keys if self._source else []
        lazy = [Delayed(key, self.array.dask, layer=key[0]) for key in keys]
        return dict(zip(keys, compute_here(lazy), strict=True))

    @cached_property
    def _point_wise(self) -> _PointWise | None:
        lengths = [self.shape[axis] for axis in self.plane]
        if not self._source or min(lengths) <= max(_CORNER):
            return None
        levels: dict[str, FromFile] = {}

        @cache
        def rebuilt(source: Source, region: Region) -> Source | None:
            if isinstance(source, TaskResult):
                return source if region.shape == source.shape else None
            if isinstance(source, LevelSource):
                level = FromFile.of(
                    replace(source, options=replace(source.options, all_cores=True))
                )
                levels[source.token] = level
                found = [(region.spans[axis], level.shape[axis]) for axis in level.plane]
                in_place = found == list(zip(map(range, _CORNER), lengths, strict=True))
                return (
                    TaskResult(level.shape, level.dtype, self.device, _COLUMN) if in_place else None
                )
            if not (isinstance(source, Computed) and source.op.is_pointwise):
                return None
            needs = source.needs(region)
            inputs = [rebuilt(each, Region(tuple(s[0] for s in window))) for each, window in needs]
            known = [each for each in inputs if each]
            return Computed.of(source.op, known, self.device) if known == inputs else None

        source = rebuilt(self._source, self.rectangle((0, 0), _CORNER))
        return _PointWise(levels.popitem()[1], source) if source and len(levels) == 1 else None

    def _as_columns(self, chain: _PointWise, corners: Column, rows: Column, out: Block) -> None:
        xp, level, y = module_of(out), chain.level, self.plane[0]
        height, width = (out.shape[axis + 1] for axis in self.plane)
        shape, known = level.rectangle((0, 0), (height, width)).shape, self._results
        count = max(1, block_size(self.device) // (math.prod(shape) * level.dtype.itemsize))

        def fill(part: tuple[Column, Block]) -> None:
            some, patches = part
            axis = level.plane[0]
            column = xp.moveaxis(patches, 0, axis).reshape(*shape[:axis], -1, *shape[axis + 1 :])
            region = self.rectangle((0, 0), (len(some) * height, width))
            values = _computed(chain.source, region, known | {_COLUMN: column})
            values = values.reshape(*region.shape[:y], -1, height, *region.shape[y + 1 :])
            is_run = some[-1] - some[0] == len(some) - 1
            out[slice(some[0], some[-1] + 1) if is_run else xp.asarray(some)] = xp.moveaxis(
                values, y, 0
            )

        for start in range(0, len(rows), count):
            batch = rows[start : start + count]
            patches = level.read_patches(
                corners[batch], xp.empty((len(batch), *shape), level.dtype)
            )
            # A column has to be a region of the array.
            step = min(self.shape[y] // height, -(-len(batch) // self._threads))
            starts = range(0, len(batch), step)
            self._for_each(fill, [(batch[n : n + step], patches[n : n + step]) for n in starts])

    def _from_boxes(self, corners: Column, size: Column, rows: Column, out: Block) -> None:
        pixel = self.rectangle((0, 0), (1, 1)).size * self.dtype.itemsize
        most = min(block_size(self.device) // pixel, len(rows) * size.prod() // self._threads)
        groups = [
            (some, self.rectangle(corner.tolist(), extent.tolist()).clip(self.shape))
            for some, corner, extent in _boxes(corners, size, rows, most)
        ]
        read = self._reader([box for _, box in groups])

        def fill(group: tuple[Column, Region]) -> None:
            some, box = group
            pixels = read(box)
            for row in some.tolist():
                self._paste(pixels, box, corners[row], out[row])

        self._for_each(fill, groups)

    def _paste(self, pixels: Block, box: Region, corner: Column, out: Block) -> None:
        """Copy what the level holds of a patch, from the pixels of a box round that."""
        patch = self.rectangle(corner.tolist(), [out.shape[axis] for axis in self.plane])
        held = patch.clip(self.shape)
        out[held.within(patch)] = pixels[held.within(box)]

    def _reader(self, regions: Sequence[Region]) -> Callable[[Region], Block]:
        """For these regions. dask gets them all at once, so that it makes no block twice."""
        if source := self._source:
            results = self._results
            return lambda region: _computed(source, region, results)
        if not isinstance(self.array, da.Array):
            return lambda region: self.array[region.key].copy()
        parts = [self.array[region.key] for region in regions]
        blocks = compute_here([*map(to_numpy, parts)] if self.device == "cpu" else parts)
        found = dict(zip(regions, blocks, strict=True))
        return lambda region: to_device(found[region], self.device)

    @property
    def _threads(self) -> int:
        return CPU_COUNT if self.device == "cpu" else 1

    def _for_each(self, function: Callable[[T], None], items: Sequence[T]) -> None:
        # Operations use the threads that all callers share, so this must not occupy those.
        with TaskThreadPool(self._threads) as pool:
            list((pool.map if self._threads > 1 and len(items) > 1 else map)(function, items))


def compute_here(lazy: list[Any]) -> Sequence[Any]:
    """A loader's forked worker inherits its parent's client, and would wait for it for ever."""
    if current_client() or current_worker():
        return tuple(dask.compute(*lazy))
    try:
        return tuple(dask.compute(*lazy, scheduler="threads"))
    except ValueError:
        if (distributed := loaded("distributed")) and distributed.futures_of(lazy):
            raise ArgumentError(
                "a cluster holds these pixels, and this process is not its client. Save them with "
                "to_zarr first, or give the DataLoader num_workers=0"
            ) from None
        raise


@task
def _computed(source: Source, region: Region, results: Mapping[Any, Block]) -> Block:
    plan = Plan.reading(source, window_of(region), results)
    with reserve(source.device, plan.peak_bytes):
        return compact(plan.run())


def _boxes(
    corners: Column, size: Column, rows: Column, most: int
) -> Iterator[tuple[Column, Column, Column]]:
    """Groups of the rows, each with the corner and size of a box of at most `most` pixels."""
    corner = corners[rows].min(axis=0)
    extent = corners[rows].max(axis=0) - corner + size
    if len(rows) == 1 or extent.prod(dtype=float) <= min(
        most, _MOST_WASTE * len(rows) * size.prod()
    ):
        yield rows, corner, extent
        return
    ordered = rows[np.argsort(corners[rows, (extent - size).argmax()], kind="stable")]
    for half in np.array_split(ordered, 2):
        yield from _boxes(corners, size, half, most)
