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
    a: Any, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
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

    Examples
    --------
    >>> darkest, brightest = ga.stats.percentile(slide[0], [1, 99], axis=(0, 1)).compute()
    """
    channels = Channels.of(array := as_real_array(a), axis)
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

    wanted = np.ravel(q).astype(float) / 100 * (channels.length - 1)
    # The last rank tells whether there is a NaN.
    ranks = np.concatenate([*(f(wanted) for f in _NEIGHBOURS[method]), [channels.length - 1]])
    table = first_digits(channels, bits)
    search = then(partial(_Search.start, ranks.astype(np.int64)), table)
    for place in range(1, 8 * channels.dtype.itemsize // bits):
        table = later_digits(channels, bits, place, then(_Search.prefixes, search))
        search = then(_Search.refine, search, table)
    weights = np.full_like(wanted, 0.5) if method == "midpoint" else wanted % 1
    shape = (*np.shape(q), *channels.result_shape(keepdims)[: array.ndim])
    return channels.deliver(
        partial(_between, channels.dtype, weights, dtype), shape, dtype, table, search
    )


@dataclass(frozen=True)
class _Search:
    """(channels, ranks): how the key at each rank starts, and its rank among those that do."""

    known: NDArray[np.uint64]
    ranks: NDArray[np.int64]

    @classmethod
    def start(cls, ranks: NDArray[np.int64], table: Table) -> Self:
        ranks = np.tile(ranks, (sum(map(len, table.parts)), 1))
        return cls(np.zeros(ranks.shape, np.uint64), ranks).refine(table)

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
        return type(self)(known, ranks)


@np.errstate(invalid="ignore")
def _between(
    stored: np.dtype[Any], weights: NDArray[Any], dtype: np.dtype[Any], _: Rows, search: _Search
) -> Any:
    values = values_of(search.known.T, stored)
    low, high = np.split(values[:-1], 2)
    if dtype.kind != "f":
        return low
    mixed = low + (high.astype(float) - low) * weights[:, None]
    return np.where(np.isnan(values[-1]), np.nan, np.where(low == high, low, mixed))


def _by_sorting(channels: Channels, q: Any, method: str, keepdims: bool, dtype: Any) -> Any:
    """For many short channels, such as each pixel of a stack, by NumPy on the host."""
    array, function = channels.array, partial(_sort, q, channels.reduced, method, dtype)
    if isinstance(array, da.Array):
        whole = tuple(-1 if axis in channels.reduced else "auto" for axis in range(array.ndim))
        # The values are sorted as doubles.
        limit = block_size(planned_device(array)) * array.itemsize // 8
        array = with_chunks(array, array.rechunk(whole, block_size_limit=limit).chunks)
        chunks = [(1,) if n in channels.reduced else own for n, own in enumerate(array.chunks)]
        result = array.map_blocks(
            function,
            chunks=(*((n,) for n in np.shape(q)), *chunks),
            new_axis=list(range(np.ndim(q))),
            meta=meta_for(device_of(array._meta), np.ndim(q) + array.ndim, dtype),
        )
    else:
        result = function(array)
    dropped = (slice(None) if keepdims or n in channels.kept else 0 for n in range(array.ndim))
    return result[(..., *dropped)]


def _sort(q: Any, axes: tuple[int, ...], method: Any, dtype: np.dtype[Any], block: Block) -> Block:
    values = to_host(unmasked(block)).astype(float if dtype.kind == "f" else dtype)
    found = np.percentile(values, q, axes, method=method, keepdims=True, overwrite_input=True)
    return to_device(found.astype(dtype), device_of(block))
