"""The graph that writes every level in one pass over the input.

A block is a shard. Its task writes it and returns it halved, and those halves are joined into the
blocks of the next level.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays.graph import with_chunks
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import cast, device_of, finish, meta_for, module_of, to_host
from gpuarrays.writing.shards import CHUNK_EDGE, ShardedArray


def plan_levels(
    folder: Path, axes: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> list[ShardedArray]:
    """Levels that halve y and x, rounding up, until one chunk covers a plane."""
    levels = [ShardedArray.plan(folder / "0", axes, shape, dtype)]
    while max(shape[-2:]) > CHUNK_EDGE:
        shape = (*shape[:-2], *_halved(shape[-2:]))
        levels.append(ShardedArray.plan(folder / str(len(levels)), axes, shape, dtype))
    return levels


def write_levels(array: da.Array, levels: Sequence[ShardedArray]) -> NDArray[np.float64]:
    """Write the shards, and return each plane's extremes at the coarsest level, as (..., 1, 2)."""
    meta = meta_for(device_of(array._meta), array.ndim, array.dtype)
    for level in levels[:-1]:
        array = with_chunks(array, level.shard)
        chunks = (*array.chunks[:-2], *map(_halved, array.chunks[-2:]))
        array = array.map_blocks(_write_and_halve, level, chunks=chunks, meta=meta)
    array = with_chunks(array, levels[-1].shard)
    extremes = array.map_blocks(
        _write_and_measure,
        levels[-1],
        chunks=(*array.chunks[:-2], (1,), (2,)),
        meta=np.empty((0,) * array.ndim),
    )
    return np.asarray(extremes.compute())


def _halved(lengths: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.ceil(length / 2) for length in lengths)


def _write_and_halve(block: Block, level: ShardedArray, block_id: tuple[int, ...] = ()) -> Block:
    level.write(block_id, block)
    xp = module_of(block)
    if any(length % 2 for length in block.shape[-2:]):
        # Repeating an odd edge makes its pixels the mean of those that exist.
        padding = [(0, 0)] * (block.ndim - 2) + [(0, length % 2) for length in block.shape[-2:]]
        block = xp.pad(block, padding, mode="edge")
    quarter = np.result_type(block.dtype, np.float32).type(0.25)
    corners = (block[..., y::2, x::2] * quarter for y in (0, 1) for x in (0, 1))
    return finish(cast(sum(corners), level.dtype))


def _write_and_measure(
    block: Block, level: ShardedArray, block_id: tuple[int, ...] = ()
) -> NDArray[np.float64]:
    level.write(block_id, block)
    values = to_host(block).astype(np.float64)
    over: dict[str, Any] = {"axis": (-2, -1), "keepdims": True, "where": np.isfinite(values)}
    return np.concatenate(
        [values.min(initial=np.inf, **over), values.max(initial=-np.inf, **over)], -1
    )
