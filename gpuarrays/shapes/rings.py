"""Traces labels into rings, with array operations that serve both NumPy and CuPy.

A shape made of pixels is fixed by its corners. Sorted by rows, they pair up into its horizontal
edges, and sorted by columns into its vertical ones. Each corner has a sign, which is that of the
shape's mixed second difference, and signs alternate along a ring. Differences add up, so the
corners of an object are the sum of its pieces' corners, and a block needs no halo.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import per_process
from gpuarrays.graph.spans import members
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import device_of, module_of
from gpuarrays.runtime.pinned import download

_LARGEST_PIECE = 1 << 27
_PIXELS_PER_TURN, _FEWEST_TURNS, _BYTES_PER_TURN = 16, 1 << 14, 384
"""A piece is halved if it has more turns, which are points where up to four outlines turn."""
_LOW = (1 << 32) - 1
"""Two numbers are sorted as one, with the second in these bits."""
_gpu_lock = per_process()(threading.Lock)
"""A piece takes hundreds of short calls, which are slower if threads vie for the GIL."""


@dataclass(frozen=True)
class Rings:
    """On the host. The rings of an object are in the order of their first rows, then columns."""

    label: NDArray[Any]
    sizes: NDArray[np.int64]
    points: NDArray[np.int32]
    """The x and y of every other vertex. From each, its ring goes across, and then up or down.

    A ring starts with its first horizontal edge, which a shell follows to the right.
    """

    def __sizeof__(self) -> int:
        return self.label.nbytes + self.sizes.nbytes + self.points.nbytes

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def is_shell(self) -> NDArray[np.bool_]:
        x, starts = self.points[:, 0], self.starts
        return x[starts] < x[starts + 1]

    @property
    def next_x(self) -> NDArray[np.int32]:
        """Where the horizontal edge from each point ends."""
        x, starts = np.roll(self.points[:, 0], -1), self.starts
        x[starts + self.sizes - 1] = self.points[starts, 0]
        return x

    def take(self, rings: NDArray[np.intp]) -> Self:
        sizes = self.sizes[rings]
        points = self.points.take(members(self.starts[rings], sizes), axis=0)
        return type(self)(self.label[rings], sizes, points)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*((part.label, part.sizes, part.points) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))


def working_bytes(region: Region, itemsize: int) -> int:
    size = min(region.size, _LARGEST_PIECE)
    return (size + 2 * sum(region.shape)) * (itemsize + 8) + _most_turns(size) * _BYTES_PER_TURN


def trace(region: Region, labels: Block) -> list[Rings]:
    """The rings of each piece of a block, sorted by label, as if nothing lay round the piece."""
    return list(_pieces(region, labels, _most_turns(min(region.size, _LARGEST_PIECE))))


def _most_turns(size: int) -> int:
    return max(size // _PIXELS_PER_TURN, _FEWEST_TURNS)


def _pieces(region: Region, labels: Block, most: int) -> Iterator[Rings]:
    if region.size <= _LARGEST_PIECE and (found := _piece(region, labels, most)) is not None:
        yield from found
        return
    axis = int(np.argmax(region.shape))
    span = region.spans[axis]
    for half in (span[: len(span) // 2], span[len(span) // 2 :]):
        part = region.replace(axis, half)
        yield from _pieces(part, labels[part.within(region)], most)


def _piece(region: Region, labels: Block, most: int) -> list[Rings] | None:
    """None if there are too many turns."""
    with _gpu_lock() if device_of(labels) == "cuda" else nullcontext():
        if (corners := _corners(region, labels, most)) is None:
            return None
        return [_link(*corners)] if corners else []


def _corners(region: Region, labels: Block, most: int) -> tuple[Block, ...] | None:
    """The label, the place, and whether the sign is positive; sorted by label and place."""
    xp, width = module_of(labels), labels.shape[1] + 2
    padded = xp.zeros((labels.shape[0] + 2, width), labels.dtype)
    padded[1:-1, 1:-1] = labels
    flat = padded.ravel()
    differs = flat[1:] != flat[:-1]
    turns = differs[width:] | differs[:-width]
    differs = flat[width:] != flat[:-width]
    turns &= differs[1:] | differs[:-1]
    del differs
    turns = xp.flatnonzero(turns)
    if not 0 < turns.size <= most:
        return None if turns.size else ()
    # The four pixels round each turn. Those on the left come first, as their edges do in a row.
    own = flat.take(turns[:, None] + xp.asarray([0, width, 1, width + 1])).reshape(-1, 2, 2)
    beside, above = own != own[:, ::-1], own != own[:, :, ::-1]
    is_inner = ~beside & ~above & (own != own[:, ::-1, ::-1])
    found = xp.flatnonzero((beside & above | is_inner) & (own != 0))
    found = found.take(xp.argsort(own.take(found), kind="stable"))
    is_positive = is_inner ^ xp.asarray([[True, False], [False, True]])
    places = (turns // width + region.start[0] << 32) + (turns % width + region.start[1])
    return own.take(found), places.take(found >> 2), is_positive.take(found)


def _link(label: Block, places: Block, is_positive: Block) -> Rings:
    """Corners 2n and 2n + 1 make horizontal edge n, which runs from the positive one."""
    xp = module_of(label)
    order = xp.argsort((_ranks(label) << 32) + (places & _LOW), kind="stable")
    # Where two pixels meet only at a corner, it is there twice. The rings first keep them apart.
    twins = _repeats(places.take(order), label)
    _swap(order, twins[~is_positive.take(order.take(twins))])
    successor, first, ahead = _cycles(order, is_positive)
    # A ring that touches itself is not valid. The other choice there splits it in two.
    twins = twins[first.take(order.take(twins) >> 1) == first.take(order.take(twins + 1) >> 1)]
    if twins.size:
        _swap(order, twins)
        del successor, first, ahead
        successor, first, ahead = _cycles(order, is_positive)
    heads = xp.flatnonzero(ahead == 0)
    sizes = ahead.take(successor.take(heads)) + 1
    ends = xp.empty_like(first)
    ends[heads] = xp.cumsum(sizes)
    ahead[heads] = sizes
    linked = xp.empty_like(first)
    linked[ends.take(first) - ahead] = xp.where(is_positive[::2], places[::2], places[1::2])
    points = download(linked).view(np.int32).reshape(-1, 2)
    return Rings(download(label.take(2 * heads)), download(sizes), points)


def _cycles(order: Block, is_positive: Block) -> tuple[Block, Block, Block]:
    """For each horizontal edge: the next, the first of its ring, and the steps on to that one."""
    xp = module_of(order)
    goes_up, upper, lower = is_positive.take(order[::2]), order[::2] >> 1, order[1::2] >> 1
    successor = xp.empty_like(upper)
    successor[xp.where(goes_up, lower, upper)] = xp.where(goes_up, upper, lower)
    del goes_up, upper, lower
    best, jump, step = xp.arange(successor.size) << 32, successor, 1
    # CuPy's `any` does not use CUB.
    while ((further := best.take(jump) + step) < best).view(np.uint8).max():
        best, jump, step = xp.minimum(best, further), jump.take(jump), 2 * step
    return successor, best >> 32, best & _LOW


def _swap(values: Block, at: Block) -> None:
    values[at], values[at + 1] = values.take(at + 1), values.take(at)


def _repeats(a: Block, b: Block) -> Block:
    """The indices at which both arrays have the same values as at the next."""
    return module_of(a).flatnonzero((a[1:] == a[:-1]) & (b[1:] == b[:-1]))


def _ranks(values: Block) -> Block:
    """Numbers from 0 for the distinct values of a sorted array."""
    xp = module_of(values)
    is_new = xp.zeros(values.size, np.int64)
    is_new[1:] = values[1:] != values[:-1]
    return xp.cumsum(is_new)


def join(parts: Sequence[Rings]) -> Rings:
    """Whole objects from all their pieces. They are sorted, and each hole follows its shell."""
    rings = Rings.concatenate(parts)
    order = np.arange(rings.label.size)
    if (cut := _maybe_cut(rings, [part.label for part in parts])).size:
        rings = Rings.concatenate([rings, _union(rings.take(cut))])
        order = np.delete(np.arange(rings.label.size), cut)
    (x, y), starts = rings.points.T, rings.starts[order]
    order = order[np.lexsort((np.minimum(x[starts], x[starts + 1]), y[starts], rings.label[order]))]
    rank, is_shell = _ranks(rings.label[order]), rings.is_shell[order]
    shells, holes = np.bincount(rank, is_shell), np.bincount(rank, ~is_shell)
    if (unsure := np.flatnonzero(((shells > 1) & (holes > 0))[rank])).size:
        some = order[unsure]
        order[unsure] = some[np.argsort(_shells_of(rings.take(some)), kind="stable")]
    return rings.take(order)


def _maybe_cut(rings: Rings, labels: Sequence[NDArray[Any]]) -> NDArray[np.intp]:
    """Of the objects that are in several pieces, the rings that reach furthest in each piece.

    Those include all that reach its edge. No other ring is changed by joining the pieces.
    """
    distinct, counts = np.unique(np.concatenate([*map(np.unique, labels)]), return_counts=True)
    shared = np.flatnonzero(np.isin(rings.label, distinct[counts > 1]))
    piece = np.repeat(np.arange(len(labels)), [*map(len, labels)])[shared]
    _, firsts, piece = np.unique(piece, return_index=True, return_inverse=True)
    rings, is_cut = rings.take(shared), np.zeros(shared.size, bool)
    for extreme in (np.minimum, np.maximum):
        own = extreme.reduceat(rings.points, rings.starts)
        is_cut |= (own == extreme.reduceat(own, firsts)[piece]).any(axis=1)
    return shared[is_cut]


def _union(rings: Rings) -> Rings:
    x, y = rings.points.T.astype(np.int64)
    places = np.concatenate([(y << 32) + x, (y << 32) + rings.next_x])
    label = np.tile(np.repeat(rings.label, rings.sizes), 2)
    order = np.lexsort((places, label))
    label, places, signs = label[order], places[order], np.where(order < x.size, 1, -1)
    starts = np.delete(np.arange(order.size), _repeats(places, label) + 1)
    sums = np.add.reduceat(signs, starts)
    kept = np.repeat(starts, counts := np.abs(sums))
    return _link(label[kept], places[kept], np.repeat(sums > 0, counts))


def _shells_of(rings: Rings) -> NDArray[np.intp]:
    """The number of each ring's shell.

    The object's nearest edge above a hole belongs to the same polygon: to its shell, or to a hole
    that starts higher up.
    """
    shells, rank = np.arange(rings.label.size), _ranks(rings.label) << 32
    (x, y), next_x = rings.points.T, rings.next_x
    holes = np.flatnonzero(~rings.is_shell)
    tops = rings.starts[holes]
    columns, column = np.unique(rank[holes] + next_x[tops], return_inverse=True)
    edges = np.flatnonzero(x < next_x)
    ring = np.repeat(shells, rings.sizes)[edges]
    low, high = (np.searchsorted(columns, rank[ring] + end[edges]) for end in (x, next_x))
    crossings = (members(low, high - low) << 32) + np.repeat(y[edges], high - low)
    order = np.argsort(crossings)
    above = order[np.searchsorted(crossings[order], (column << 32) + y[tops]) - 1]
    shells[holes] = np.repeat(ring, high - low)[above]
    while (shells != (further := shells[shells])).any():
        shells = further
    return shells
