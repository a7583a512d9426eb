"""Otsu's threshold."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import Axes, as_integer, as_real_array
from gpuarrays.graph.summary import then
from gpuarrays.stats.channels import Channels, Rows, Table
from gpuarrays.stats.counts import between_edges, every_value, first_digits, is_narrow
from gpuarrays.stats.histograms import Range, as_range, require_finite
from gpuarrays.stats.moments import moments_of

_MOST_INTEGER_BINS = 1 << 22
_NO_VALUE = "no value lies in the range, or where= selects none, so there is no threshold"


@dataarrays.reduced
def threshold_otsu(
    image: Any, nbins: int = 256, *, range: Range = None, axis: Axes = None, where: Any = None
) -> Any:
    """The threshold that best separates two classes, as `skimage.filters.threshold_otsu`.

    The foreground is ``image > threshold``. A lazy threshold is found again by every computation
    that uses it, so compute it first if you need it more than once.

    Parameters
    ----------
    image
        A dask, CuPy or NumPy array.
    nbins
        The number of bins in the histogram of floats. Integers get a bin for each value.
    range
        The lowest and highest value to count. Without it, anything wider than 16-bit integers takes
        one pass to find its range and a second to count.
    axis
        The axes to reduce. Each channel along the others gets its own threshold.
    where
        Which values count, as in `mean`. It is an error if a channel has none.

    Examples
    --------
    >>> nuclei = haematoxylin > ga.stats.threshold_otsu(haematoxylin).compute()
    """
    channels = Channels.of(as_real_array(image), axis, where)
    nbins = as_integer("nbins", nbins, 2)
    channels.require_few()
    dtype = channels.array.dtype.newbyteorder("=")
    limits = (-math.inf, math.inf) if range is None else as_range(range)
    if is_narrow(channels.dtype):
        choose = partial(_otsu_of_counts, channels.dtype, limits)
        return channels.deliver(choose, channels.shape, dtype, first_digits(channels))
    edges_for = partial(_otsu_edges, channels.dtype, nbins)
    if range is None:
        edges = then(partial(_edges_of_each, edges_for), moments_of(channels))
    else:
        edges = channels.given(edges_for(*np.array([limits]).T))
    table = between_edges(channels, edges)
    return channels.deliver(_otsu_of_bins, channels.shape, dtype, table, edges)


def _edges_of_each(edges_for: Any, table: Table) -> Any:
    if not table.rows["count"].all():
        raise ArgumentError(_NO_VALUE)
    return edges_for(table.rows["low"], table.rows["high"])


def _otsu_edges(dtype: np.dtype[Any], nbins: int, low: Rows, high: Rows) -> Rows:
    require_finite(low, high)
    if dtype.kind == "f":
        ends = zip(low.astype(dtype), high.astype(dtype), strict=True)
        return np.array([np.linspace(*pair, nbins + 1, dtype=dtype) for pair in ends])
    bins = int((np.floor(high) - np.ceil(low)).max()) + 1
    if bins * len(low) > _MOST_INTEGER_BINS:
        raise ArgumentError(
            f"the integers span {bins:,} bins; convert them to floats, to use nbins"
        )
    return np.ceil(low)[:, None] + np.arange(max(bins, 1) + 1) - 0.5


def _otsu_of_counts(dtype: np.dtype[Any], limits: tuple[float, float], rows: Rows) -> list[Any]:
    values = every_value(dtype).astype(float)
    return [_otsu(row * ((limits[0] <= values) & (values <= limits[1])), values) for (row,) in rows]


def _otsu_of_bins(rows: Rows, edges: Rows) -> list[Any]:
    centres = np.broadcast_to((edges[..., :-1] + edges[..., 1:]) / 2, rows.shape)
    return list(map(_otsu, rows, centres))


def _otsu(counts: NDArray[Any], centres: NDArray[Any]) -> Any:
    """The centre of the last bin of the lower class."""
    centres, weights = centres[counts > 0], counts[counts > 0].astype(float)
    if not len(centres):
        raise ArgumentError(_NO_VALUE)
    below, mass = np.cumsum(weights), np.cumsum(weights * (centres - centres[0]))
    above, rest = below[-1] - below[:-1], mass[-1] - mass[:-1]
    between = below[:-1] * above * (mass[:-1] / below[:-1] - rest / above) ** 2
    return centres[between.argmax() if len(between) else 0]
