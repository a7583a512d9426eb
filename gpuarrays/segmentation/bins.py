"""Enlarges labels from bins to pixels, without the stairs that repeating them would leave."""

from collections.abc import Sequence

import numpy as np

from gpuarrays.model import Block
from gpuarrays.pointwise import deferred, evaluated
from gpuarrays.runtime.arrays import module_of

REACH = 2
"""How many bins to each side a pixel can depend on."""


def enlarged(labels: Block, bins: Sequence[int]) -> Block:
    """By a power of two along each axis of a plane. Objects stay connected, and none are joined."""
    down, across = bins
    while min(down, across) > 1:
        labels, down, across = _doubled(labels), down // 2, across // 2
    return labels if down == across else labels.repeat(down * across, axis=int(across > 1))


def _doubled(labels: Block) -> Block:
    """A bin's corner goes to the label that lies on both sides of it, where an outline slants."""
    xp, (height, width) = module_of(labels), labels.shape
    padded = xp.pad(labels, 1, "edge")
    strides = [stride for stride in padded.strides for _ in range(2)]
    around = xp.lib.stride_tricks.as_strided(padded, (height, 3, width, 3), strides)
    middle, ends, opposite = slice(1, 2), slice(None, None, 2), slice(None, None, -2)
    own, above, below, beside, beyond, diagonal = (
        deferred(around[:, rows, :, columns])
        for rows, columns in (
            *((middle, middle), (ends, middle), (opposite, middle)),
            *((middle, ends), (middle, opposite), (ends, ends)),
        )
    )
    slants = (above == beside) & (above != beyond) & (beside != below) & (diagonal != own)
    return evaluated(np.where(slants, above, own)).reshape(2 * height, 2 * width)
