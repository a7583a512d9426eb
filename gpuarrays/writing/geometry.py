"""The choice of chunks and shards."""

import math
import operator
from collections.abc import Sequence

from gpuarrays.model import Device, grid_shape
from gpuarrays.workers.target import block_size

CHUNK_EDGE = 512
"""nvCOMP is as fast here as at 256, and a viewer needs a quarter of the requests."""
_FILE_EDGE = 1024
"""In Zarr v2 each chunk is a file, and making files is what takes the time."""

_LARGEST_CHUNK = 4 << 20
_LARGEST_SHARD = 256 << 20
"""A few shards of this size keep a GPU busy. Larger ones only make a resume repeat more."""


def shard_size(device: Device) -> int:
    """The bytes that a shard holds at most before compression, by default."""
    return min(_LARGEST_SHARD, block_size(device))


def choose_chunk(
    shape: Sequence[int], plane: Sequence[int], itemsize: int, edge: int | None, *, sharded: bool
) -> tuple[int, ...]:
    """A square of one plane, with all of the axes that follow the plane's."""
    trailing = shape[plane[-1] + 1 :]
    if edge is None:
        edge = (CHUNK_EDGE if sharded else _FILE_EDGE) ** (2 // len(plane))
        while edge > 1 and edge ** len(plane) * math.prod(trailing) * itemsize > _LARGEST_CHUNK:
            edge //= 2
    return (*(1,) * plane[0], *(min(edge, shape[axis]) for axis in plane), *trailing)


def choose_shard(
    shape: Sequence[int],
    plane: Sequence[int],
    chunk: Sequence[int],
    grain: Sequence[int],
    most: int,
) -> tuple[int, ...]:
    """Up to `most` values, or else a few chunks.

    It first takes in the planes that the input makes together, as `grain` tells. Then it doubles
    along y and x, so that one level's shards halve into the next one's, and then along the rest.
    """
    shard, whole = list(chunk), cover(shape, chunk)

    def grow(axis: int, to: int) -> None:
        room = most // (math.prod(shard) // shard[axis])
        shard[axis] = max(shard[axis], min(to, whole[axis], room // chunk[axis] * chunk[axis]))

    for axis in plane:  # An odd edge would not halve.
        shard[axis] = min(whole[axis], shard[axis] * (1 + shard[axis] % 2))
    for axis in reversed(range(plane[0])):
        grow(axis, grain[axis])
    while short := [axis for axis in reversed(plane) if shard[axis] < whole[axis]]:
        axis = min(short, key=shard.__getitem__)
        doubled = min(whole[axis], 2 * shard[axis])
        if math.prod(shard) // shard[axis] * doubled > most:
            return tuple(shard)
        shard[axis] = doubled
    for axis in reversed(range(plane[0])):
        grow(axis, whole[axis])
    return tuple(shard)


def cover(shape: Sequence[int], chunk: Sequence[int]) -> tuple[int, ...]:
    """A shape rounded up to whole chunks."""
    return tuple(map(operator.mul, grid_shape(shape, chunk), chunk))
