"""The runs of equal labels along the last axis, which are far fewer than the pixels.

Sorted by label, they put each object's pixels together, and every measurement starts from that.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.graph.runs import list_runs
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import as_computable, device_of, module_of, to_host
from gpuarrays.runtime.kernel import Kernel

BATCH = 8
"""The runs that a thread adds up, as in ``runs.cuh``."""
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


def runs_in(
    labels: Block, box: Region, most_runs: int, most_pixels: float = math.inf
) -> Iterator[tuple[Region, Runs]]:
    """The runs of a box in a block, for one part after another that keeps to these limits.

    A part is also no more than a volume, and so small that its sums of squares fit 64 bits.
    """
    fits = box.size * max(*box.shape, 1 << 16) ** 2 < 1 << 62 and math.prod(box.shape[:-3]) <= 1
    fits &= device_of(labels) == "cuda" or box.size <= _HOST_PIXELS
    if not box.size:
        return
    if fits and (found := _find(labels[box.key], most_runs, most_pixels)) is not None:
        yield from ((box, runs) for runs in found)
        return
    axis, span = next((axis, span) for axis, span in enumerate(box) if len(span) > 1)
    for half in span[: len(span) // 2], span[len(span) // 2 :]:
        yield from runs_in(labels, box.replace(axis, half), most_runs, most_pixels)


def _find(labels: Block, most_runs: int, most_pixels: float) -> list[Runs] | None:
    """The list is empty if there are no objects. None is for too many runs or pixels."""
    flat, width = as_computable(labels).ravel(), labels.shape[-1]
    if Kernel.takes(labels):
        found = list_runs(flat, width)
        start, further = found.start.view(np.int32), found.further
    else:
        is_edge = is_new(flat)
        is_edge[::width] = True
        edges = np.append(np.flatnonzero(is_edge), flat.size)
        kept = np.flatnonzero(flat[edges[:-1]])
        start, further = edges[kept], np.diff(edges)[kept] - 1
    if not len(start):
        return []
    if len(start) > most_runs:
        return None
    length = further.astype(start.dtype) + 1
    if flat.size > most_pixels and int(length.sum()) > most_pixels:
        return None
    return [Runs.of((1, 1, *labels.shape)[-3:], flat[start], start, length)]
