"""Reads a region of any kind of level."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import CorruptTileError
from gpuarrays.model import (
    Block,
    DelegatedLevel,
    Device,
    FileKey,
    Level,
    Region,
    TiledLevel,
    TransposedLevel,
)
from gpuarrays.reader import execute, route
from gpuarrays.reader.options import Options
from gpuarrays.runtime.arrays import module_for
from gpuarrays.storage import host


def read(file: FileKey, level: Level, region: Region, device: Device, options: Options) -> Block:
    """The pixels of a region that lies in the level."""
    xp = module_for(device)
    if not region.size:
        return xp.empty(region.shape, level.dtype)
    if isinstance(level, TransposedLevel):
        pixels = read(file, level.stored, level.stored_region(region), device, options)
        # CuPy reduces an array that is not contiguous tens of times more slowly.
        return xp.ascontiguousarray(pixels.transpose(np.argsort(level.order).tolist()))
    with host.unchanged(file):
        if isinstance(level, TiledLevel):
            return execute.read(file, level, region, device, options)
        assert isinstance(level, DelegatedLevel)
        if device == "cuda":
            route.decode_on_host(file, level, f"{level.reader} reads it", options.transport)
        return xp.asarray(_delegate(file, level, region, options))


def working_bytes(level: Level, region: Region) -> int:
    """About how much device memory `read` holds at its peak: the result, and scratch space."""
    if isinstance(level, TransposedLevel):
        return working_bytes(level.stored, level.stored_region(region))
    if isinstance(level, TiledLevel) and region.size:
        return execute.working_bytes(level, region)
    return region.size * level.dtype.itemsize


def _delegate(
    file: FileKey, level: DelegatedLevel, region: Region, options: Options
) -> NDArray[Any]:
    try:
        return level.read(region)
    except CorruptTileError:
        pixels = np.full(region.shape, level.background, level.dtype)
    # Chunk by chunk, to find which are damaged.
    for spans in itertools.product(*map(_cut, region, level.grain)):
        part = Region(spans)
        try:
            pixels[part.within(region)] = level.read(part)
        except CorruptTileError as error:
            place = tuple(np.floor_divide(part.start, level.grain).tolist())
            options.report(file, level, f"chunk {place}", str(error))
    return pixels


def _cut(span: range, step: int) -> list[range]:
    starts = range(span.start // step * step, span.stop, step)
    return [range(max(start, span.start), min(start + step, span.stop)) for start in starts]
