"""The runs of equal labels along the last axis, which are far fewer than the pixels.

Sorted by label, they put each object's pixels together, and every measurement starts from that.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import as_computable, device_of, module_of, to_host
from gpuarrays.runtime.kernel import THREADS, Kernel

BATCH = 8
"""The runs that a thread adds up, as in ``runs.cuh``."""
_SOURCE = Path(__file__).with_name("runs.cu")
_BITS = 32
_HOST_PIXELS = 1 << 22
"""NumPy's temporary arrays are quickest if they are small."""


@dataclass(frozen=True)
class Runs:
    """In the order of their labels, and then of their places. Each object has a row in a table."""

    shape: tuple[int, ...]
    """The block's, as a volume."""
    label: NDArray[Any]
    """Of each row, on the host."""
    first: Block
    """Each row's first run."""
    row: Block
    start: Block
    """An index into the flattened block."""
    length: Block

    @classmethod
    def of(cls, shape: tuple[int, ...], label: Block, start: Block, length: Block) -> Self:
        xp = module_of(label)
        order = xp.argsort(label, kind="stable")
        is_first = is_new(label := label[order])
        first, row = xp.flatnonzero(is_first), xp.cumsum(is_first, dtype=np.int32) - 1
        return cls(shape, to_host(label[first]), first, row, start[order], length[order])

    @property
    def fields(self) -> tuple[Any, ...]:
        """Those of ``Runs`` in ``runs.cuh``."""
        return self.start, self.length, self.row, len(self.row), len(self.label), *self.shape[1:]

    @cached_property
    def pixels(self) -> tuple[Block, Block]:
        """The flat index of every pixel, object by object, and where each object starts in that."""
        xp = module_of(self.start)
        ends = xp.cumsum(self.length, dtype=np.int64)
        steps = xp.ones(int(ends[-1]), np.int64)
        steps[:1] = self.start[:1]
        steps[ends[:-1]] += self.start[1:] - self.start[:-1] - self.length[:-1]
        return xp.cumsum(steps, out=steps), (ends - self.length)[self.first]

    def gather(self, plane: Block) -> Block:
        """An array's values at `pixels`."""
        return plane.reshape(-1)[self.pixels[0]]


def is_new(*keys: Block) -> Block:
    """Where any of some arrays differs from its value before, and at the start."""
    found = module_of(keys[0]).ones(len(keys[0]), bool)
    found[1:] = keys[0][1:] != keys[0][:-1]
    return found | is_new(*keys[1:]) if keys[1:] else found


def launch(name: str, dtype: np.dtype[Any], threads: int, *fields: int | Block) -> None:
    Kernel(_SOURCE, name, (dtype,))((math.ceil(threads / THREADS),), *fields)


def runs_in(
    labels: Block, box: Region, most_runs: int, most_pixels: float = math.inf
) -> Iterator[tuple[Region, Runs]]:
    """The runs of a box in a block, for one part after another that keeps to these limits.

    A part is also no more than a volume, and so small that its sums of squares fit 64 bits.
    """
    if not box.size:
        return
    fits = box.size * max(*box.shape, 1 << 16) ** 2 < 1 << 62 and math.prod(box.shape[:-3]) == 1
    if fits and (device_of(labels) == "cuda" or box.size <= _HOST_PIXELS):
        find = _find_by_kernels if Kernel.takes(labels) else _find_on_host
        count, listed = find(as_computable(labels[box.key]).ravel(), box.shape[-1])
        if not count:
            return
        if count <= most_runs:
            runs = Runs.of((1, 1, *box.shape)[-3:], *listed())
            if box.size <= most_pixels or int(runs.length.sum()) <= most_pixels:
                del listed
                yield box, runs
                return
            del runs
        del listed
    axis, span = next((axis, span) for axis, span in enumerate(box) if len(span) > 1)
    for half in span[: len(span) // 2], span[len(span) // 2 :]:
        yield from runs_in(labels, box.replace(axis, half), most_runs, most_pixels)


_Found = tuple[int, Callable[[], tuple[Block, Block, Block]]]
"""How many runs there are, and a function that gives their labels, starts and lengths."""


def _find_on_host(flat: NDArray[Any], width: int) -> _Found:
    changes = is_new(flat)
    changes[::width] = True
    edges = np.append(np.flatnonzero(changes), flat.size)
    kept = np.flatnonzero(label := flat[edges[:-1]])
    return len(kept), lambda: (label[kept], edges[kept], edges[kept + 1] - edges[kept])


def _find_by_kernels(flat: Block, width: int) -> _Found:
    xp, words = module_of(flat), (flat.size // (THREADS * _BITS) + 1) * THREADS
    changes, starts, counts = xp.empty((3, words), np.int32)
    launch("mark", flat.dtype, words, flat, flat.size, width, changes, starts, counts, 0, 0, 0)
    ends = xp.cumsum(counts, dtype=np.int32)
    count = int(ends[-1])

    def listed() -> tuple[Block, Block, Block]:
        out = xp.empty(count, flat.dtype), xp.empty(count, np.int32), xp.empty(count, np.int32)
        launch("list", flat.dtype, words, flat, flat.size, width, changes, starts, ends, *out)
        return out

    return count, listed
