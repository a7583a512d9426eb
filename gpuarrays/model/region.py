"""Boxes in an array."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product, starmap
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Region:
    """A box: along each axis, a range of indices with step 1."""

    spans: tuple[range, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls(tuple(range(length) for length in shape))

    @classmethod
    def around(cls, key: Any, shape: Sequence[int]) -> tuple[Self, tuple[Any, ...]]:
        """The box that holds ``array[key]``, and the key that picks it out of that box.

        `key` holds slices, integers and lists of integers, as dask passes them.
        """
        items = key if isinstance(key, tuple) else (key,)
        items += (slice(None),) * (len(shape) - len(items))
        spans, rest = zip(*map(_bound, items, shape), strict=True)
        return cls(spans), rest

    @staticmethod
    def spans_of(chunks: Sequence[Sequence[int]]) -> list[list[range]]:
        """For each axis of an array, the span of each block along it."""
        return [list(starmap(range, pairwise([0, *accumulate(sizes)]))) for sizes in chunks]

    @classmethod
    def grid(cls, chunks: Sequence[Sequence[int]]) -> dict[tuple[int, ...], Self]:
        """The box of each block of an array, by the block's index, in C order."""
        indices = product(*(range(len(sizes)) for sizes in chunks))
        return dict(zip(indices, map(cls, product(*cls.spans_of(chunks))), strict=True))

    def __iter__(self) -> Iterator[range]:
        return iter(self.spans)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def key(self) -> tuple[slice, ...]:
        """What cuts this box out of the whole array."""
        return tuple(slice(span.start, span.stop) for span in self)

    def replace(self, axis: int, span: range) -> Self:
        return type(self)((*self.spans[:axis], span, *self.spans[axis + 1 :]))

    def shift(self, by: Sequence[int]) -> Self:
        moves = zip(self, by, strict=True)
        return type(self)(tuple(range(span.start + n, span.stop + n) for span, n in moves))

    def widened(self, by: int | Sequence[int]) -> Self:
        """By one margin on every side, or by one for each axis."""
        margins = zip(self, by if isinstance(by, Sequence) else [by] * len(self.spans), strict=True)
        return type(self)(tuple(range(span.start - n, span.stop + n) for span, n in margins))

    def common(self, other: "Region") -> Self:
        """The part that lies in another box too. It may be empty."""
        pairs = zip(self, other, strict=True)
        return type(self)(
            tuple(range(max(s.start, t.start), min(s.stop, t.stop)) for s, t in pairs)
        )

    @property
    def start(self) -> tuple[int, ...]:
        return tuple(span.start for span in self)

    def clip(self, shape: Sequence[int]) -> Self:
        """The part of the box that lies in an array of this shape."""
        return type(self)(
            tuple(
                range(min(max(span.start, 0), length), min(max(span.stop, 0), length))
                for span, length in zip(self, shape, strict=True)
            )
        )

    def within(self, outer: "Region") -> tuple[slice, ...]:
        """The key that cuts this box out of an array holding `outer`."""
        return tuple(
            slice(span.start - around.start, span.stop - around.start)
            for span, around in zip(self, outer, strict=True)
        )


def grid_shape(shape: Sequence[int], step: Sequence[int]) -> tuple[int, ...]:
    """How many boxes of shape `step` it takes to cover each axis."""
    return tuple(-(-length // edge) for length, edge in zip(shape, step, strict=True))


def even_step(length: int, most: int) -> int:
    """The step, from 1 to `most`, that cuts `length` into the fewest and most equal parts."""
    count = -(-length // max(1, most))
    return -(-length // count)


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The key that indexes one axis."""
    return (*(slice(None),) * axis, item)


def _bound(item: Any, length: int) -> tuple[range, Any]:
    if isinstance(item, slice):
        picked = range(length)[item]
        if not picked:
            return range(0), slice(None)
        first, last = sorted((picked[0], picked[-1]))
        return range(first, last + 1), slice(None, None, picked.step)
    if np.ndim(item) == 0:
        index = range(length)[operator.index(item)]
        return range(index, index + 1), 0
    indices = np.arange(length)[item]
    if not indices.size:
        return range(0), indices
    return range(int(indices.min()), int(indices.max()) + 1), indices - indices.min()
