"""The stages of a flood on the GPU. ``flood.cu`` says how they work."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block, grid_shape
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import THREADS, Kernel

_SOURCE = Path(__file__).with_name("flood.cu")
_TILES = ((1, 32, 32), (8, 8, 16), (1, 1, 1024))
"""With their halos. A flood takes the one of which it needs the fewest."""
_FOLLOWED = 4
"""As in ``flood.cu``."""
_MOST_BLOCKS = 4096
_FIRST_ROUNDS, _MOST_ROUNDS = 4, 256
"""How many rounds pass before the host asks whether there is more to do. It doubles each time."""


def bytes_per_value(neighbours: int) -> int:
    return 25


def flood(image: Block, markers: Block, mask: Block | None, offsets: NDArray[np.int64]) -> Block:
    xp, shape, size = module_of(image), image.shape[1:], image[0].size
    halo = abs(offsets).max(axis=0)
    cores = {edges: (edges - 2 * halo).tolist() for edges in _TILES}
    grids = {edges: grid_shape(shape, core) for edges, core in cores.items() if min(core) > 0}
    edges = min(grids, key=lambda edges: math.prod(grids[edges]))
    constants = {"EDGES": edges, "HALO": halo, "NEIGHBOURS": (offsets + 1) @ [9, 3, 1]}
    prelude = "".join(f"#define {k} {', '.join(map(str, v))}\n" for k, v in constants.items())
    types = (image.dtype, image.dtype, np.dtype(f"u{markers.itemsize}"))
    tiles, blocks = math.prod(grids[edges]), math.ceil(size / (_FOLLOWED * THREADS))

    labels, levels = xp.empty_like(markers), xp.empty(size, f"u{image.itemsize}")
    steps, parents = xp.empty(size, "u4"), xp.empty(size, "u4")

    def run(first: str, later: str, blocks: int, most: int, rounds: int) -> None:
        """Launch round after round, until one leaves no work for the next."""
        work, done = xp.zeros(3 + 3 * tiles, "u4"), 0
        while not done or to_host(finish(work[:3]))[done % 3]:
            for turn in range(done, done := done + rounds):
                kernel = Kernel(_SOURCE, later if turn else first, types, prelude)
                kernel((min(blocks, most) if turn else blocks,), *fields, work, turn)
            rounds = min(done, _MOST_ROUNDS)

    for n in range(len(image)):
        arrays = (image[n], markers[n], 0 if mask is None else mask[n], levels, steps, parents)
        fields = (*arrays, labels[n], *shape, *grids[edges])
        run("start_levels", "lower_levels", tiles, _MOST_BLOCKS, _FIRST_ROUNDS)
        run("start_steps", "lower_steps", tiles, _MOST_BLOCKS, _FIRST_ROUNDS)
        Kernel(_SOURCE, "find_parents", types, prelude)((tiles,), *fields, 0, 0)
        run("follow_parents", "follow_parents", blocks, blocks, 1)
    return labels
