"""`measure`: a table of the objects in a label image."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import as_array, as_axis, as_real_array, as_spacing
from gpuarrays.graph.find_source import chain_of
from gpuarrays.graph.gather import Painted
from gpuarrays.graph.summary import summarise, then
from gpuarrays.model import Region
from gpuarrays.ndimage import perimeter
from gpuarrays.ndimage.medians import Bounds, Counts
from gpuarrays.ndimage.properties import PROPERTIES, Objects
from gpuarrays.ndimage.totals import Survey, Totals, merge
from gpuarrays.runtime.arrays import computable

if TYPE_CHECKING:
    import pandas as pd

_NEARLY_SQUARE = 1.01
"""Scanners calibrate each axis by itself, so a pixel's sides often differ a little."""
_STARTS_A_CELL = re.compile(r"""[\x00-\x1f\x85\u2028\u2029]|[,;][\s"']*[=+\-@]""")
"""A spreadsheet may split a name at a tab, a line's end, a comma or a semicolon, and would then run
what follows if that looks like a formula."""


@dataarrays.measured
def measure(
    labels: Any,
    intensity: Any = None,
    *,
    properties: Sequence[str] | None = None,
    spacing: float | Sequence[float] | Mapping[str, float | None] | None = None,
    channel_axis: int | None = None,
    channel_names: Sequence[str] | None = None,
) -> Any:
    """A table with a row for each object, as `skimage.measure.regionprops_table` gives.

    An object may span any number of blocks, and may be in several parts. The table does not depend
    on the chunks, the device or the workers, apart from rounding in the mean and the deviation of
    an image of floats.

    Parameters
    ----------
    labels
        Integers, with 0 for the background. They need not be consecutive.
    intensity
        An image of the same shape, or with one more axis for its channels. NaN in an object makes
        all of that channel's properties NaN.
    properties
        The columns, in order. ``label`` is always there, and comes first unless you name it. The
        default is ``area``, ``centroid``, ``bbox`` and, given an image, ``intensity_mean``.

        - In any number of dimensions: ``area``, ``centroid``, ``bbox`` (the first index along each
          axis, then one past the last), ``extent`` and ``equivalent_diameter_area``.
        - In 2-D and 3-D: ``axis_major_length``, ``axis_minor_length``, ``area_convex`` and
          ``solidity``.
        - In 2-D: ``perimeter``, ``eccentricity`` and ``orientation``.
        - For each channel: ``intensity_mean``, ``intensity_std``, ``intensity_min``,
          ``intensity_max`` and ``intensity_median``.
    spacing
        The size of a pixel: a number, one for each axis of the labels, or a mapping from the axes'
        names such as ``slide.spacing``. Lengths, areas and centroids are then in its units, and
        ``bbox`` stays in pixels. ``perimeter`` needs the two sides to be within 1% of each other,
        and takes their mean. ``slide.mpp`` has x first, so reverse it if its two values differ.
    channel_axis
        The axis of `intensity` that holds its channels. By default it is the last, if there is one
        more than the labels have.
    channel_names
        A distinct name for each channel, such as ``slide.channel_names``, to give columns like
        ``intensity_mean-DAPI``. A channel with an empty name keeps its number. If you give
        `properties`, a DataArray's own names are the default.

    Returns
    -------
    pandas.DataFrame, or a `dask.delayed` one if an input is lazy
        Sorted by label. A property with several values has a column for each, such as
        ``centroid-0`` or ``intensity_mean-2``. Without `spacing`, areas are integers.

    Notes
    -----
    ``intensity_median`` is exact, and takes a second pass over the labels and the image. Hulls in
    3-D are found on the host, one object at a time. An object that lies in one plane has a true
    hull there, where scikit-image gives an empty one and a warning.

    Examples
    --------
    >>> labels, count = ga.ndimage.label(haematoxylin > 0.05)
    >>> nuclei = ga.ndimage.measure(
    ...     labels,
    ...     slide[0],
    ...     properties=["area", "centroid", "eccentricity", "intensity_mean"],
    ...     spacing=slide.spacing,
    ...     channel_names=["red", "green", "blue"],
    ... ).compute()
    >>> nuclei[nuclei.area > 10].to_csv("nuclei.csv")
    """
    labels = as_array(labels)
    if labels.dtype.kind not in "iu" or not labels.ndim:
        raise ArgumentError(
            f"labels must be an image of integers, as label() returns, not {labels.dtype} "
            f"of shape {labels.shape}"
        )
    ndim = labels.ndim
    names = _as_properties(properties, ndim, intensity is not None)
    steps = (1,) * ndim if spacing is None else as_spacing("spacing", spacing, ndim, ndim)
    if "perimeter" in names and max(steps) > _NEARLY_SQUARE * min(steps):
        raise ArgumentError(f"perimeter needs square pixels, not {steps}; give one spacing")
    arrays, suffixes = [labels], list[str]()
    if intensity is not None:
        image, suffixes = _with_channels(labels.shape, intensity, channel_axis, channel_names)
        arrays += [image] * any(name.startswith("intensity") for name in names)
    elif channel_axis is not None or channel_names is not None:
        raise ArgumentError("channel_axis and channel_names are for an intensity image")

    needs = tuple(sorted({PROPERTIES[name].needs for name in names}))
    survey, extras = Survey(labels.shape, needs), {}
    size = survey.bytes_per_value(*arrays)
    if "steps" in needs and isinstance(labels, da.Array):
        # A halo on plain blocks would hold each of them until its neighbours were ready.
        if _has_windows(labels):
            survey = replace(survey, halo=perimeter.REACH)
        elif boxes := perimeter.seams_of(labels.chunks):
            thin = Survey(labels.shape, ("steps",), perimeter.REACH)
            extras["seams"] = summarise(
                thin.totals, merge, [labels], size, halo=thin.halo, regions=boxes
            )
    totals = summarise(survey.totals, merge, arrays, size, halo=survey.halo)
    if "medians" in needs:
        bounds = then(partial(_bounds, arrays[1].dtype), totals)
        counts = summarise(Survey(labels.shape, needs).counts, Counts.merge, arrays, size, bounds)
        extras |= {"bounds": bounds, "counts": counts}
    layout = _Layout(names, steps, tuple(suffixes), labels.dtype, survey, tuple(extras))
    return then(layout.table, totals, *extras.values())


def _has_windows(labels: da.Array) -> bool:
    """Whether a task can make any window of them itself."""
    return bool(chain_of(labels)) or isinstance(labels.dask.layers.get(labels.name), Painted)


def _as_properties(given: Any, ndim: int, has_intensity: bool) -> tuple[str, ...]:
    if given is None:
        given = ["area", "centroid", "bbox"] + ["intensity_mean"] * has_intensity
    names = [given] if isinstance(given, str) or not np.iterable(given) else [*given]
    for name in names:
        ndims = PROPERTIES[choice("a property", name, tuple(PROPERTIES))].ndims
        if ndims and ndim not in ndims:
            suited = " and ".join(f"{n}-D" for n in ndims)
            raise ArgumentError(f"{name} is only for {suited} labels, and these are {ndim}-D")
        if name.startswith("intensity") and not has_intensity:
            raise ArgumentError(f"{name} needs an intensity image")
    return tuple(dict.fromkeys(names if "label" in names else ["label", *names]))


def _with_channels(
    shape: tuple[int, ...], intensity: Any, axis: Any, names: Any
) -> tuple[Any, list[str]]:
    """The image with a last axis for its channels, and how the name of each one's column ends."""
    image = intensity = as_real_array(intensity)
    is_single = axis is None and intensity.shape == shape
    if is_single:
        image = intensity[..., None]
    elif axis is not None:
        axis = as_axis(axis, intensity.ndim, "channel_axis")
        image = intensity.transpose(*(n for n in range(intensity.ndim) if n != axis), axis)
    if image.shape[:-1] != shape or not image.shape[-1]:
        raise ArgumentError(
            f"intensity is {intensity.shape}; it must be {shape}, as the labels are, with "
            "channels last or at channel_axis if it has any"
        )
    if names is None:
        return image, [""] if is_single else [f"-{n}" for n in range(image.shape[-1])]
    names = [names] if isinstance(names, str) or not np.iterable(names) else [*names]
    if len(names) != image.shape[-1] or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"channel_names must be {image.shape[-1]} strings, not {names}")
    names = [str(name or n) for n, name in enumerate(names)]
    if len({*names}) < len(names):
        raise ArgumentError(f"channel_names must all differ, unlike {names}")
    if unsafe := next(filter(_STARTS_A_CELL.search, names), None):
        raise ArgumentError(
            f"a spreadsheet could take part of the name {unsafe!r} for a cell of its own; "
            "give other channel_names"
        )
    return image, [f"-{name}" for name in names]


def _bounds(dtype: np.dtype[Any], slabs: list[Totals]) -> Bounds:
    found = [
        Bounds.of(
            slab.label, slab.columns["moments"][0], slab.columns["pieces"], slab.points["samples"]
        )
        for slab in slabs
    ]
    if not found:
        return Bounds(*[np.empty(0, computable(dtype))] * 4)
    return Bounds(*(np.concatenate(each, axis=-1) for each in zip(*found, strict=True)))


@dataclass(frozen=True)
class _Layout:
    names: tuple[str, ...]
    spacing: tuple[float, ...]
    channels: tuple[str, ...]
    dtype: np.dtype[Any]
    survey: Survey
    extras: tuple[str, ...]
    """The names of the summaries that follow the totals."""

    def table(self, slabs: list[Totals], *extras: Any) -> "pd.DataFrame":
        import pandas as pd

        # One pixel gives the columns their names and dtypes, even if there are no objects.
        one = np.ones((1,) * len(self.spacing), self.dtype)
        image = np.ones((*one.shape, len(self.channels)))
        (example,) = replace(self.survey, shape=one.shape).totals(
            Region.whole(one.shape), one, image
        )
        edges = np.cumsum([0, *(len(slab.label) for slab in slabs)])
        columns = {name: np.empty(edges[-1], own.dtype) for name, own in self._columns(example)}
        others = dict(zip(self.extras, extras, strict=True))

        def fill(n: int) -> None:
            for name, values in self._columns(slabs[n], **others):
                columns[name][edges[n] : edges[n + 1]] = values

        map_on_all_cores(fill, range(len(slabs)))
        # Each column stays an array of its own, unless they are so many that pandas would warn.
        return pd.DataFrame(columns, copy=len(columns) > 50)

    def _columns(
        self, slab: Totals, seams: Sequence[Totals] = (), bounds: Any = None, counts: Any = None
    ) -> Iterator[tuple[str, NDArray[Any]]]:
        def known(label: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
            """Which of some objects are this slab's, and their rows."""
            kept = np.flatnonzero((slab.label[0] <= label) & (label <= slab.label[-1]))
            return kept, np.searchsorted(slab.label, label[kept])

        own = dict(slab.columns)
        if seams:
            own["steps"] = own["steps"].copy()
            for seam in seams:
                kept, rows = known(seam.label)
                own["steps"][:, rows] += seam.columns["steps"][:, kept]
        if counts:
            objects, channels = np.divmod(counts.done, len(self.channels))
            (kept, rows), own["medians"] = known(bounds.label[objects]), own["medians"].copy()
            own["medians"][channels[kept], rows] = counts.median[kept]
        measured = Objects(replace(slab, columns=own), self.spacing)
        for name in self.names:
            with np.errstate(all="ignore"):
                values = PROPERTIES[name].values(measured)
            if values.ndim == 1:
                yield name, values
            else:
                numbers = [f"-{n}" for n in range(len(values))]
                ends = self.channels if name.startswith("intensity") else numbers
                yield from zip((name + end for end in ends), values, strict=True)
