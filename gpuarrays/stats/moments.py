"""The mean, the standard deviation and the extremes, from one pass in double precision."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import Axes, as_array, as_axes, as_number, unmasked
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
""")

MOMENTS = np.dtype([(name, float) for name in ("count", "sum", "spread", "low", "high")])
"""The spread is the sum of squared distances from the mean. A NaN spoils all but the count."""


@dataarrays.reduced
@_documented
def mean(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The mean, as `numpy.mean`, but always added up in double precision.

    Unlike ``a.mean()``, it shares its read with other statistics, and ``a - mean(a)`` streams.

    Examples
    --------
    >>> red, green, blue = ga.stats.mean(slide[0], axis=(0, 1)).compute()
    """
    channels = Channels.of(array := as_array(a), axis)
    if not _suits(array, channels):
        return _directly("mean", array, axis, keepdims=keepdims)
    shape = channels.result_shape(keepdims)
    return channels.deliver(_mean, shape, _float_dtype(array), moments_of(channels))


@dataarrays.reduced
@_documented
def std(a: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    """The standard deviation, as `numpy.std`. Computed together with `mean`, it costs nothing."""
    channels, ddof = Channels.of(array := as_array(a), axis), as_number("ddof", ddof)
    if not _suits(array, channels):
        return _directly("std", array, axis, ddof=ddof, keepdims=keepdims)
    shape = channels.result_shape(keepdims)
    return channels.deliver(partial(_std, ddof), shape, _float_dtype(array), moments_of(channels))


def moments_of(channels: Channels) -> Any:
    """A table of `MOMENTS`."""
    return channels.tabulate(_measure, _combine)


def _suits(array: Any, channels: Channels) -> bool:
    """With many results, the array's own reduction has enough to do in parallel."""
    return channels.few and array.dtype.kind != "c" and array.ndim > 0


def _directly(name: str, array: Any, axis: Axes, **options: Any) -> Any:
    if isinstance(array, da.Array):
        array = array.map_blocks(unmasked, meta=array._meta)
    double = array.astype(np.result_type(array.dtype, float), copy=False)
    dtype = getattr(np, name)(np.ones(1, array.dtype)).dtype
    return getattr(double, name)(as_axes(axis, array.ndim), **options).astype(dtype)


def _float_dtype(array: Any) -> Any:
    return array.dtype.newbyteorder("=") if array.dtype.kind == "f" else np.float64


def _mean(rows: Rows) -> Any:
    return rows["sum"] / rows["count"]


def _std(ddof: float, rows: Rows) -> Any:
    return np.sqrt(rows["spread"] / np.maximum(rows["count"] - ddof, 0))


@np.errstate(invalid="ignore", over="ignore")
def _measure(values: walk.Values) -> Rows:
    if values.on_device:
        shares = values.xp.empty((values.channels, values.shares, 5), float)
        values.launch("moments.cu", "moments", shares)
    else:
        shares = np.array([_shares_on_host(channel) for channel in values])
    shift, total, squares, low, high = np.moveaxis(to_host(shares), -1, 0)
    count, total, squares = values.length, total.sum(axis=1), squares.sum(axis=1)
    rows = np.empty(values.channels, MOMENTS)
    rows["count"], rows["sum"] = count, total + shift[:, 0] * count
    rows["spread"] = np.maximum(squares - total * (total / count), 0)
    rows["low"], rows["high"] = np.where(np.isnan(squares), np.nan, [low.min(1), high.max(1)])
    return rows


def _shares_on_host(channel: Block) -> list[Any]:
    """What ``moments.cu`` gives."""
    shift, shares = float(channel[0]) if np.isfinite(channel[0]) else 0.0, []
    for slab in map(np.ascontiguousarray, walk.slabs(channel)):
        deviations = np.subtract(slab, shift, dtype=float)
        squares = np.einsum("i,i", deviations, deviations)
        shares.append((shift, deviations.sum(), squares, float(slab.min()), float(slab.max())))
    return shares


@np.errstate(invalid="ignore", over="ignore")
def _combine(a: Rows, b: Rows) -> Rows:
    """Chan, Golub and LeVeque's update."""
    rows = np.empty_like(a)
    rows["count"], rows["sum"] = a["count"] + b["count"], a["sum"] + b["sum"]
    between = (_mean(a) - _mean(b)) ** 2 * a["count"] * b["count"] / rows["count"]
    rows["spread"] = a["spread"] + b["spread"] + between
    rows["low"], rows["high"] = np.minimum(a["low"], b["low"]), np.maximum(a["high"], b["high"])
    return rows
