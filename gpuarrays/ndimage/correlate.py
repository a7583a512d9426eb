"""1-D correlation on the GPU.

CuPy's own compiles a kernel for each length of weights, axis and mode, which takes seconds.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from gpuarrays.model import Block
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.kernel import THREADS, Kernel

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")

_RUN = 8
_SOURCE = Path(__file__).with_name("correlate.cu")


def correlate1d(
    block: Block, weights: Sequence[float], axis: int, *, mode: str, cval: float
) -> Block:
    """As SciPy's, for an odd number of weights and a block of single or double precision."""
    xp = module_of(block)
    block = xp.ascontiguousarray(block)
    out = xp.empty_like(block)
    if block.dtype.kind == "c":
        out.real = correlate1d(block.real, weights, axis, mode=mode, cval=cval)
        out.imag = correlate1d(block.imag, weights, axis, mode=mode, cval=0)
        return out
    outer, length = math.prod(block.shape[:axis]), block.shape[axis]
    inner = math.prod(block.shape[axis + 1 :])
    grid = (math.ceil(outer * math.ceil(length / _RUN) * inner / THREADS),)
    constants = xp.asarray([*weights, cval], block.dtype)
    kernel = Kernel(_SOURCE, f"correlate_{block.dtype.name}")
    kernel(grid, block, out, outer, length, inner, constants, len(weights), MODES.index(mode))
    return out
