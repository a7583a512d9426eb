"""The mean, the standard deviation and the extremes, from one pass in double precision."""

import math
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import Axes, as_array, as_number, unmasked
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import to_host
from gpuarrays.stats import walk
from gpuarrays.stats.channels import Channels, Rows

_documented = shared_parameters("""
a
    A dask, CuPy or NumPy array. The result has its dtype, or is float64 for integers.
axis
    The axes to reduce, which by default are all of them. ``(0, 1)`` gives one result for each
    colour of an RGB image.
ddof
    The sum of squares is divided by the number of values less `ddof`.
keepdims
    Whether the reduced axes stay in the result, with a length of 1.
where
    Which values count: an array that broadcasts as in NumPy, a mask of y and x on any grid over the
    same extent, or shapes. A channel in which nothing is selected gives NaN.
""")

MOMENTS = np.dtype([(name, float) for name in ("count", "sum", "spread", "low", "high")])
"""The spread is the sum of squared distances from the mean. A NaN spoils all but the count.
With no values, low is above high."""


@dataarrays.reduced
@_documented
def mean(a: Any, axis: Axes = None, *, keepdims: bool = False, where: Any = None) -> Any:
    """The mean, as `numpy.mean`, but always added up in double precision.

    Unlike ``a.mean()``, it shares its read with other statistics, and ``a - mean(a)`` streams.

    Examples
    --------
    >>> red, green, blue = ga.stats.mean(slide[0], axis=(0, 1)).compute()
    >>> in_tissue = ga.stats.mean(slide[0], axis=(0, 1), where=ga.color.tissue_mask(slide))
    """
    channels = Channels.of(array := as_array(a), axis, where)
    if not _suits(array, channels):
        return _directly(channels, None, keepdims and array.ndim > 0)
    shape = channels.result_shape(keepdims)
    return channels.deliver(_mean, shape, _float_dtype(array), moments_of(channels))


@dataarrays.reduced
@_documented
def std(
    a: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False, where: Any = None
) -> Any:
    """The standard deviation, as `numpy.std`. Computed together with `mean`, it costs nothing."""
    channels, ddof = Channels.of(array := as_array(a), axis, where), as_number("ddof", ddof)
    if not _suits(array, channels):
        return _directly(channels, ddof, keepdims and array.ndim > 0)
    shape = channels.result_shape(keepdims)
    return channels.deliver(partial(_std, ddof), shape, _float_dtype(array), moments_of(channels))


def moments_of(channels: Channels) -> Any:
    """A table of `MOMENTS`."""
    return channels.tabulate(_measure, _combine)


def _suits(array: Any, channels: Channels) -> bool:
    """With many results, the array's own reduction has enough to do in parallel."""
    return channels.few and array.dtype.kind != "c" and array.ndim > 0


@np.errstate(invalid="ignore")
def _directly(channels: Channels, ddof: float | None, keepdims: bool) -> Any:
    """The deviation, or with no `ddof` the mean."""
    array, axes = channels.array, channels.reduced
    if isinstance(array, da.Array):
        array = array.map_blocks(unmasked, meta=array._meta)
    double = array.astype(np.result_type(array.dtype, float), copy=False)
    dtype = (np.mean if ddof is None else np.std)(np.ones(1, array.dtype)).dtype
    if not channels.mask:
        options = {} if ddof is None else {"ddof": ddof}
        found = (double.mean if ddof is None else double.std)(axes, keepdims=keepdims, **options)
        return found.astype(dtype)
    chosen = channels.mask.array
    repeats = math.prod(array.shape[axis] // chosen.shape[axis] for axis in axes)
    count = chosen.sum(axes, keepdims=True) * repeats

    def average(values: Any, count: Any) -> Any:
        total = np.where(chosen, values, 0).sum(axes, keepdims=True)
        return total / np.where(count > 0, count, np.nan)

    found = average(double, count)
    if ddof is not None:
        found = np.sqrt(average(abs(double - found) ** 2, count - ddof))
    return (found if keepdims else found.squeeze(axes)).astype(dtype)[()]


def _float_dtype(array: Any) -> Any:
    return array.dtype.newbyteorder("=") if array.dtype.kind == "f" else np.float64


@np.errstate(invalid="ignore")
def _mean(rows: Rows) -> Any:
    return rows["sum"] / rows["count"]


@np.errstate(invalid="ignore")
def _std(ddof: float, rows: Rows) -> Any:
    return np.sqrt(rows["spread"] / np.maximum(rows["count"] - ddof, 0))


@np.errstate(invalid="ignore", over="ignore")
def _measure(values: walk.Values) -> Rows:
    if values.on_device:
        shares = values.xp.empty((values.channels, values.shares, 6), float)
        values.launch("moments.cu", "moments", shares)
    else:
        found = [*map(_shares_on_host, values)]
        shares = np.zeros((values.channels, max(1, *map(len, found)), 6))
        for row, own in zip(shares, found, strict=True):
            row[: len(own)] = np.reshape(own, (-1, 6))
    shifts, counts, sums, squares, low, high = np.moveaxis(to_host(shares), -1, 0)
    shift = np.take_along_axis(shifts, counts.argmax(axis=1, keepdims=True), 1)
    steps = np.where(counts > 0, shifts - shift, 0)
    moved = sums + steps * counts
    count, total = counts.sum(axis=1), moved.sum(axis=1)
    squares = (squares + steps * (sums + moved)).sum(axis=1)
    rows = np.empty(values.channels, MOMENTS)
    rows["count"], rows["sum"] = count, total + shift[:, 0] * count
    rows["spread"] = np.maximum(squares - total * (total / np.maximum(count, 1)), 0)
    ends = (
        low.min(1, where=counts > 0, initial=np.inf),
        high.max(1, where=counts > 0, initial=-np.inf),
    )
    rows["low"], rows["high"] = np.where(np.isnan(total), np.nan, ends)
    return rows


def _shares_on_host(channel: Block) -> list[Any]:
    """What ``moments.cu`` gives."""
    shares = []
    for slab in map(np.ascontiguousarray, walk.slabs(channel)):
        shift = float(slab[0]) if np.isfinite(slab[0]) else 0.0
        deviations = np.subtract(slab, shift, dtype=float)
        sums = deviations.sum(), np.einsum("i,i", deviations, deviations)
        shares.append((shift, len(slab), *sums, float(slab.min()), float(slab.max())))
    return shares


@np.errstate(invalid="ignore", over="ignore")
def _combine(a: Rows, b: Rows) -> Rows:
    """Chan, Golub and LeVeque's update."""
    rows = np.empty_like(a)
    rows["count"], rows["sum"] = a["count"] + b["count"], a["sum"] + b["sum"]
    between = (_mean(a) - _mean(b)) ** 2 * a["count"] * b["count"] / rows["count"]
    rows["spread"] = a["spread"] + b["spread"] + np.where(a["count"] * b["count"], between, 0)
    rows["low"], rows["high"] = np.minimum(a["low"], b["low"]), np.maximum(a["high"], b["high"])
    return rows
