"""Joins the pieces of objects that meet where blocks do. All of it runs on the host.

A position is a pixel's flat index in the whole array. A piece is its block's number in the upper
32 bits, and its label within that block in the lower.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import to_host

Integers = NDArray[np.int64]
Pieces = tuple[Integers, NDArray[Any]]
"""The position at which each of a block's pieces starts, and its kind."""

_LABEL_BITS = 32


def directions_of(structure: NDArray[np.bool_]) -> Integers:
    """(directions, axes): one of each two opposite steps that connect."""
    steps = np.argwhere(structure) - 1
    return steps[: len(steps) // 2]


def neighbours_of(directions: Integers) -> list[tuple[int, ...]]:
    """The moves to the blocks in which a step may end. It may leave along any of its axes."""
    moves = {move for step in directions.tolist() for move in product(*({0, n} for n in step))}
    return sorted(filter(any, moves))


def positions(coordinates: Sequence[Any], region: Region, shape: Sequence[int]) -> Integers:
    """Those of pixels given by their coordinates within a region."""
    moved = [along + start for along, start in zip(coordinates, region.start, strict=True)]
    return np.asarray(np.ravel_multi_index(moved, shape))


@dataclass(frozen=True)
class Border:
    """A block's pixels that belong to an object and face another block, in rising order."""

    position: Integers
    piece: Integers

    def __sizeof__(self) -> int:
        return self.position.nbytes + self.piece.nbytes

    @classmethod
    def of(
        cls, labels: Block, number: int, region: Region, shape: Sequence[int], directions: Integers
    ) -> Self:
        found = [(np.empty(0, np.int64),) * 2]
        for axis in np.flatnonzero(directions.any(axis=0)).tolist():
            span = region.spans[axis]
            facing = ((span[0], span.start > 0), (span[-1], span.stop < shape[axis]))
            for edge in {edge for edge, has_neighbour in facing if has_neighbour}:
                face = region.replace(axis, range(edge, edge + 1))
                values = to_host(labels[face.within(region)])
                inside = np.nonzero(values)
                found.append((positions(inside, face, shape), values[inside].astype(np.int64)))
        position, label = map(np.concatenate, zip(*found, strict=True))
        position, first = np.unique(position, return_index=True)
        return cls(position, number << _LABEL_BITS | label[first])


def links(
    directions: Integers, shape: Sequence[int], own: Border, others: Sequence[Border]
) -> Integers:
    """(links, 2): the pieces that a step from one block's border leads from and to."""
    pairs = [np.empty((0, 2), np.int64)]
    coordinates = np.column_stack(np.unravel_index(own.position, shape))
    for step in directions:
        moved = coordinates + step
        inside = ((moved >= 0) & (moved < shape)).all(axis=1)
        targets, pieces = np.ravel_multi_index(tuple(moved[inside].T), shape), own.piece[inside]
        for other in (each for each in others if each.position.size):
            at = np.searchsorted(other.position, targets).clip(max=other.position.size - 1)
            meets = other.position[at] == targets
            pairs.append(np.column_stack([pieces[meets], other.piece[at[meets]]]))
    return np.unique(np.concatenate(pairs), axis=0)


def number(dtype: np.dtype[Any], pieces: Sequence[Pieces], links: Sequence[Integers]) -> list[Any]:
    """The count of objects, and then for each block the final number of each of its labels."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first, kind = map(np.concatenate, zip(*pieces, strict=True))
    offsets = np.cumsum([0, *(len(firsts) for firsts, _ in pieces)])
    block, label = np.divmod(np.concatenate(links), 1 << _LABEL_BITS)
    ends = (offsets[block] + label - 1).T
    ends = ends[:, kind[ends[0]] == kind[ends[1]]]
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(len(first),) * 2)
    count, objects = connected_components(graph, directed=False)
    check_count(count, dtype)
    start = np.full(count, np.iinfo(np.int64).max)
    np.minimum.at(start, objects, first)
    numbers = np.empty(count, dtype)
    numbers[np.argsort(start)] = np.arange(1, count + 1)
    blocks = np.split(numbers[objects], offsets[1:-1])
    return [np.int64(count), *(np.insert(own, 0, 0) for own in blocks)]


def check_count(count: int, dtype: np.dtype[Any]) -> None:
    if count > np.iinfo(dtype).max:
        raise ArgumentError(f"an output of {dtype} cannot number {count:,} objects")
