"""Compresses chunks on the device, as the blocks of zstd or deflate."""

from pathlib import Path
from typing import Literal

import numpy as np

from gpuarrays.model import Block
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import THREADS, Kernel, compile_together, struct_of

_FIND = Kernel(Path(__file__).with_name("matches.cu"), "find_matches")
_BLOCK, _FARTHEST = 64 << 10, 32 << 10
"""As in ``blocks.cuh``."""


def padded(size: int) -> int:
    """The length of a row for `size` bytes. The kernels read whole words, and a little ahead."""
    return -(-size // 16) * 16 + 16


def blocks(
    coding: Literal["zstd", "deflate"], chunks: Block, size: int, pixel: int, row: int
) -> tuple[Block, Column]:
    """A row for each block of each of the `padded` chunks, and by chunk how much the rows hold.

    `pixel` and `row` are the distances in bytes at which values most likely repeat.
    """
    xp, grid = module_of(chunks), (len(chunks), -(-size // _BLOCK))
    code = Kernel(Path(__file__).with_name(f"{coding}.cu"), f"encode_{coding}")
    compile_together((_FIND, code), chunks)
    matches = xp.empty(chunks.shape, np.uint16)
    counts, lengths = xp.empty((*grid, THREADS), np.uint8), xp.empty(grid, np.int64)
    out = xp.zeros((lengths.size, padded(min(size, _BLOCK))), np.uint8)
    # Deflate pays for a long distance each time, and zstd only once.
    distances = (row, pixel) if coding == "zstd" else (pixel, row)
    near = (distance if distance <= _FARTHEST else 1 for distance in distances)
    fields = chunks, chunks.shape[1], size, *near, matches, counts, out, out.shape[1], lengths
    for kernel in (_FIND, code):
        kernel.launch(grid, struct_of(fields))
    return out, to_host(finish(lengths))
