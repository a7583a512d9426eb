"""`expand_labels`: objects grow until they meet."""

from typing import Any

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import Axes, as_array, as_axes
from gpuarrays.ndimage.distance import apply_nearest, as_distance
from gpuarrays.ndimage.envelope import bits_beside_labels
from gpuarrays.ndimage.metric import Metric
from gpuarrays.ndimage.nearest import Nearest


@dataarrays.smoothed
def expand_labels(
    label_image: Any, distance: float = 1, spacing: Any = 1, *, axes: Axes = None
) -> Any:
    """Grow objects into the background, as `skimage.segmentation.expand_labels`.

    Each pixel of the background that is within `distance` of an object gets the label of the
    nearest one. If several are equally near, the smallest label wins, whatever the chunks or the
    device. scikit-image leaves that choice open, so such pixels may differ from its result.

    Parameters
    ----------
    label_image
        A dask, CuPy or NumPy array of integers, in which 0 is the background. The result is of the
        same kind, on the same device, with the same shape, dtype and chunks.
    distance
        How far objects grow, in the units of `spacing`. A pixel at just this distance is included.
        Each block is computed with a halo of that width, as part of a fused chain. The time for
        each pixel of a block and its halo follows the logarithm of the distance.
    spacing
        The size of a pixel: one number for all `axes`, one for each, or ``slide.spacing``. The
        default is 1, also for a DataArray.
    axes
        The axes to grow along; by default all. For a DataArray they may be names, and the default
        leaves out c and t.

    Examples
    --------
    >>> nuclei, count = ga.ndimage.label(haematoxylin > 0.05)
    >>> cells = ga.segmentation.expand_labels(nuclei, 5, spacing=0.25)  # By 5 micrometres
    """
    array = as_array(label_image)
    if array.dtype.kind not in "biu":
        raise ArgumentError(f"labels must be integers, not {array.dtype}; convert them with astype")
    axes, distance = as_axes(axes, array.ndim), as_distance("distance", distance)
    bits = bits_beside_labels(array.shape)
    metric = Metric.of(
        array.shape, axes, "spacing", 1 if spacing is None else spacing, distance, bits
    )
    return apply_nearest(Nearest(metric, array.dtype.newbyteorder("=")), array)
