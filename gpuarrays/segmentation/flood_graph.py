"""The stages of a flood on the host, over a graph of the pixels in the mask.

No loop goes along a path, so a plateau or a spiral takes little longer than any other image.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.stats.keys import keys_of

_Array = NDArray[Any]
_SEA = 0
"""The node that all markers drain into. In a table of neighbours, it stands for a missing one."""


def bytes_per_value(neighbours: int) -> int:
    return 64 + 24 * neighbours


def flood(image: _Array, markers: _Array, mask: _Array | None, offsets: _Array) -> _Array:
    inside = np.ones(image.shape, bool) if mask is None else mask
    names = np.insert(markers[inside], _SEA, 0)
    labels, marked = np.zeros_like(markers), names != 0
    if marked.any():
        neighbours = _neighbours(inside, offsets, len(names))
        levels = _levels(_heights(image[inside]), marked, neighbours)
        parents = _parents(levels, marked, neighbours)
        labels[inside] = names[_roots(parents)][1:]
    return labels


def _never(values: _Array) -> int:
    return int(np.iinfo(values.dtype).max)


def _heights(values: _Array) -> _Array:
    """Integers that sort as the values do. Both zeros are one, and NaN is just below `_never`."""
    with np.errstate(invalid="ignore"):
        keys = keys_of(values + 0)
    return np.insert(np.minimum(keys, _never(keys) - 1), _SEA, _never(keys))


def _neighbours(inside: _Array, offsets: _Array, count: int) -> list[_Array]:
    """For each offset, the node that lies there from each node."""
    margins = (0, *abs(offsets).max(axis=0))
    padded = np.pad(inside, [(n, n) for n in margins])
    places = np.flatnonzero(padded)
    nodes = np.zeros(padded.size, "i4" if count < 2**31 else "i8")
    nodes[places] = np.arange(1, count, dtype=nodes.dtype)
    shifts = offsets @ np.cumprod((1, *padded.shape[:1:-1]))[::-1]
    return [np.insert(nodes.take(places + shift), _SEA, _SEA) for shift in shifts]


def _roots(parents: _Array) -> _Array:
    parents = parents.astype(np.intp)
    while ((further := parents.take(parents)) != parents).any():
        parents = further
    return parents


def _merged(parents: _Array) -> tuple[_Array, int]:
    """The number of each node's tree, and how many there are."""
    numbers = np.cumsum(parents == np.arange(len(parents)), dtype=parents.dtype) - 1
    return numbers.take(_roots(parents)), int(numbers[-1]) + 1


def _levels(heights: _Array, marked: _Array, neighbours: Sequence[_Array]) -> _Array:
    """Pixels first join the basins that they drain into. Only passes between those matter."""
    nodes = np.arange(len(heights), dtype=neighbours[0].dtype)
    drains, lowest = nodes.copy(), heights.copy()
    for others in neighbours:
        theirs = heights.take(others)
        is_lower = (theirs < lowest) | ((theirs == lowest) & (others < drains))
        drains = np.where(is_lower, others, drains)
        np.minimum(lowest, theirs, out=lowest)
    drains[marked] = _SEA
    basins, count = _merged(drains)
    del drains, lowest

    def passes() -> Iterator[tuple[_Array, _Array, _Array]]:
        for others in neighbours:
            at = np.flatnonzero((others > nodes) & (basins.take(others) != basins))
            beyond = others.take(at)
            yield basins.take(at), basins.take(beyond), np.maximum(heights[at], heights[beyond])

    edges = [*map(np.concatenate, zip(*passes(), strict=True))]
    levels: _Array = np.maximum(heights, _spill_levels(edges, count).take(basins))
    return levels


def _spill_levels(edges: list[_Array], count: int) -> _Array:
    """How high each basin fills before it meets the sea, by Boruvka's method.

    Each joins the one behind its lowest pass, which at least halves their number. `edges` has the
    two basins and the height of each pass, and is emptied to free them.
    """
    a, b, heights = edges
    edges.clear()
    lowest, drains = np.full(count, _never(heights), heights.dtype), np.arange(count, dtype=a.dtype)
    np.minimum.at(lowest, a, heights)
    np.minimum.at(lowest, b, heights)
    lowest[_SEA] = 0
    if not heights.size:
        return lowest
    # With ties going to the first basin, a cycle is always of two.
    drains[lowest < _never(heights)] = count
    for own, other in ((a, b), (b, a)):
        at = np.flatnonzero(heights == lowest.take(own))
        np.minimum.at(drains, own.take(at), other.take(at))
    drains[_SEA] = _SEA
    nodes = np.arange(count, dtype=a.dtype)
    lakes, count = _merged(
        np.where(drains.take(drains) == nodes, np.minimum(drains, nodes), drains)
    )
    a, b = lakes.take(a), lakes.take(b)
    at = np.flatnonzero(a != b)
    edges += [a.take(at), b.take(at), heights.take(at)]
    del a, b, heights, at, own, other, drains, nodes
    levels: _Array = np.maximum(lowest, _spill_levels(edges, count).take(lakes))
    return levels


def _parents(levels: _Array, marked: _Array, neighbours: Sequence[_Array]) -> _Array:
    steps = _steps(levels, marked, neighbours)
    parents = nodes = np.arange(len(levels), dtype=neighbours[0].dtype)
    lowest, fewest = levels.copy(), steps
    for others in neighbours:
        level, count = levels.take(others), steps.take(others)
        is_sooner = (level < lowest) | ((level == lowest) & (count < fewest))
        parents, fewest = np.where(is_sooner, others, parents), np.where(is_sooner, count, fewest)
        np.minimum(lowest, level, out=lowest)
    return np.where(marked, nodes, parents)


def _steps(levels: _Array, marked: _Array, neighbours: Sequence[_Array]) -> _Array:
    from scipy.sparse import csgraph, csr_array

    is_flat = ~marked & (levels < _never(levels))
    for others in neighbours:
        is_flat &= levels.take(others) >= levels
    steps, flat = np.zeros(len(levels), "u4"), np.flatnonzero(is_flat)
    if not flat.size:
        return steps
    # Flat pixels that touch have one level. Node 0 now stands for all the others.
    numbers = np.zeros(len(levels), neighbours[0].dtype)
    numbers[flat] = np.arange(1, len(flat) + 1)
    links = np.empty((len(flat), len(neighbours)), numbers.dtype)
    is_first, own = np.zeros(len(flat), bool), levels.take(flat)
    for n, others in enumerate(neighbours):
        beside = others.take(flat)
        links[:, n] = linked = numbers.take(beside)
        is_first |= (linked == 0) & (levels.take(beside) == own)
    first = numbers[flat[is_first]]
    starts = np.insert(len(first) + len(neighbours) * np.arange(len(flat) + 1), 0, 0)
    links = np.concatenate([first, links.ravel()])
    if len(links) < 2**31:
        starts = starts.astype(links.dtype)
    graph = csr_array((np.ones(len(links)), links, starts), (len(flat) + 1,) * 2)
    steps[flat] = csgraph.dijkstra(graph, indices=0)[1:]
    return steps
