"""One pass of `nearest.py` on the host, over as many lines at a time as fit in the cache."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SLAB = 1 << 16
"""The values that are searched together, unless one line has more."""
_MOST_SHIFTED_BYTES = 1024
"""Trying every gap is faster than bisecting, up to a reach of this many bytes."""
_ROUND = 16
"""How many gaps are tried before the reach is worked out again."""


def bits_beside_labels(shape: tuple[int, ...]) -> int:
    """How many bits a square may have, if it shares 61 with the rank of a label in its slab."""
    return 61 - max((_SLAB, *shape)).bit_length()


def lower_envelope(
    labels: NDArray[Any] | None, squares: NDArray[Any], weight: int, limit: int, span: range
) -> tuple[NDArray[Any] | None, NDArray[Any]]:
    """A label rides in the low bits of its square, so that the smaller one wins a tie."""
    length, shape = len(squares), (*squares.shape[1:], len(span))
    squares = squares.reshape(length, -1)
    out = np.empty((squares.shape[1], len(span)), squares.dtype)
    out_labels = np.empty(out.shape, labels.dtype if labels is not None else "V0")
    step = max(1, _SLAB // length)
    for lines in (slice(start, start + step) for start in range(0, len(out), step)):
        if labels is None:
            out[lines] = _least(squares[:, lines], weight, limit, span).T
            continue
        codes, table = labels.reshape(length, -1)[:, lines], None
        if codes.min() < 0 or int(codes.max()).bit_length() + limit.bit_length() > 61:
            table, codes = np.unique(codes, return_inverse=True)
        bits = int(codes.max()).bit_length()
        keys = squares[:, lines].astype("i8") << bits | codes.astype("i8")
        keys = _least(keys, weight << bits, limit << bits, span).T
        out[lines], codes = keys >> bits, keys & (1 << bits) - 1
        out_labels[lines] = np.where(
            out[lines] < limit, codes if table is None else table[codes], 0
        )
    return None if labels is None else out_labels.reshape(shape), out.reshape(shape)


def _least(keys: NDArray[Any], weight: int, limit: int, span: range) -> NDArray[Any]:
    """Lines run down the first axis, here and in the result."""
    keys = keys.astype("u2" if limit < 2**15 else "u4" if limit < 2**31 else "i8", order="C")
    best: NDArray[Any] = np.minimum(keys[span.start : span.stop], limit)
    floor = int(keys.min())
    for gap in range(1, len(keys)):
        if gap % _ROUND == 1:
            reach = min(math.isqrt(max(0, int(best.max()) - floor) // weight), len(keys))
            if reach * keys.itemsize > _MOST_SHIFTED_BYTES:
                if not ((keys >= weight) & (keys < limit)).any():
                    return _either_side(keys, weight, limit, span)
                if gap > _ROUND:
                    return _bisect(np.ascontiguousarray(keys.T, "i8"), weight, limit, span).T
        if gap > reach:
            break
        start = max(span.start - gap, 0)
        sums = keys[start : span.stop + gap] + weight * gap**2
        after = sums[span.start + gap - start :][: len(span)]
        before = sums[: max(span.stop - gap - start, 0)]
        for own, other in (best[: len(after)], after), (best[len(span) - len(before) :], before):
            np.minimum(own, other, out=own)
    return best


def _either_side(keys: NDArray[Any], weight: int, limit: int, span: range) -> NDArray[Any]:
    """In the first pass all sites start level, so only the nearest on either side can win."""
    at, reach = np.arange(len(keys))[:, None], math.isqrt(limit // weight) + 1
    before = np.maximum.accumulate(at * (keys < limit))
    after = at[-1] - np.maximum.accumulate(at * (keys[::-1] < limit))[::-1]
    own, best = slice(span.start, span.stop), np.full((1, 1), limit)
    for sites in before[own], after[own]:
        gaps = np.minimum(abs(sites - at[own]), reach)
        best = np.minimum(best, gaps * gaps * weight + np.take_along_axis(keys, sites, 0))
    return best


def _bisect(keys: NDArray[Any], weight: int, limit: int, span: range) -> NDArray[Any]:
    """A pixel's winner lies between those of the pixels on either side. Lines run along rows."""
    (lines, length), count = keys.shape, len(span)
    reach = math.isqrt(limit // weight)
    best = np.empty((lines, count), "i8")
    # Only the candidates within the limit are kept. `ranks` counts those before each position.
    kept = np.flatnonzero(keys < limit)
    ranks = np.concatenate([[0], np.cumsum(keys < limit)])
    values, rows = keys.ravel()[kept], np.arange(lines)[:, None] * length
    # For each solved pixel, where the search of those after it starts, and of those before it ends.
    starts, stops = np.empty((2, lines, count + 2), "i8")
    starts[:, :1], stops[:, -1:] = ranks[rows], ranks[rows + length]
    for step in (1 << level for level in reversed(range(count.bit_length()))):
        own = np.arange(step, count + 1, 2 * step)
        at = span.start + own - 1
        low = np.maximum(starts[:, own - step], ranks[rows + np.maximum(at - reach, 0)]).ravel()
        high = ranks[rows + np.minimum(at + reach + 1, length)]
        high = np.minimum(stops[:, np.minimum(own + step, count + 1)], high).ravel()
        at = (rows + at).ravel()
        least, first, last = np.full(len(at), limit), ranks[at], ranks[at + 1]
        if len(busy := np.flatnonzero(high > low)):
            sizes = (high - low)[busy]
            offsets = np.cumsum(sizes) - sizes
            tried = np.repeat(low[busy] - offsets, sizes)
            tried += np.arange(len(tried))
            sums = (kept[tried] - np.repeat(at[busy], sizes)) ** 2 * weight + values[tried]
            found = np.minimum.reduceat(sums, offsets)
            ties = np.flatnonzero(sums == np.repeat(found, sizes))
            winners = tried[ties if len(ties) == len(busy) else ties[ties.searchsorted(offsets)]]
            busy, found, winners = (one[found < limit] for one in (busy, found, winners))
            least[busy], first[busy], last[busy] = found, winners, winners + 1
        best[:, own - 1] = least.reshape(lines, -1)
        starts[:, own], stops[:, own] = first.reshape(lines, -1), last.reshape(lines, -1)
    return best
