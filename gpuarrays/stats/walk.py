"""How a block's values, as (channels, values), are shared out on each device."""

import math
from collections.abc import Iterator
from pathlib import Path

from gpuarrays.model import Block
from gpuarrays.runtime.kernel import THREADS, Kernel

_THREAD_BLOCKS = 2048
"""Enough to fill any GPU."""
_VALUES_PER_THREAD = 64
_SLAB = 1 << 18
"""Doubles that stay in a core's cache."""


def shares(values: Block) -> int:
    """How many thread blocks work on each channel."""
    channels, length = map(int, values.shape)
    return min(
        math.ceil(length / THREADS / _VALUES_PER_THREAD), math.ceil(_THREAD_BLOCKS / channels)
    )


def launch(source: str, name: str, values: Block, *fields: int | Block) -> None:
    """Launch a kernel whose job starts with the ``Values`` of ``channels.cuh``."""
    channel_stride, value_stride = (stride // values.itemsize for stride in values.strides)
    kernel = Kernel(Path(__file__).with_name(source), name, (values.dtype,))
    grid = (shares(values), len(values))
    kernel(grid, values, values.shape[1], value_stride, channel_stride, *fields)


def slabs(channel: Block) -> Iterator[Block]:
    return (channel[start : start + _SLAB] for start in range(0, len(channel), _SLAB))
