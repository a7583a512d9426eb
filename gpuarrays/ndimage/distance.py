"""`distance_transform_edt`: how far each pixel is from the background."""

import math
from typing import Any

import dask.array as da
from numpy.typing import DTypeLike

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Stencil, apply_stencil, dataarrays
from gpuarrays.graph.arguments import Axes, as_array, as_axes, as_dtype, as_number, as_scalar
from gpuarrays.ndimage.metric import Metric
from gpuarrays.ndimage.nearest import Nearest
from gpuarrays.ndimage.profiles import in_two_passes

_WIDEST, _SMALL_WINDOW = 4, 1 << 22
"""A halo may make a block this many times as large, or bring it to this many pixels."""


@dataarrays.filtered
def distance_transform_edt(
    input: Any,
    sampling: Any = None,
    return_distances: bool = True,
    return_indices: bool = False,
    distances: None = None,
    indices: None = None,
    *,
    max_distance: float | None = None,
    output: DTypeLike = "float64",
    axes: Axes = None,
) -> Any:
    """The distance from each pixel to the nearest 0, as `scipy.ndimage.distance_transform_edt`.

    The result is exact for any chunks and any distance, and has the same bits on every device.
    Where there is no 0 at all it is infinite, or `max_distance`. The array's edges are not
    background.

    Parameters
    ----------
    input
        A dask, CuPy or NumPy array, in which 0 is the background. The result is of the same kind,
        on the same device, with the same shape and chunks.
    sampling
        The size of a pixel: one number for all `axes`, one for each, or ``slide.spacing``. The
        default is 1, also for a DataArray. Otherwise the last digits may differ from SciPy's.
    return_distances, return_indices, distances, indices
        SciPy's, which have to keep their defaults. To learn which object is nearest to each pixel,
        use `gpuarrays.segmentation.expand_labels`.
    max_distance
        Greater distances become this one, which is in the units of `sampling`. The transform is
        then a filter with that halo, and part of a fused chain. Without it, or if the halo would
        dwarf the blocks, a lazy input is first computed whole and kept on the host, at one bit a
        pixel. Compute everything that you want from the result together. To combine two such
        results, as in a signed distance, save one first, or dask may hold all its blocks.
    output
        The dtype of the result: float64 or float32.
    axes
        The axes to measure along; by default all. With ``(1, 2)``, each plane of a stack is
        measured by itself. For a DataArray they may be names, and the default leaves out c and t.

    Examples
    --------
    >>> tissue = ga.color.tissue_mask(slide, level=0)
    >>> micrometres = ga.ndimage.distance_transform_edt(tissue, 0.25, output="float32")
    >>> depth = ga.ndimage.distance_transform_edt(haematoxylin > 0.05, max_distance=30)
    """
    array = as_array(input)
    if return_indices or not return_distances:
        raise ArgumentError(
            "only distances are returned, not indices; ga.segmentation.expand_labels finds the "
            "nearest object"
        )
    if distances is not None or indices is not None:
        raise ArgumentError("nothing is written into an existing array; use the result")
    if (dtype := as_dtype("output", output)).char not in "fd":
        raise ArgumentError(f"output must be float64 or float32, not {dtype}")
    cap = math.inf if max_distance is None else as_distance("max_distance", max_distance)
    sampling = 1 if sampling is None else sampling
    metric = Metric.of(array.shape, as_axes(axes, array.ndim), "sampling", sampling, cap)
    if isinstance(array, da.Array) and array.size and not _suits_a_halo(metric, array):
        return in_two_passes(metric, array, dtype)
    return apply_nearest(Nearest(metric, dtype), array)


def _suits_a_halo(metric: Metric, array: da.Array) -> bool:
    reaches = zip(array.chunksize, metric.depth(array.ndim), array.shape, strict=True)
    window = math.prod(min(edge + 2 * depth, length) for edge, depth, length in reaches)
    block = math.prod(array.chunksize)
    return window <= (block if metric.cap == math.inf else max(_WIDEST * block, _SMALL_WINDOW))


def as_distance(name: str, value: Any) -> float:
    value = as_scalar(value)
    return value if isinstance(value, float) and value == math.inf else as_number(name, value)


def apply_nearest(nearest: Nearest, array: Any) -> Any:
    assert nearest.dtype is not None
    depth = nearest.metric.depth(array.ndim)
    return apply_stencil(Stencil(nearest, nearest.dtype, depth, nearest.bytes_per_value), array)
