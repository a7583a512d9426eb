"""Joins the pieces of objects that meet where blocks do. All of it runs on the host.

A position is a pixel's flat index in the whole array. A piece is its block's number in the upper
32 bits, and its label within that block in the lower.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Region

Integers = NDArray[np.int64]

LABEL_BITS = 32


def neighbours_of(directions: Integers) -> list[tuple[int, ...]]:
    """The moves to the blocks in which a step may end. It may leave along any of its axes."""
    moves = {move for step in directions.tolist() for move in product(*({0, n} for n in step))}
    return sorted(filter(any, moves))


def positions(indices: NDArray[Any], region: Region, shape: Sequence[int]) -> Integers:
    """Those of pixels given by their flat indices within a region."""
    found: Integers = indices.astype(np.int64) + np.ravel_multi_index(region.start, shape)
    for axis in range(1, len(shape)):
        if skipped := (shape[axis] - region.shape[axis]) * math.prod(shape[axis + 1 :]):
            found += (indices // math.prod(region.shape[axis:])).astype(np.int64) * skipped
    return found


def faces(
    region: Region, shape: Sequence[int], directions: Integers, *, outer: bool
) -> Iterator[Region]:
    """The windows of a block from which a step leads out of the array, or else to another block."""
    for axis in np.flatnonzero(directions.any(axis=0)).tolist():
        span = region.spans[axis]
        ends = ((0, span.start == 0), (len(span) - 1, span.stop == shape[axis]))
        for edge in {edge for edge, is_outer in ends if is_outer == outer}:
            yield Region.whole(region.shape).replace(axis, range(edge, edge + 1))


class Border(NamedTuple):
    """The labels on those faces of a block that lead to other blocks."""

    number: int
    region: Region
    faces: dict[Region, NDArray[Any]]
    """By their windows of the block."""

    def labels(self, axis: int, box: Region) -> NDArray[Any]:
        """Those in a box of the array that lies on a face across this axis."""
        key, whole = box.within(self.region), Region.whole(self.region.shape)
        face = self.faces[whole.replace(axis, whole.spans[axis][key[axis]])]
        return face[(*key[:axis], slice(None), *key[axis + 1 :])].ravel()


def links(directions: Integers, own: Border, others: Sequence[Border]) -> Integers:
    """(links, 2): the pieces that a step from one block's border leads from and to."""
    found = [np.empty((0, 2), np.int64)]
    for other, step in product(others, directions):
        met = own.region.shift(step.tolist()).common(other.region)
        if not met.size:
            continue
        axis = int(np.not_equal(own.region.start, other.region.start).argmax())
        here, there = own.labels(axis, met.shift((-step).tolist())), other.labels(axis, met)
        is_new = (here != 0) & (there != 0)
        is_new[1:] &= (here[1:] != here[:-1]) | (there[1:] != there[:-1])
        pairs = np.unique(here[is_new].astype(np.int64) << LABEL_BITS | there[is_new])
        blocks = np.array([own.number, other.number]) << LABEL_BITS
        found.append(np.column_stack(np.divmod(pairs, 1 << LABEL_BITS)) | blocks)
    return np.concatenate(found)


def linked(offsets: Integers, links: Sequence[Integers]) -> Integers:
    """(2, links): the same pieces by their places in one list, given where each block's begin."""
    block, label = np.divmod(np.concatenate(links), 1 << LABEL_BITS)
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
