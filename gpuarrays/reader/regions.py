"""Reads a region of any kind of level."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.faults import outside_cause
from gpuarrays.errors import CorruptTileError, GPUArraysError, MissingLibraryError
from gpuarrays.model import (
    Block,
    DelegatedLevel,
    Device,
    FileKey,
    Level,
    Region,
    TiledLevel,
    Tiles,
    TransposedLevel,
)
from gpuarrays.pointwise import deferred, evaluated
from gpuarrays.reader import execute, plan, redraw, route
from gpuarrays.reader.execute import Options
from gpuarrays.reader.interleave import copy_into
from gpuarrays.runtime.arrays import compact, module_for
from gpuarrays.storage import host


def read(file: FileKey, level: Level, region: Region, device: Device, options: Options) -> Block:
    """The pixels of a region that lies in the level."""
    xp = module_for(device)
    if not region.size:
        return xp.empty(region.shape, level.dtype)
    if isinstance(level, TransposedLevel):
        pixels = read(file, level.stored, level.stored_region(region), device, options)
        if (view := level.arranged(pixels, region)).flags.c_contiguous:
            return compact(view)
        copy_into(out := xp.empty(region.shape, level.dtype), view)
        return out
    with reading(file, level):
        if isinstance(level, TiledLevel):
            return _from_tiles(file, level, region, device, options)
        assert isinstance(level, DelegatedLevel)
        if device == "cuda":
            route.decode_on_host(file, level, f"{level.reader} reads it", options.transport)
        return xp.asarray(_delegate(file, level, region, options))


def working_bytes(level: Level, region: Region) -> int:
    """About how much device memory `read` holds at its peak: the result, and scratch space."""
    if isinstance(level, TransposedLevel):
        stored = level.stored_region(region)
        copies = 2 + (len(level.order) > len(level.shape))  # Transposed, and then perhaps cropped.
        return max(working_bytes(level.stored, stored), copies * stored.size * level.dtype.itemsize)
    if isinstance(level, TiledLevel) and region.size:
        return execute.working_bytes(level, region) + redraw.working_bytes(level)
    return region.size * level.dtype.itemsize


@contextmanager
def reading(file: FileKey, level: Level) -> Iterator[None]:
    """Round any read. It raises if the file has changed, and explains a missing decoder."""
    try:
        with host.unchanged(file):
            yield
    except ImportError as error:
        if isinstance(error, GPUArraysError):
            raise
        raise MissingLibraryError(
            f"{file.path}, {level.name}: decoding {level.codec} needs a library that is missing "
            f"({error}). Install it, or a build of imagecodecs that has it."
        ) from error


def fill_holes(
    file: FileKey, level: TiledLevel, pieces: Tiles, out: Block, device: Device, options: Options
) -> None:
    """`out` is (planes, height, width, samples), and `pieces` are the tiles under it."""
    if level.holes:
        finer = partial(read, file, level.holes.finer, device=device, options=options)
        redraw.fill(level, level.holes, pieces, out, finer)


def _from_tiles(
    file: FileKey, level: TiledLevel, region: Region, device: Device, options: Options
) -> Block:
    out = execute.read(file, level, region, device, options)
    if level.holes:
        fill_holes(file, level, plan.tiles_of(level, region), out, device, options)
    if samples := region.key[level.y_axis + 2 :]:
        out = out.reshape(*out.shape[:3], *level.shape[level.y_axis + 2 :])
        if out.size > region.size:  # CuPy takes four times as long to copy one channel.
            out = compact(evaluated(deferred(out[..., *samples])))
    return out.reshape(region.shape)


def _delegate(
    file: FileKey, level: DelegatedLevel, region: Region, options: Options
) -> NDArray[Any]:
    try:
        return level.read(region)
    except CorruptTileError as error:
        _raise_unless_damage(error)
        pixels = np.full(region.shape, level.background, level.dtype)
    # Chunk by chunk, to find which are damaged.
    for spans in itertools.product(*map(_cut, region, level.native_chunks)):
        part = Region(spans)
        try:
            pixels[part.within(region)] = level.read(part)
        except CorruptTileError as error:
            _raise_unless_damage(error)
            place = tuple(np.floor_divide(part.start, level.native_chunks).tolist())
            options.report(file, level, f"chunk {place}", str(error))
    return pixels


def _raise_unless_damage(error: CorruptTileError) -> None:
    """Formats call any failure of another library's decoder corruption."""
    if cause := outside_cause(error):
        raise cause from None


def _cut(span: range, step: int) -> list[range]:
    starts = range(span.start // step * step, span.stop, step)
    return [range(max(start, span.start), min(start + step, span.stop)) for start in starts]
