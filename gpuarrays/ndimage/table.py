"""`measure`: a table of the objects in a label image."""

from functools import partial
from typing import TYPE_CHECKING, Any

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import as_array, as_real_array
from gpuarrays.graph.summary import summarise, then
from gpuarrays.ndimage.runs import BYTES_PER_VALUE, Totals

if TYPE_CHECKING:
    import pandas as pd


@dataarrays.measured
def measure(labels: Any, intensity: Any = None) -> Any:
    """A table with a row for each object, however many blocks the object spans.

    Parameters
    ----------
    labels
        Integers, with 0 for the background. They need not be consecutive.
    intensity
        An image of the same shape, or with one more axis at the end for its channels.

    Returns
    -------
    pandas.DataFrame, or a `dask.delayed` one if an input is lazy
        Sorted by label, in pixels, with the columns of `skimage.measure.regionprops_table`:
        ``label``, ``area``, ``centroid-0`` and so on for each axis, ``bbox-0`` and so on (the first
        index along each axis, then one past the last), and ``intensity_mean``, or
        ``intensity_mean-0`` and so on for each channel.

    Examples
    --------
    >>> labels, count = ga.ndimage.label(haematoxylin > 0.05)
    >>> nuclei = ga.ndimage.measure(labels, haematoxylin).compute()
    >>> nuclei[nuclei.area > 50].to_csv("nuclei.csv")
    """
    arrays = [labels := as_array(labels)]
    if labels.dtype.kind not in "iu" or not labels.ndim:
        raise ArgumentError(
            f"labels must be an image of integers, as label() returns, not {labels.dtype} "
            f"of shape {labels.shape}"
        )
    means = []
    if intensity is not None:
        arrays.append(intensity := as_real_array(intensity))
        if labels.shape == intensity.shape:
            means = ["intensity_mean"]
        elif labels.shape == intensity.shape[:-1]:
            means = [f"intensity_mean-{n}" for n in range(intensity.shape[-1])]
        else:
            raise ArgumentError(
                f"intensity is {intensity.shape}; it must be {labels.shape}, as the labels are, "
                "with channels last if it has any"
            )
    return then(partial(_table, means), summarise(Totals.of, Totals.merge, arrays, BYTES_PER_VALUE))


def _table(means: list[str], totals: Totals) -> "pd.DataFrame":
    import pandas as pd

    area, *sums = totals.sums.T
    ndim = totals.low.shape[1]
    return pd.DataFrame(
        {"label": totals.label, "area": area.astype(int)}
        | {f"centroid-{axis}": sums[axis] / area for axis in range(ndim)}
        | {f"bbox-{n}": edge for n, edge in enumerate([*totals.low.T, *totals.high.T])}
        | {name: total / area for name, total in zip(means, sums[ndim:], strict=True)}
    )
