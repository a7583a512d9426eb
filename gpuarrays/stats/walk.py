"""A block's values by channel, and how they are shared out on each device."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gpuarrays.model import Block
from gpuarrays.pointwise import Formula, deferred, evaluated, stored
from gpuarrays.pointwise.code import Code
from gpuarrays.runtime.arrays import as_computable, module_of
from gpuarrays.runtime.kernel import THREADS

_THREAD_BLOCKS = 2048
"""Enough to fill any GPU."""
_VALUES_PER_THREAD = 64
_SLAB = 1 << 18
"""Doubles that stay in a core's cache."""


class Values:
    def __init__(self, block: Block, kept: Sequence[int], mask: Block = None) -> None:
        """The block may be a formula. There is a channel for each place along the `kept` axes.

        Only the values that `mask` selects are visited. It broadcasts to the block.
        """
        if not isinstance(block, Formula) or block.axis is not None:
            block = deferred(as_computable(evaluated(block)))
        self._block, self._kept, self._mask = block, kept, mask
        self.on_device = isinstance(block, Formula)
        self.stored = stored(block)
        self.xp, self.bits = module_of(self.stored), 8 * block.dtype.itemsize
        self.channels = math.prod(block.shape[axis] for axis in kept)
        self.length: int = block.size // self.channels

    @property
    def shares(self) -> int:
        """How many thread blocks work on each channel."""
        wanted = math.ceil(self.length / THREADS / _VALUES_PER_THREAD)
        return min(wanted, math.ceil(_THREAD_BLOCKS / self.channels))

    def launch(self, source: str, name: str, *fields: int | Block) -> None:
        """Launch a kernel whose job starts with the ``Values`` of ``channels.cuh``."""
        parts = [*self._block.parts]
        if self._mask is not None:
            parts += deferred(self._mask).astype(self._block.dtype).parts
        code = Code(parts, self._block.shape, self._kept)
        kernel = code.kernel(Path(__file__).with_name(source), name, code.dtype)
        kernel((self.shares, self.channels), *code.fields, self.length, *fields)

    def __iter__(self) -> Iterator[Block]:
        """The channels' values, on the host. Of interleaved or planar ones, these may be views."""
        first = partial(np.moveaxis, source=self._kept, destination=range(len(self._kept)))
        moved = first(self._block)
        if self._mask is None or self._mask.all():
            yield from moved.reshape(self.channels, -1)
            return
        mask = first(np.broadcast_to(self._mask, self._block.shape))
        for index in np.ndindex(moved.shape[: len(self._kept)]):
            yield moved[*index, ...][mask[index]]


def slabs(channel: Block) -> Iterator[Block]:
    return (channel[start : start + _SLAB] for start in range(0, len(channel), _SLAB))
