"""A slide's level as a DataArray of xarray, and DataArrays as a slide.

What is known of each channel becomes coordinates along c, so that it follows any selection. All of
it is numbers and text, which xarray can save. The slide's name and properties are left out, since
they may name a patient, and xarray would print and save them.
"""

import base64
import json
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarrays._util.optional import require
from gpuarrays.errors import ArgumentError
from gpuarrays.formats.units import MICROMETRES, SECONDS, quantity
from gpuarrays.graph.arguments import as_array
from gpuarrays.graph.build import as_lazy
from gpuarrays.graph.named_axes import DISPLAY, WINDOWS, even_steps, is_dataarray
from gpuarrays.model import Calibration, Channel, Description, Direction
from gpuarrays.model.axes import UNKNOWN, guess_axes
from gpuarrays.model.layout import RGB_NAMES, as_colour
from gpuarrays.slide.derived import Derived, Pyramid, with_pixels
from gpuarrays.slide.grids import level_factors, regridded
from gpuarrays.slide.metadata import Corrections

NAME = "image"
_OURS = ("image_label", "discrete", "background", "color_model")
_UNKNOWN = dict(zip(DISPLAY, ("", True, False, *[math.nan] * len(WINDOWS)), strict=True))
"""What each coordinate along c holds for a channel that says nothing."""


def to_dataarray(slide: Pyramid, level: int) -> Any:
    xarray, array = require("xarray", "xarray"), as_lazy(slide.array(level))
    axes, description = slide.axes, slide.description
    calibrations = regridded(grid_of(description), axes, slide.factors[level])
    dims = [f"{a}{axes[:n].count(a)}" if axes.count(a) > 1 else a for n, a in enumerate(axes)]
    coords = _channel_coordinates(description, axes, array)
    for dim, length in zip(dims, array.shape, strict=True):
        if dim != "c" and (at := calibrations.get(dim)):
            attrs = {"source_step": at.step} | ({"units": at.unit} if at.unit else {})
            attrs |= {"direction": json.dumps(vars(at.direction))} if at.direction else {}
            coords[dim] = dim, at.origin + at.step * np.arange(length), attrs
    known = {
        "image_label": description.label is not None and json.dumps(dict(description.label)),
        "discrete": int(description.discrete),
        "background": array.dtype.type(slide.background),
        "color_model": description.first_view.get("model"),
    }
    attrs = {name: value for name, value in known.items() if value}
    return xarray.DataArray(array, coords, dims, NAME, attrs)


def _channel_coordinates(description: Description, axes: str, array: Any) -> dict[str, Any]:
    channels, none, coords = description.channels, (math.nan, math.nan), dict[str, Any]()

    def add(name: str, values: Sequence[Any], attrs: dict[str, str]) -> None:
        coords[name] = ("c", list(values), attrs) if "c" in axes else ((), values[0], attrs)

    # On c, the profile goes when the channels are replaced.
    icc = description.icc_profile
    attrs = {"icc_profile": base64.b64encode(icc).decode()} if icc else {}
    if any(channel.name for channel in channels):
        add("c", [channel.name or "" for channel in channels], attrs)
    elif "c" in axes:
        add("c", range(array.shape[axes.index("c")]), attrs)
    rows = [
        (c.colour or "", c.active, c.inverted, *(c.window or none), *(c.limits or none))
        for c in channels
    ]
    for name, values in zip(DISPLAY, zip(*rows, strict=True), strict=False):
        if {*map(str, values)} != {str(_UNKNOWN[name])}:
            add(name, values, {"dtype": array.dtype.name} if name in WINDOWS else {})
    return coords


def are_dataarrays(value: Any) -> bool:
    """Whether it is one, or a list of them as levels."""
    return all(map(is_dataarray, _levels(value)))


def from_dataarrays(value: Any) -> Derived:
    base, *coarser = _levels(value)
    if base.ndim < 2 or not base.size or any({*each.dims} != {*base.dims} for each in coarser):
        sizes = [dict(each.sizes) for each in (base, *coarser[:2])]
        raise ArgumentError(f"expected an image with y and x, or its levels, not {sizes}")
    axes = guess_axes(base.shape, base.dims)
    arrays = [as_array(each.transpose(*base.dims).data) for each in (base, *coarser)]
    factors = [level_factors(axes, base.shape, array.shape) for array in arrays]
    # Like a window, the background counts only for the dtype that it was given for.
    stated = np.asarray(base.attrs.get("background"))
    background = stated.item() if (stated.dtype, stated.shape) == (base.dtype, ()) else 0
    found = Derived(arrays, axes, _description(base, axes), factors, background)
    for level in coarser:
        require_same_place(from_dataarrays(level), axes, base.shape, found.description.calibrations)
    return found


def with_dataarrays(under: Pyramid, value: Any, given: Corrections) -> Derived:
    """As `with_pixels`. The DataArray says what its axes and values are, and where they lie."""
    own, grid = from_dataarrays(value), grid_of(under.description)
    require_same_place(own, under.axes, under.shapes[0], grid)
    axes, stated = given.axes or own.axes, own.description
    found = with_pixels(under, own.arrays, Corrections(axes))
    exact = {
        axis: replace(at, direction=at.direction or grid.get(axis, at).direction)
        for axis, at in stated.calibrations.items()
        if axes.find(axis) == own.axes.index(axis)
        and (at.unit or not grid.get(axis, at).unit)  # Bare indices replace no measures.
    }
    known = replace(
        found.description,
        calibrations={**found.description.calibrations, **exact},
        channels=stated.channels,
        icc_profile=stated.icc_profile,
        label=found.description.label if stated.label is None else stated.label,
        discrete=found.description.discrete or stated.discrete,
    )
    return replace(
        found, description=given.applied(known, axes, own.shapes[0]), is_named_by_user=True
    )


def grid_of(description: Description) -> dict[str, Calibration]:
    """What the coordinates of a slide's DataArray follow. With no pixel size, they count pixels."""
    return {"y": Calibration(), "x": Calibration(), **description.calibrations}


def require_same_place(
    image: Derived, axes: str, shape: Sequence[int], calibrations: Mapping[str, Calibration]
) -> None:
    """Refuse a DataArray that does not cover another image. Lengths may be rounded by a pixel."""
    for axis in sorted({*"zyx"} & {*axes} & {*image.description.calibrations} & {*calibrations}):
        own, other = image.description.calibrations[axis], calibrations[axis]
        n, m = image.shapes[0][image.axes.index(axis)], shape[axes.index(axis)]
        starts = np.array([own.origin - own.step / 2, other.origin - other.step / 2])
        ends, step = starts + np.array([n * own.step, m * other.step]), max(own.step, other.step)
        is_off = np.ptp(starts) > 0.51 * step or np.ptp(ends) > 1.01 * step
        if is_off and own.unit == other.unit and n > 1:
            raise ArgumentError(
                f"the DataArray spans {starts[0]:g} to {ends[0]:g} along {axis}, but the image "
                f"spans {starts[1]:g} to {ends[1]:g}. Cut both alike, or pass the DataArray's .data"
            )


def _levels(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) and value else [value]


def _description(image: Any, axes: str) -> Description:
    named = [(a, dim) for a, dim in zip(axes, image.dims, strict=True) if dim in image.coords]
    measured = [(a, image[dim]) for a, dim in named if a != "c" and axes.count(a) == 1]
    calibrations = {a: at for a, coordinate in measured if (at := _calibration(a, coordinate))}
    dim = image.dims[axes.index("c")] if "c" in axes else "c"
    channels = _channels(image, dim)
    icc = image[dim].attrs.get("icc_profile", "") if dim in image.coords else ""
    is_rgb = icc and np.ravel(image[dim]).tolist()[:3] in ([*RGB_NAMES], [0, 1, 2])
    attrs = image.attrs if image.dtype.kind in "iu" else {}
    name = None if image.name is None else str(image.name)
    return Description(
        # If it is given no name, a DataArray takes its dask array's.
        name=None if image.name in (NAME, getattr(image.data, "name", None)) else name,
        properties={f"xarray.{k}": str(v) for k, v in image.attrs.items() if k not in _OURS},
        calibrations=calibrations,
        channels=channels if any(channel != Channel() for channel in channels) else (),
        icc_profile=base64.b64decode(icc) if is_rgb else None,
        label=json.loads(attrs["image_label"]) if "image_label" in attrs else None,
        discrete=bool(attrs.get("discrete")),
        first_view={"model": model} if (model := image.attrs.get("color_model")) else {},
    )


def _calibration(axis: str, coordinate: Any) -> Calibration | None:
    name, unit, steps = coordinate.name, coordinate.attrs.get("units"), even_steps(coordinate)
    if not steps or steps[1] < 0:
        if axis == UNKNOWN or coordinate.size == 1:
            return None
        remedy = f"Sort them with .sortby({name!r})" if steps else "Resample the image"
        raise ArgumentError(
            f"the coordinates along {name!r} are not evenly spaced, rising numbers, as those of a "
            f"slide are. {remedy}, or do without them: .drop_vars({name!r})"
        )
    origin, step = steps
    if axis != "t" and (scale := quantity(1, str(unit), MICROMETRES)):
        return Calibration(step * scale, "micrometer", origin * scale, _direction(coordinate))
    if (
        axis == "t"
        and not str(unit).endswith("second")
        and (scale := quantity(1, str(unit), SECONDS))
    ):
        return Calibration(step * scale, "second", origin * scale)
    return Calibration(step, unit and str(unit), origin, _direction(coordinate))


def _direction(coordinate: Any) -> Direction | None:
    """Other programs may have an attribute of that name."""
    with suppress(LookupError, TypeError, ValueError):
        given = json.loads(coordinate.attrs["direction"])
        vector, offset = (tuple(map(float, given[name])) for name in ("vector", "offset"))
        if (
            len(vector) == len(offset) == len(given["anatomy"])
            and np.isfinite(vector + offset).all()
        ):
            return Direction(vector, offset, given["unit"], tuple(map(str, given["anatomy"])))
    return None


def _channels(image: Any, dim: Hashable) -> tuple[Channel, ...]:
    """Windows count only for the dtype that they were given for, so not after ``image / 255``."""

    def column(name: Hashable, unknown: Any) -> list[Any]:
        values, dtype = unknown, image.dtype.name
        if name in image.coords and (at := image[name]).dims in ((), (dim,)):
            values = at.values if at.attrs.get("dtype", dtype) == dtype else unknown
        return list(np.broadcast_to(values, image.sizes.get(dim, 1)).tolist())

    def pair(low: float, high: float) -> tuple[float, float] | None:
        return None if math.isnan(low + high) else (low, high)

    columns = column(dim, ""), *(column(*item) for item in _UNKNOWN.items())
    return tuple(
        Channel(
            name if name and isinstance(name, str) else None,
            as_colour(colour),
            pair(*ends[:2]),
            bool(active),
            pair(*ends[2:]),
            bool(inverted),
        )
        for name, colour, active, inverted, *ends in zip(*columns, strict=True)
    )
