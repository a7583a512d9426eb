"""Polygons as a lazy image. It reads no file, so it joins the tasks of any chain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.optional import require
from gpuarrays._util.process import map_on_all_cores
from gpuarrays.errors import ArgumentError, GPUArraysWarning
from gpuarrays.graph.polygons import Polygons, as_geometries, bands_of, computed
from gpuarrays.graph.regions import held, map_regions
from gpuarrays.graph.source import BlockOp
from gpuarrays.graph.windows import Window, window_of
from gpuarrays.model import Block, Device, Region, even_step
from gpuarrays.runtime.arrays import finish, module_for
from gpuarrays.runtime.kernel import THREADS, WARP, Kernel
from gpuarrays.workers.target import block_size
from gpuarrays.workers.warn import warn

_TILE = 256
_PAINT = Path(__file__).with_name("paint.cu")


def prepared(
    name: str,
    shapes: Any,
    shape: tuple[int, ...],
    downsample: tuple[float, float],
    values: Any = None,
) -> tuple[Polygons, NDArray[Any]]:
    """What `raster_of` and `paint` take, from the arguments of `shapes.rasterize`."""
    geometries = as_geometries(name, shapes := computed(shapes))
    numbers, is_known = _numbers(_column(shapes, values, len(geometries)))
    if not is_known.all():
        count = len(is_known) - is_known.sum()
        warn(GPUArraysWarning(f"{count:,} of the shapes have no value to paint, and are left out"))
    return Polygons.of(geometries[is_known], shape, downsample), np.insert(numbers, 0, 0)


def _column(shapes: Any, values: Any, count: int) -> Any:
    pandas, names = require("pandas", "gpuarrays[shapes]"), [*getattr(shapes, "columns", ())]
    if values is None:
        labels = shapes["label"] if "label" in names else None
        if labels is None and names and shapes.index.name == "label":
            labels = shapes.index.to_series()
        if labels is not None and labels.dtype.kind in "iuf" and (labels % 1 == 0).all():
            return labels if labels.dtype.kind in "iu" else labels.astype(np.int64)
        values = np.arange(1, count + 1)
    elif isinstance(values, str):
        if values not in names:
            raise ArgumentError(f"the shapes have no column {values!r}, only {names}")
        values = shapes[values]
    if np.shape(values) not in ((), (count,)):
        raise ArgumentError(f"values has the shape {np.shape(values)}, for {count:,} shapes")
    return pandas.Series(values if np.ndim(values) else np.full(count, values))


def _numbers(column: Any) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Those of the values that are not missing, and which these are."""
    is_known, column = column.notna().to_numpy(), column.dropna().infer_objects()
    if column.dtype.kind not in "biuf":
        try:
            column = column.astype("category").cat.codes.astype(np.int32) + 1
        except TypeError as error:
            raise ArgumentError(f"values must be numbers or text: {error}") from None
    numbers = column.to_numpy()
    fits = numbers.dtype.kind in "iu" and (numbers == numbers.astype(np.int32)).all()
    return numbers.astype(np.int32) if fits else numbers, is_known


def raster_of(
    polygons: Polygons,
    values: NDArray[Any],
    shape: tuple[int, ...],
    device: Device,
    chunks: Any = None,
) -> da.Array:
    """`values` has one for the background, and then one for each shape."""
    if chunks is None:
        tiles = max(1, math.isqrt(block_size(device) // values.itemsize) // _TILE)
        chunks = tuple(_TILE * even_step(max(1, -(-length // _TILE)), tiles) for length in shape)
    op, inputs = _Rasterize(shape, values.dtype, device), held((polygons, values), device)
    lazy: da.Array = map_regions(op, inputs, chunks=chunks, device=device)
    return lazy


@dataclass(frozen=True, eq=False)
class _Rasterize(BlockOp):
    device: Device

    def needs(self, region: Region) -> Sequence[Window]:
        return [window_of(Region(()))]

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        return (1, 1)

    def apply(self, region: Region, *windows: Block) -> Block:
        polygons, values = windows[0]
        return paint(polygons, values, region, self.device)

    def working_bytes(self, region: Region) -> int:
        band = min(region.shape[0], _TILE) * region.shape[1]
        return region.size * self.dtype.itemsize + band * (16 + self.dtype.itemsize)


def paint(polygons: Polygons, values: NDArray[Any], region: Region, device: Device) -> Block:
    """The pixels of a region, complete."""
    xp = module_for(device)
    out, bands = xp.zeros(region.shape, values.dtype), bands_of(region) if region.size else []
    if not Kernel.takes(out):
        for band in bands:
            for starts, stops, owners in polygons.runs(band):
                _fill_on_host(out[band.within(region)].ravel(), starts, stops, values[owners])
        return out
    kernel = Kernel(_PAINT, "paint", (np.dtype(f"u{values.itemsize}"),))
    found = map_on_all_cores(partial(_runs_and_values, polygons, values), bands)
    for band, pieces in zip(bands, found, strict=True):
        for runs, own in pieces:
            fields = out[band.within(region)], xp.asarray(runs), xp.asarray(own), len(own)
            kernel((-(-len(own) * WARP // THREADS),), *fields)
    return finish(out)


def _runs_and_values(polygons: Polygons, values: NDArray[Any], band: Region) -> list[Any]:
    runs = polygons.runs(band)
    return [(np.column_stack(ends), values[owners]) for *ends, owners in runs if len(owners)]


def _fill_on_host(flat: NDArray[Any], starts: Any, stops: Any, values: NDArray[Any]) -> None:
    if len(values):
        with_gaps = np.column_stack((values, np.zeros_like(values))).ravel()[:-1]
        lengths = np.diff(np.column_stack((starts, stops)).ravel())
        flat[starts[0] : stops[-1]] = np.repeat(with_gaps, lengths)
