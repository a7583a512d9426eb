"""Histograms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays, small_array
from gpuarrays.graph.arguments import Axes, as_integer, as_real_array
from gpuarrays.graph.summary import then
from gpuarrays.stats.channels import Channels, Rows, Table
from gpuarrays.stats.counts import (
    MOST_WIDE_ROWS,
    between_edges,
    every_value,
    first_digits,
    is_narrow,
)
from gpuarrays.stats.moments import moments_of

Range = Sequence[float] | None


@dataarrays.binned
def histogram(
    a: Any,
    bins: Any = 10,
    range: Range = None,
    density: bool = False,
    *,
    axis: Axes = None,
    where: Any = None,
) -> tuple[Any, Any]:
    """The counts and the edges of the bins, as `numpy.histogram`.

    Parameters
    ----------
    a
        A dask, CuPy or NumPy array.
    bins
        The number of equal bins, or their edges in rising order. A bin includes its lower edge,
        and the last one its upper edge too.
    range
        The lowest and highest edge, if `bins` is a number. Values outside are not counted. By
        default it spans the values, which costs an extra pass for all but 8 and 16-bit integers.
    density
        Whether to scale the counts so that the histogram's area is 1.
    axis
        The axes to count over, which by default are all of them. The others come first in the
        counts, and share the edges.
    where
        Which values count, as in `mean`. The default `range` spans only those.

    Examples
    --------
    >>> counts, edges = ga.stats.histogram(slide[0], 256, (0, 256), axis=(0, 1))
    >>> counts.compute().shape
    (3, 256)
    """
    channels = Channels.of(as_real_array(a), axis, where)
    channels.require_few()
    dtype = np.dtype("u1") if channels.array.dtype == bool else channels.array.dtype
    bins = as_integer("bins", bins, 1) if np.isscalar(bins) else small_array("bins", bins)
    edges_for = partial(_edges, dtype, bins, range)
    known = edges_for(0, 1)
    small = channels.dtype.itemsize == 1 or math.prod(channels.shape) <= MOST_WIDE_ROWS
    by_value = is_narrow(channels.dtype) and small
    is_fixed = range is not None or np.ndim(bins) > 0
    each_value = first_digits(channels) if by_value else None
    if is_fixed:
        edges = channels.given(known)
    elif by_value:
        edges = then(partial(_edges_of_counts, edges_for, channels.dtype), each_value)
    else:
        edges = then(partial(_edges_of_moments, edges_for), moments_of(channels))
    table = each_value if by_value else between_edges(channels, edges)
    heights = partial(_heights, channels.dtype if by_value else None, bool(density))
    shape = (*channels.shape, known.size - 1)
    counts = channels.deliver(heights, shape, float if density else np.int64, table, edges)
    # Edges that are known do not wait for a pass.
    placed = channels.given(Table({(0,): known}, channels.device)) if is_fixed else table
    return counts, channels.deliver(_second, (known.size,), known.dtype, placed, edges)


def _edges(dtype: np.dtype[Any], bins: Any, range: Any, *ends: Any) -> Rows:
    """One row, for all channels. `ends` are the lowest and highest value, if there is any."""
    require_finite(*ends)
    if range is not None:
        as_range(range)
    extremes = np.array(ends, dtype if dtype.kind == "f" else float)
    try:
        edges = np.histogram_bin_edges(extremes, bins, None if range is None else tuple(range))
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"bins: {error}") from None
    if len(edges) < 2 or edges.dtype.kind == "c" or np.isnan(edges).any():
        raise ArgumentError(f"bins must be a number, or at least two rising edges, not {bins!r}")
    return edges[None]


def _edges_of_counts(edges_for: Any, dtype: np.dtype[Any], table: Table) -> Any:
    present = every_value(dtype)[table.rows.any(axis=(0, 1))]
    return edges_for(*present[:1], *present[-1:])


def _edges_of_moments(edges_for: Any, table: Table) -> Any:
    low, high = table.rows["low"].min(), table.rows["high"].max()
    return edges_for() if low > high else edges_for(low, high)


@np.errstate(invalid="ignore")
def _heights(counted: np.dtype[Any] | None, density: bool, rows: Rows, edges: Rows) -> Any:
    """`counted` is the dtype whose every value has a column, if they are not yet in bins."""
    if counted is not None:
        values = every_value(counted)
        rows = np.array([np.histogram(values, edges[0], weights=row)[0] for (row,) in rows])
    return rows / np.diff(edges).astype(float) / rows.sum(1, keepdims=True) if density else rows


def _second(rows: Rows, edges: Any) -> Any:
    return edges


def as_range(range: Any) -> tuple[float, float]:
    try:
        low, high = map(float, range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        raise ArgumentError(f"range must be two finite numbers in rising order, not {range!r}")
    return low, high


def require_finite(*ends: Any) -> None:
    if not np.isfinite(ends).all():
        raise ArgumentError("the array holds NaN or infinity; give a range to count within")
