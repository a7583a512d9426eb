"""A block with its margin as one flat array, in which a neighbour is a fixed distance away."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.graph.boundary import copy_box
from gpuarrays.model import Block, Region
from gpuarrays.ndimage.footprint import Footprint
from gpuarrays.runtime.arrays import module_of

MOST_LOOKUPS = 64
"""As in ``lookups.cuh``."""
_SPARE = 32
"""The kernels read and write whole vectors, and so up to this many bytes past the last value."""


def strides_of(shape: Any) -> NDArray[np.int64]:
    return np.array([math.prod(shape[n + 1 :]) for n in range(len(shape))])


class Padded:
    """Results are laid out as the values are, each at the first corner of its window."""

    def __init__(self, footprint: Footprint, block: Block, place: Region) -> None:
        box = footprint.under(place)
        self.shape, self.size, self.results = box.shape, box.size, place.shape
        self.strides = strides_of(self.shape)
        self.flat: Any = module_of(block).empty(self.size + _SPARE // block.itemsize, block.dtype)
        copy_box(block, box, footprint.mode, footprint.cval, self.shaped(self.flat))

    def empty(self) -> Block:
        return module_of(self.flat).empty(self.flat.shape, self.flat.dtype)

    def crop(self, flat: Block) -> Block:
        """A view of the results."""
        return self.shaped(flat)[Region.whole(self.results).key]

    def shaped(self, flat: Block) -> Block:
        return flat[: self.size].reshape(self.shape)
