"""The stages of a flood on the GPU. ``flood.cu`` says how they work."""

import functools
import itertools
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import THREADS, Kernel

_SOURCE = Path(__file__).with_name("flood.cu")
_CELL_BITS = 10
"""As in ``flood.cu``."""
_MOST_BLOCKS = 4096
_FIRST_ROUNDS, _MOST_ROUNDS = 4, 256
"""How many rounds pass before the host asks whether there is more to do. It doubles each time."""


def bytes_per_value(neighbours: int) -> int:
    return 17


def flood(image: Block, markers: Block, mask: Block | None, offsets: NDArray[np.int64]) -> Block:
    labels = module_of(image).empty_like(markers)
    for n in range(len(image)):
        _flood(image[n], markers[n], 0 if mask is None else mask[n], offsets, labels[n])
    return labels


def _flood(
    image: Block, markers: Block, mask: Block, offsets: NDArray[np.int64], out: Block
) -> None:
    xp, types = module_of(image), (image.dtype, image.dtype, np.dtype(f"u{markers.itemsize}"))
    halo = tuple(abs(offsets).max(axis=0, initial=0).tolist())
    bits, tiles = _tiling(image.shape, halo)
    moves = (offsets @ [1 << bits[1] + bits[2], 1 << bits[2], 1]).tolist()
    count, lane_bits = math.prod(tiles), max(0, len(moves) - 1).bit_length()
    table = xp.asarray(np.array(moves + [0] * (32 - len(moves)), "i4"))
    levels = xp.empty(image.size, f"u{image.itemsize}")
    steps, parents = xp.empty(image.size, "u4"), xp.empty(image.size, "u4")
    arrays = (image, markers, mask, levels, steps, parents, out, table)
    fields = (*arrays, len(moves), lane_bits, *image.shape, *bits, *halo, *tiles)

    def run(name: str, blocks: int, rounds: int, most: int) -> None:
        """Launch round after round, until one leaves no work for the next."""
        kernel, work, done = Kernel(_SOURCE, name, types), xp.zeros(3 + 3 * count, "u4"), 0
        while True:
            for turn in range(done, done := done + rounds):
                kernel((min(blocks, most) if turn else blocks,), *fields, work, turn)
            if not to_host(finish(work[:3]))[done % 3]:
                return
            rounds = min(done, _MOST_ROUNDS)

    run("find_levels", count, _FIRST_ROUNDS, _MOST_BLOCKS)
    run("count_steps", count, _FIRST_ROUNDS, _MOST_BLOCKS)
    Kernel(_SOURCE, "find_parents", types)((count,), *fields, 0, 0)
    blocks = math.ceil(image.size / (4 * THREADS))
    run("follow_parents", blocks, 1, blocks)


@functools.lru_cache(64)
def _tiling(shape: tuple[int, ...], halo: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The logarithms of a tile's edges, and the tiles along each axis. It takes the fewest."""
    choices = []
    for z, y in itertools.product(range(_CELL_BITS + 1), repeat=2):
        bits = (z, y, _CELL_BITS - z - y)
        if min(cores := [2**n - 2 * margin for n, margin in zip(bits, halo, strict=True)]) >= 1:
            choices.append(
                (bits, tuple(-(-n // core) for n, core in zip(shape, cores, strict=True)))
            )
    return min(choices, key=lambda choice: math.prod(choice[1]))
