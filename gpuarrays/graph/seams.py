"""Joins the pieces of objects that meet where blocks do. All of it runs on the host.

A position is a pixel's flat index in the whole array. A piece is its block's number in the upper
32 bits, and its label within that block in the lower.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Region

Integers = NDArray[np.int64]

_LABEL_BITS = 32


def neighbours_of(directions: Integers) -> list[tuple[int, ...]]:
    """The moves to the blocks in which a step may end. It may leave along any of its axes."""
    moves = {move for step in directions.tolist() for move in product(*({0, n} for n in step))}
    return sorted(filter(any, moves))


def positions(coordinates: Sequence[Any], region: Region, shape: Sequence[int]) -> Integers:
    """Those of pixels given by their coordinates within a region."""
    moved = [along + start for along, start in zip(coordinates, region.start, strict=True)]
    return np.asarray(np.ravel_multi_index(moved, shape))


def faces(
    region: Region, shape: Sequence[int], directions: Integers, *, outer: bool
) -> Iterator[Region]:
    """The windows of a block from which a step leads out of the array, or else to another block."""
    for axis in np.flatnonzero(directions.any(axis=0)).tolist():
        span = region.spans[axis]
        ends = ((0, span.start == 0), (len(span) - 1, span.stop == shape[axis]))
        for edge in {edge for edge, is_outer in ends if is_outer == outer}:
            yield Region.whole(region.shape).replace(axis, range(edge, edge + 1))


@dataclass(frozen=True)
class Border:
    """A block's pixels that belong to an object and face another block, in rising order."""

    position: Integers
    piece: Integers

    def __sizeof__(self) -> int:
        return self.position.nbytes + self.piece.nbytes

    @classmethod
    def of(
        cls,
        labels_in: Callable[[Region], NDArray[Any]],
        number: int,
        region: Region,
        shape: Sequence[int],
        directions: Integers,
    ) -> Self:
        """`labels_in` gives those of a window of the block."""
        found = [(np.empty(0, np.int64),) * 2]
        for face in faces(region, shape, directions, outer=False):
            inside = np.nonzero(values := labels_in(face))
            position = positions(inside, face.shift(region.start), shape)
            found.append((position, values[inside].astype(np.int64)))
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
    found = np.concatenate(pairs)
    found = found[np.lexsort(found.T)]
    return found[np.diff(found, axis=0, prepend=0).any(axis=1)]


def linked(offsets: Integers, links: Sequence[Integers]) -> Integers:
    """(2, links): the same pieces by their places in one list, given where each block's begin."""
    block, label = np.divmod(np.concatenate(links), 1 << _LABEL_BITS)
    return np.asarray(offsets[block] + label - 1).T


def alike(identities: NDArray[Any]) -> Integers:
    """(2, links): places in the list that have to be joined, so that equal identities are."""
    order = np.argsort(identities)
    in_order = identities[order]
    same = np.flatnonzero(in_order[1:] == in_order[:-1])
    return np.stack([order[same], order[same + 1]])


def combined(combine: np.ufunc, measures: NDArray[Any], ends: Integers) -> NDArray[Any]:
    """For each piece, the measure of its whole object. Only the linked pieces take any work."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    pieces, nodes = np.unique(ends.ravel(), return_inverse=True)
    graph = coo_array((np.ones(ends.shape[1], bool), np.split(nodes, 2)), (len(pieces),) * 2)
    count, objects = connected_components(graph, directed=False)
    order = np.argsort(objects)
    totals = combine.reduceat(
        measures[pieces[order]], objects[order].searchsorted(np.arange(count))
    )
    whole = measures.copy()
    whole[pieces] = totals[objects]
    return whole
