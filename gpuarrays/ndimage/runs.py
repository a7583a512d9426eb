"""Adds up the objects in one block of labels.

It works on runs of equal labels along the last axis, which are far fewer than the pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.graph.objects import runs_of
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import module_of, to_host

BYTES_PER_VALUE = 32
"""Enough for objects that cover a block. Noise, whose runs are single pixels, needs more."""


@dataclass(frozen=True)
class Totals:
    """A row for each label, in rising order. Coordinates are the whole array's."""

    label: NDArray[Any]
    sums: NDArray[np.float64]
    """Over the pixels: of 1, of each coordinate, and of each channel's intensity."""
    low: NDArray[np.int64]
    high: NDArray[np.int64]
    """The bounding box, with `high` just outside it."""

    @classmethod
    def of(cls, region: Region, labels: Block, intensity: Block = None) -> Self:
        xp, ndim = module_of(labels), labels.ndim
        channels = 0 if intensity is None else int(np.prod(intensity.shape[ndim:]))
        label, starts, lengths = runs_of(labels)
        if not label.size:
            box = np.empty((0, ndim), np.int64)
            return cls(to_host(label), np.empty((0, 1 + ndim + channels)), box, box)
        label, row = xp.unique(label, return_inverse=True)

        def total(values: Block) -> NDArray[Any]:
            return to_host(xp.bincount(row, values.astype(float)))

        def extreme(choose: Any, values: Block) -> NDArray[Any]:
            found, values = xp.empty(label.size, np.int32), values.astype(np.int32)
            found[row] = values  # Any of a label's own values will do to start from.
            choose.at(found, row, values)
            return to_host(found)

        sums, low, high = [total(lengths)], [], []
        for axis, span in enumerate(region):
            first = starts // int(np.prod(labels.shape[axis + 1 :])) % len(span)
            last = first + lengths - 1 if axis == ndim - 1 else first
            sums.append(total((first + last) * lengths) / 2 + span.start * sums[0])
            low.append(extreme(xp.minimum, first).astype(np.int64) + span.start)
            high.append(extreme(xp.maximum, last).astype(np.int64) + span.start + 1)
        if channels:
            inside = xp.flatnonzero(labels)
            run = xp.searchsorted(starts, inside, side="right") - 1
            # By run first: a large object's pixels would all queue to add to one number.
            for values in intensity.reshape(-1, channels).T:
                sums.append(total(xp.bincount(run, values[inside].astype(float))))
        return cls(to_host(label), *map(np.column_stack, (sums, low, high)))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        label, sums, low, high = (
            np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)
        )
        order = np.argsort(label, kind="stable")
        label, starts = np.unique(label[order], return_index=True)
        return cls(
            label,
            np.add.reduceat(sums[order], starts),
            np.minimum.reduceat(low[order], starts),
            np.maximum.reduceat(high[order], starts),
        )
