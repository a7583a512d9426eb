"""How an operation on plain arrays is called with xarray's DataArrays.

`Call` turns names into positions, takes the data out, and puts coordinates on the result. The rules
in `dataarrays.py` say which of those still hold. Only coordinates are ever looked at, so the data
stays lazy and on its device. xarray is not imported: whoever has a DataArray has done that.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import wraps
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.docstrings import Function
from gpuarrays._util.optional import loaded
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_axes
from gpuarrays.model.axes import letter_of

WINDOWS = ("window_start", "window_end", "window_min", "window_max")
"""Coordinates along c. Each has the attribute "dtype", of the values that it was meant for."""
DISPLAY = ("color", "active", "inverted", *WINDOWS)

_ABOUT_VALUES = {
    *("units", "long_name", "standard_name", "scale_factor", "add_offset", "_FillValue"),
    *("missing_value", "valid_min", "valid_max", "valid_range", "actual_range"),
    *("image_label", "discrete", "background"),
}
"""Those of the CF conventions, and ours. Any other attribute might describe the grid."""
_MASKS = {"mask", "where"}
_KERNELS = {"weights", "footprint", "structure", "connectivity", "in2", "psf"}
_EXTENTS = ("sigma", "low_sigma", "size", "s")
"""If one of these is given by name, its names are the default for `axes`."""
_PER_AXIS = (*_EXTENTS, "high_sigma", "order", "radius", "origin", "mode", "sampling", "spacing")


def is_dataarray(value: Any) -> bool:
    return isinstance(value, getattr(loaded("xarray"), "DataArray", ()))


def _plain(value: Any) -> Any:
    """The data of a DataArray, or of each in a list."""
    if not _holds_dataarray(value):
        return value
    return value.data if is_dataarray(value) else tuple(map(_plain, value))


def _holds_dataarray(value: Any) -> bool:
    return any(map(is_dataarray, value if isinstance(value, list | tuple) else [value]))


def rule(apply: Callable[["Call"], Any]) -> Callable[[Function], Function]:
    """A decorator for operations. If the image is a DataArray, `apply` makes the call."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        first = next(n for n in signature.parameters if n not in ("self", "cls", "func", "model"))

        @wraps(function)
        def operation(*args: Any, **kwargs: Any) -> Any:
            if not (loaded("xarray") and any(map(_holds_dataarray, (*args, *kwargs.values())))):
                return function(*args, **kwargs)
            call = Call(function, signature.bind(*args, **kwargs), first)
            return apply(call) if is_dataarray(call.image) else call.run()

        return cast(Function, operation)

    return decorate


class Call:
    """The arguments of one call, which a rule reads and changes by their names."""

    def __init__(
        self, function: Callable[..., Any], bound: inspect.BoundArguments, first: str
    ) -> None:
        self._function, self._bound, self._first = function, bound, first
        self._given = {name for name, value in bound.arguments.items() if value is not None}
        bound.apply_defaults()
        self.arguments = bound.arguments

    @property
    def images(self) -> list[Any]:
        value = self.arguments[self._first]
        return list(value) if isinstance(value, list | tuple) and value else [value]

    @images.setter
    def images(self, values: Sequence[Any]) -> None:
        several = isinstance(self.arguments[self._first], list | tuple)
        self.arguments[self._first] = tuple(values) if several else values[0]

    @property
    def image(self) -> Any:
        return self.images[0]

    @property
    def dims(self) -> tuple[Hashable, ...]:
        return tuple(self.image.dims)

    @property
    def spatial(self) -> list[Hashable]:
        """All the dimensions but channels and time."""
        if not (dims := [dim for dim in self.dims if letter_of(dim) not in "ct"]):
            raise ArgumentError(f"name the axes to work along, since {self.dims} has none in space")
        return dims

    def is_given(self, parameter: str) -> bool:
        return parameter in self._given

    def named(self, parameter: str, axes: Any) -> list[Hashable]:
        """The dimensions that names, positions or a string of letters stand for."""
        is_name = isinstance(axes, str) and (axes in self.dims or not {*axes} <= {*self.dims})
        axes = [axes] if is_name or not np.iterable(axes) else [*axes]
        if unknown := [axis for axis in axes if isinstance(axis, str) and axis not in self.dims]:
            raise ArgumentError(f"{parameter}: {unknown[0]!r} is not one of {self.dims}")
        numbers = [self.dims.index(axis) if isinstance(axis, str) else axis for axis in axes]
        return [self.dims[n] for n in as_axes(numbers, len(self.dims), parameter)]

    def axes(self, parameter: str = "axes") -> list[Hashable]:
        """Settle the axes to work along, and put values that are given by name in their order."""
        maps = {n: v for n in _PER_AXIS if isinstance(v := self.arguments.get(n), Mapping)}
        kernels = [v for n, v in self.arguments.items() if n in _KERNELS and self._shares_dims(v)]
        hints = [*(maps[n] for n in _EXTENTS if n in maps), *(kernel.dims for kernel in kernels)]
        if parameter in self._given:
            dims = self.named(parameter, self.arguments[parameter])
        elif hints:
            dims = sorted(self.named(parameter, hints[0]), key=self.dims.index)
        else:  # A default such as fft2's, or the lengths that fftn gets, count y and x first.
            counted = self.arguments[parameter] or self.arguments.get("s")
            last = sorted(self.spatial, key=lambda dim: letter_of(dim) in "yx")
            dims = sorted(last[0 if counted is None else -np.size(counted) :], key=self.dims.index)
        # SciPy pairs origins with axes in one order for some filters, and in another for others.
        if "origin" in maps and dims != sorted(dims, key=self.dims.index):
            raise ArgumentError(f"with origin by name, give {parameter} in the order {self.dims}")
        for name, given in maps.items():
            if name in ("sampling", "spacing"):  # A slide's has all of the slide's axes.
                others = {*"tczyx"} - {*dims}
                self.arguments[name] = {k: v for k, v in given.items() if k not in others}
            self.spread(name, dims, self._bound.signature.parameters[name].default)
        self.arguments[parameter] = tuple(map(self.dims.index, dims))
        return dims

    def axis(self, parameter: str, default: Hashable) -> Hashable:
        """Settle a single axis."""
        given = self.arguments[parameter] if parameter in self._given else self.dims.index(default)
        if len(dims := self.named(parameter, given)) != 1:
            raise ArgumentError(f"{parameter} must be one of {self.dims}, not {given!r}")
        self.arguments[parameter] = self.dims.index(dims[0])
        return dims[0]

    def channel_axis(self) -> Hashable:
        """Settle `channel_axis`. If no dimension is named for channels, it is the last."""
        found = (dim for dim in self.dims if letter_of(dim) == "c")
        return self.axis("channel_axis", next(found, self.dims[-1]))

    def spread(self, parameter: str, dims: Sequence[Hashable], rest: Any) -> None:
        """Turn values by name into one for each of `dims`, with `rest` for those left out."""
        given = self.arguments[parameter]
        values = dict(zip(self.named(parameter, [*given]), given.values(), strict=True))
        needs_all = rest is None or rest is inspect.Parameter.empty
        if not {*values} <= {*dims} or (needs_all and len(values) < len(dims)):
            raise ArgumentError(f"{parameter} is for {tuple(values)}, but the axes are {dims}")
        self.arguments[parameter] = tuple(values.get(dim, rest) for dim in dims)

    def ordered(self, other: Any) -> Any:
        """Another DataArray, with the dimensions that it shares in the image's order."""
        if not is_dataarray(other):
            return other
        shared = (dim for dim in self.dims if dim in other.dims)
        return other.transpose(*(next(shared) if dim in self.dims else dim for dim in other.dims))

    def aligned(self, other: Any) -> Any:
        """Likewise, for one that has to lie on the image's grid. Its channels may differ."""
        if not is_dataarray(other):
            return other
        own, its = ({d for d in a.dims if letter_of(d) != "c"} for a in (self.image, other))
        if not (own <= its or its <= own):
            raise ArgumentError(f"arrays of {self.dims} and {other.dims} are not on one grid")
        for dim in own & its & {*self.image.coords} & {*other.coords}:
            if not _agree(self.image[dim].values, other[dim].values):
                raise ArgumentError(
                    f"the arrays have different coordinates along {dim!r}; cut both alike, or "
                    "pass the second one's .data to pair pixels by position"
                )
        return self.ordered(other)

    def covering(self, mask: Any) -> Any:
        """As `aligned`, for a mask that may be on another grid over the image's extent."""
        sizes, coords = self.image.sizes, {*self.image.coords} & {*mask.coords}
        others = [dim for dim in mask.dims if dim in coords and sizes.get(dim) != mask.sizes[dim]]
        for dim in others:
            if (own := self.steps(dim)) and (its := even_steps(mask[dim])):
                grids = (*own, sizes[dim]), (*its, mask.sizes[dim])
                a, b = (at + step * np.array([-0.5, n - 0.5]) for at, step, n in grids)
                if abs(a - b).max() < max(abs(own[1]), abs(its[1])):
                    continue
            raise ArgumentError(f"the mask has different coordinates and extent along {dim!r}")
        return self.aligned(mask.drop_vars(others))

    def run(self) -> Any:
        for name, value in self.arguments.items():
            if is_dataarray(self.image) and is_dataarray(value):
                if name in _MASKS and self._shares_dims(value := self.covering(value)):
                    is_alike = name == "mask" and value.sizes.items() <= self.image.sizes.items()
                    lacking = self.image.sizes if is_alike else dict.fromkeys(self.dims, 1)
                    value = value.variable.set_dims({**lacking, **value.sizes}).data
                elif name in _KERNELS:
                    value = self.ordered(value)
            if name != self._first:
                self.arguments[name] = _plain(value)
        image = self.arguments[self._first]
        self.arguments[self._first] = _plain(image)
        result = self._function(*self._bound.args, **self._bound.kwargs)
        self.arguments[self._first] = image
        return result

    def wrap(
        self,
        data: Any,
        dims: Sequence[Hashable] | None = None,
        new: Mapping[Hashable, Any] | None = None,
        *,
        same_values: bool = False,
    ) -> Any:
        """A result as a DataArray, by default with the image's dimensions.

        `new` has the dimensions whose coordinates no longer hold, each with None or new ones.
        `same_values` is for results that measure what the image does, on the same scale.
        """
        image, dims, new = self.image, self.dims if dims is None else dims, new or {}
        changed = {*new, *(dim for dim in self.dims if dim not in dims)}
        kept = image.coords.to_dataset().drop_dims(changed, errors="ignore").copy()
        stale = [*changed, *(() if same_values else WINDOWS)]
        if any(letter_of(dim) == "c" for dim in changed):
            stale += ["c", *DISPLAY]  # A single channel has them as scalars.
        kept = kept.drop_vars(stale, errors="ignore")
        for name, coordinate in kept.variables.items():
            if not same_values:
                coordinate.attrs.pop("icc_profile", None)
            elif name in WINDOWS and coordinate.attrs.get("dtype") == image.dtype.name:
                coordinate.attrs["dtype"] = data.dtype.name
        kept = kept.assign_coords({dim: at for dim, at in new.items() if at is not None})
        same_grid = all(letter_of(dim) == "c" for dim in changed)
        attrs = {
            name: value
            for name, value in image.attrs.items()
            if (same_values if name in _ABOUT_VALUES else same_grid)
        }
        result = loaded("xarray").DataArray(data, kept.coords, dims, attrs=attrs)
        result.name = image.name  # Without one, the constructor takes the dask array's.
        return result

    def steps(self, dim: Hashable) -> tuple[float, float] | None:
        """The origin and the step along a dimension, if it has evenly spaced coordinates."""
        return even_steps(self.image[dim]) if dim in self.image.coords else None

    def at(self, dim: Hashable, indices: NDArray[Any]) -> Any:
        """The coordinate for places that may lie between the image's pixels, or beyond them."""
        if not (steps := self.steps(dim)):
            return None
        old, values = self.image[dim], steps[0] + steps[1] * indices
        # Pixels that stay keep their exact coordinates, by which xarray pairs them.
        stay = (indices % 1 == 0) & (indices >= 0) & (indices < old.size)
        values[stay] = old.values[indices[stay].astype(int)]
        return dim, values, {k: v for k, v in old.attrs.items() if k in ("units", "direction")}

    def _shares_dims(self, other: Any) -> bool:
        return is_dataarray(other) and {*other.dims} <= {*self.dims}


def even_steps(coordinate: Any) -> tuple[float, float] | None:
    """The first value and the step of a coordinate, or None unless it is evenly spaced numbers.

    The step is the shortest decimal that explains the values, so that 0.499 stays 0.499.
    """
    if coordinate.dtype.kind not in "iuf" or not coordinate.size:
        return None
    values = coordinate.values.astype(float)
    if not np.isfinite(values).all():
        return None
    if len(values) == 1:
        step = coordinate.attrs.get("source_step")
        return (float(values[0]), float(step)) if step else None
    step, indices = (values[-1] - values[0]) / (len(values) - 1), np.arange(len(values))
    # Single precision may since have been widened, so the dtype does not tell.
    single = (values == values.astype("f4")).all()
    rounding = 2 * float(np.finfo("f4" if single else "f8").eps) * abs(values).max()
    error = abs(values[0] + step * indices - values).max()
    if not step or error > max(min(rounding, abs(step) / 4), abs(step) / 1000):
        return None
    slack = min(max(rounding, error), 2 * error + 4 * np.spacing(abs(values).max()))
    shortest = (float(f"{step:.{digits}g}") for digits in range(1, 18))
    return float(values[0]), next(s for s in shortest if abs(s - step) * indices[-1] <= slack)


def _agree(a: NDArray[Any], b: NDArray[Any]) -> bool:
    if a.shape != b.shape or a.size < 2 or not {a.dtype.kind, b.dtype.kind} <= {*"iuf"}:
        return bool(np.array_equal(a, b))
    return bool(np.allclose(a, b, 2e-7, np.ptp(a) / (a.size - 1) / 100))
