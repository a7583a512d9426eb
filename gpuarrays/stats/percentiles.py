"""Exact percentiles, by finding the keys at the wanted ranks one digit a pass."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays, small_array, with_chunks
from gpuarrays.graph.arguments import Axes, as_real_array, unmasked
from gpuarrays.graph.find_source import planned_device
from gpuarrays.graph.summary import then
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import device_of, meta_for, to_device, to_host
from gpuarrays.stats.channels import Channels, Rows, Table
from gpuarrays.stats.counts import MOST_WIDE_ROWS, digit_bits, first_digits, is_narrow, later_digits
from gpuarrays.stats.keys import values_of
from gpuarrays.workers.target import block_size

_SHORT = 1 << 20
"""A channel of this many values is cheaper to sort than to count many times."""
_NEIGHBOURS = {
    "linear": (np.floor, np.ceil),
    "midpoint": (np.floor, np.ceil),
    "lower": (np.floor, np.floor),
    "higher": (np.ceil, np.ceil),
    "nearest": (np.rint, np.rint),
}
"""From a fractional rank to the two ranks that a result lies between."""


@dataarrays.reduced
def percentile(
    a: Any,
    q: Any,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
    where: Any = None,
) -> Any:
    """Percentiles, as `numpy.percentile`. They are exact, where dask's are estimates.

    Integers of up to 16 bits take one pass. No single pass in bounded memory is exact for wider
    values, so 32 bits take two and 64 bits four. Dozens of channels or of percentiles double that.

    Parameters
    ----------
    a
        A dask, CuPy or NumPy array. A channel that holds NaN gives NaN.
    q
        One or more numbers from 0 to 100. Their shape comes first in the result.
    axis
        The axes to reduce, which by default are all of them.
    method
        What to give for a percentile that falls between two values: "linear" interpolates, and
        "lower", "higher", "nearest" and "midpoint" take the value that they name.
    keepdims
        Whether the reduced axes stay in the result, with a length of 1.
    where
        Which values count, as in `mean`. A channel with none gives NaN, or an error if the result
        is of integers.

    Examples
    --------
    >>> darkest, brightest = ga.stats.percentile(slide[0], [1, 99], axis=(0, 1)).compute()
    """
    channels = Channels.of(array := as_real_array(a), axis, where)
    choice("method", method, tuple(_NEIGHBOURS))
    q = q if np.isscalar(q) else small_array("q", q)
    if np.asarray(q).dtype.kind not in "iuf" or not (np.size(q) and np.all((q >= 0) & (q <= 100))):
        raise ArgumentError(f"q must be numbers from 0 to 100, not {q!r}")
    given = np.dtype("u1") if array.dtype == bool else array.dtype.newbyteorder("=")
    dtype = np.percentile(np.zeros(2, given), q, method=method).dtype  # type: ignore[call-overload]
    rows = math.prod(channels.shape) * (1 if is_narrow(channels.dtype) else 2 * np.size(q) + 1)
    bits = digit_bits(channels.dtype) if rows <= MOST_WIDE_ROWS else 8
    if not channels.few or (rows > MOST_WIDE_ROWS and channels.length <= _SHORT):
        return _by_sorting(channels, q, method, keepdims, dtype)

    ranking, table = (
        _Ranking(np.ravel(q).astype(float) / 100, method, dtype),
        first_digits(channels, bits),
    )
    search = then(partial(_Search.start, ranking), table)
    for place in range(1, 8 * channels.dtype.itemsize // bits):
        table = later_digits(channels, bits, place, then(_Search.prefixes, search))
        search = then(_Search.refine, search, table)
    shape = (*np.shape(q), *channels.result_shape(keepdims)[: array.ndim])
    return channels.deliver(partial(_found, ranking, channels.dtype), shape, dtype, table, search)


@dataclass(frozen=True)
class _Ranking:
    """The ranks that percentiles need, and what is made of the values there.

    Its arrays have a row for each channel, and `counts` says how many values each has.
    """

    shares: NDArray[Any]
    method: str
    dtype: np.dtype[Any]

    def ranks(self, counts: NDArray[Any]) -> NDArray[np.int64]:
        """The last tells whether there is a NaN."""
        last = np.maximum(counts[:, None] - 1, 0)
        around = (f(self.shares * last) for f in _NEIGHBOURS[self.method])
        return np.hstack([*around, last]).astype(np.int64)

    @np.errstate(invalid="ignore")
    def between(self, values: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
        """The result has a column for each channel."""
        low, high = np.split(values.T[:-1], 2)
        if self.dtype.kind != "f":
            if not counts.all():
                raise ArgumentError(
                    "where= selects no value, and integers cannot give NaN for that"
                )
            return low
        weights = 0.5 if self.method == "midpoint" else self.shares[:, None] * (counts - 1) % 1
        mixed = np.where(low == high, low, low + (high.astype(float) - low) * weights)
        return np.where(np.isnan(values[:, -1]) | (counts == 0), np.nan, mixed)


@dataclass(frozen=True)
class _Search:
    """(channels, ranks): how the key at each rank starts, and its rank among those that do."""

    known: NDArray[np.uint64]
    ranks: NDArray[np.int64]
    counts: NDArray[np.int64]

    @classmethod
    def start(cls, ranking: _Ranking, table: Table) -> Self:
        ranks = ranking.ranks(counts := table.rows.sum(axis=(1, 2)))
        return cls(np.zeros(ranks.shape, np.uint64), ranks, counts).refine(table)

    def prefixes(self) -> Rows:
        """Each channel's distinct ones, with the last repeated to fill the row."""
        distinct = [np.unique(row) for row in self.known]
        width = max(map(len, distinct))
        return np.array([np.pad(row, (0, width - len(row)), "edge") for row in distinct])

    def refine(self, table: Table) -> Self:
        known, ranks = self.known.copy(), self.ranks.copy()
        for channel, (prefixes, counts) in enumerate(zip(self.prefixes(), table.rows, strict=True)):
            for prefix, row in dict(zip(prefixes, counts, strict=True)).items():
                at, below = (channel, self.known[channel] == prefix), np.cumsum(row) - row
                digits = np.searchsorted(below, ranks[at], side="right") - 1
                ranks[at] -= below[digits]
                known[at] = prefix * len(row) + digits.astype(np.uint64)
        return type(self)(known, ranks, self.counts)


def _found(ranking: _Ranking, stored: np.dtype[Any], _: Rows, search: _Search) -> Any:
    return ranking.between(values_of(search.known, stored), search.counts)


def _by_sorting(channels: Channels, q: Any, method: str, keepdims: bool, dtype: Any) -> Any:
    """For many short channels, such as each pixel of a stack, by NumPy on the host."""
    array, function = channels.array, partial(_sort, q, channels.reduced, method, dtype)
    masks = [*(channels.mask or ())[:1]]
    if isinstance(array, da.Array):
        whole = tuple(-1 if axis in channels.reduced else "auto" for axis in range(array.ndim))
        # The values are sorted as doubles.
        limit = block_size(planned_device(array)) * array.itemsize // 8
        array = with_chunks(array, array.rechunk(whole, block_size_limit=limit).chunks)
        for n, mask in enumerate(masks):
            sizes = zip(array.chunks, mask.shape, strict=True)
            masks[n] = with_chunks(mask, tuple(own if m > 1 else (1,) for own, m in sizes))
        chunks = [(1,) if n in channels.reduced else own for n, own in enumerate(array.chunks)]
        result = array.map_blocks(
            function,
            *masks,
            chunks=(*((n,) for n in np.shape(q)), *chunks),
            new_axis=list(range(np.ndim(q))),
            meta=meta_for(device_of(array._meta), np.ndim(q) + array.ndim, dtype),
        )
    else:
        result = function(array, *masks)
    dropped = (slice(None) if keepdims or n in channels.kept else 0 for n in range(array.ndim))
    return result[(..., *dropped)]


def _sort(
    q: Any,
    axes: tuple[int, ...],
    method: Any,
    dtype: np.dtype[Any],
    block: Block,
    mask: Block = None,
) -> Block:
    values = to_host(unmasked(block)).astype(float if dtype.kind == "f" else dtype)
    if mask is None:
        found = np.percentile(values, q, axes, method=method, keepdims=True, overwrite_input=True)
        return to_device(found.astype(dtype), device_of(block))
    # What is not selected sorts last. NaN does too, so one that is selected still ends the count.
    chosen = np.broadcast_to(to_host(mask), values.shape)
    values[~chosen] = np.nan if dtype.kind == "f" else np.iinfo(dtype).max
    counts, ranking = (
        chosen.sum(axes, keepdims=True),
        _Ranking(np.ravel(q).astype(float) / 100, method, dtype),
    )
    rows = np.moveaxis(values, axes, range(-len(axes), 0)).reshape(counts.size, -1)
    rows.sort()
    picked = np.take_along_axis(rows, ranking.ranks(counts.ravel()), 1)
    found = ranking.between(picked, counts.ravel()).reshape(*np.shape(q), *counts.shape)
    return to_device(found.astype(dtype), device_of(block))
