"""What becomes of a DataArray's axes and coordinates in each kind of operation.

Each rule is a decorator. A test calls every public operation with a DataArray.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gpuarrays._util.docstrings import Function
from gpuarrays._util.optional import loaded
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_axis, as_real_array, per_axis
from gpuarrays.graph.named_axes import Call, is_dataarray, rule
from gpuarrays.graph.polygons import Drawn, are_shapes
from gpuarrays.model.axes import letter_of
from gpuarrays.model.layout import RGB_NAMES
from gpuarrays.runtime.arrays import to_host


@rule
def unwrapped(call: Call) -> Any:
    """It only needs the data."""
    return call.run()


@rule
def moved(call: Call) -> Any:
    return call.wrap(call.run(), same_values=True)


@rule
def smoothed(call: Call) -> Any:
    """A filter whose values are on the input's scale, unless it is asked for a derivative."""
    call.axes()
    return call.wrap(call.run(), same_values=not np.any(call.arguments.get("order", 0)))


@rule
def filtered(call: Call) -> Any:
    dims = call.axes()
    if "axis" in call.arguments:
        call.axis("axis", max(dims, key=call.dims.index, default=call.dims[-1]))
    return call.wrap(call.run())


@rule
def flooded(call: Call) -> Any:
    """Markers and a mask lie on the image's grid, and serve for each channel if they have none."""
    call.axes()
    for name in ("markers", "mask"):
        if is_dataarray(other := call.aligned(call.arguments[name])):
            call.arguments[name] = other.variable.set_dims({**call.image.sizes, **other.sizes}).data
    return call.wrap(call.run())


@rule
def segmented(call: Call) -> Any:
    """The labels lack the axes that a user's function gets whole."""
    dims = call.axes()
    if isinstance(call.arguments["overlap"], Mapping):
        call.spread("overlap", dims, None)
    return call.wrap(call.run(), sorted(dims, key=call.dims.index))


@rule
def labelled(call: Call) -> Any:
    call.axes()
    labels, count = call.run()
    return call.wrap(labels), count


@rule
def measured(call: Call) -> Any:
    """The default table numbers the channels, and one with chosen properties names them."""
    given = call.arguments
    if isinstance(spacing := given["spacing"], Mapping):
        given["spacing"] = [spacing.get(dim) for dim in call.dims]
    if is_dataarray(image := call.aligned(given["intensity"])):
        others, axis = [dim for dim in image.dims if dim not in call.dims], given["channel_axis"]
        if axis is not None:
            dims = given["intensity"].dims
            dim = axis if isinstance(axis, str) else dims[as_axis(axis, len(dims), "channel_axis")]
            if others != [dim]:
                raise ArgumentError(f"channel_axis is {dim!r}, but the labels lack only {others}")
        image = image.transpose(*(dim for dim in call.dims if dim in image.dims), ...)
        given["intensity"], given["channel_axis"] = image, None
        if others and call.is_given("properties") and not call.is_given("channel_names"):
            names = image[others[-1]].values.tolist()
            given["channel_names"] = names if all(isinstance(n, str) for n in names) else None
    return call.run()


@rule
def outlined(call: Call) -> Any:
    """x runs across, in whatever order the axes are."""
    if [*map(letter_of, call.dims)] == ["x", "y"]:
        call.images = [call.image.transpose()]
    return call.run()


@rule
def mapped(call: Call) -> Any:
    """A user's code, which may drop, add or resize a channel axis at either end."""
    call.images = [call.aligned(image) for image in call.images]
    resizes = call.arguments.get("channels") is not None
    if resizes and "c" in map(letter_of, call.dims[:-1]):
        raise ArgumentError(f"channels= needs the channels last, not {call.dims}; transpose first")
    _on_all_axes(call, "depth", 0)
    if isinstance(call.arguments["mode"], Mapping):
        call.spread("mode", call.dims, "reflect")
    result, dims, shape = call.run(), call.dims, call.image.shape
    if result.ndim > len(dims):
        added = "channel" if "c" in dims else "c"
        dims = (*dims, added) if result.shape[:-1] == shape else (added, *dims)
        return call.wrap(result, dims, {added: None})
    if result.ndim < len(dims):
        first = result.shape == shape[1:]
        first &= result.shape != shape[:-1] or letter_of(dims[0]) == "c"
        return call.wrap(result, dims[1:] if first else dims[:-1])
    return call.wrap(result, new=dict.fromkeys(dims[-1:] if resizes else _resized(call, result)))


def _on_all_axes(call: Call, name: str, rest: Any) -> None:
    """For a parameter with a value for every axis: c and t get `rest`, which does nothing."""
    given, spatial = call.arguments[name], call.spatial
    if is_dataarray(given) and given.dims == ("axis",):
        call.arguments[name] = given.to_series().to_dict()
    elif not isinstance(given, Mapping):
        dims = call.dims if np.shape(given) == (len(call.dims),) else spatial
        call.arguments[name] = dict(zip(dims, per_axis(name, given, len(dims)), strict=True))
    call.spread(name, call.dims, rest)


def recoloured(*names: str) -> Callable[[Function], Function]:
    """A conversion that gives channels of these names, or of none."""

    def apply(call: Call) -> Any:
        dim, result = _colours(call), call.run()
        if result.ndim < len(call.dims):
            return call.wrap(result, [other for other in call.dims if other != dim])
        return call.wrap(result, new={dim: list(names) or None})

    return rule(apply)


@rule
def restained(call: Call) -> Any:
    _colours(call)
    return call.wrap(call.run())


@rule
def judged(call: Call) -> Any:
    """It looks at y and x of an RGB image, and may give a mask of them."""
    dim = _colours(call)
    others = sorted((d for d in call.dims if d != dim), key=lambda d: letter_of(d) in "yx")
    call.images = [call.image.transpose(*others, dim)]
    call.arguments["channel_axis"] = -1
    result = call.run()
    return call.wrap(result, others[-2:]) if hasattr(result, "shape") else result


def _colours(call: Call) -> Hashable:
    dim = call.channel_axis()
    names = [str(name).lower() for name in call.image[dim].values[:3]]
    if {*names} == {*RGB_NAMES} and tuple(names) != RGB_NAMES:
        raise ArgumentError(f"the channels are {names}; put them in the order red, green, blue")
    return dim


@rule
def reduced(call: Call) -> Any:
    """A statistic, in the image's units. Percentiles come first, along an axis of their own."""
    gone, result = _reduced_axes(call), call.run()
    q, new = call.arguments.get("q", 0), dict.fromkeys(gone)
    if np.ndim(q) > 1:
        raise ArgumentError("for a DataArray, q must be a number or a list of numbers")
    dims = [dim for dim in call.dims if call.arguments.get("keepdims") or dim not in gone]
    if np.ndim(q):
        dims.insert(0, "percentile")
        new["percentile"] = q.tolist() if hasattr(q, "tolist") else list(q)
    return _in_units(call, call.wrap(result, dims, new))


@rule
def binned(call: Call) -> Any:
    gone = _reduced_axes(call)
    counts, edges = call.run()
    counts = call.wrap(counts, [*(dim for dim in call.dims if dim not in gone), "bin"])
    return counts, _in_units(call, call.wrap(edges, ["edge"]))


def _reduced_axes(call: Call) -> list[Hashable]:
    letters = [*map(letter_of, call.dims)]
    if are_shapes(where := call.arguments["where"]) and {*"yx"} <= {*letters}:
        call.arguments["where"] = Drawn(where, tuple(map(letters.index, "yx")))
    return call.axes("axis")


def _resized(call: Call, result: Any) -> dict[Hashable, tuple[int, int]]:
    """The old and the new length of each dimension that has changed."""
    lengths = zip(call.dims, call.image.shape, result.shape, strict=True)
    return {dim: (n, m) for dim, n, m in lengths if n != m}


def _in_units(call: Call, result: Any) -> Any:
    return result.assign_attrs({k: v for k, v in call.image.attrs.items() if k == "units"})


def _transformed(call: Call) -> list[Hashable]:
    if "axes" in call.arguments:
        return call.axes()
    return [call.axis("axis", call.dims[-1] if call.is_given("axis") else call.spatial[-1])]


def to_frequencies(*, half: bool = False) -> Callable[[Function], Function]:
    """A forward transform. With `half`, its last axis has no negative frequencies."""

    def apply(call: Call) -> Any:
        dims, result = _transformed(call), call.run()
        new = dict.fromkeys(dims)
        for dim in dims:
            length, unit = result.shape[call.dims.index(dim)], call.image[dim].attrs.get("units")
            if not (steps := call.steps(dim)) or str(unit).startswith("1/"):
                continue
            values = np.fft.fftfreq(length, steps[1])
            if half and dim == dims[-1]:
                given = call.arguments["s" if "s" in call.arguments else "n"]
                length = -1 if given is None else np.ravel(given)[-1]
                values = np.fft.rfftfreq(call.image[dim].size if length < 0 else length, steps[1])
            new[dim] = dim, values, {"units": f"1/{unit or 'pixel'}"}
        return call.wrap(result, new=new)

    return rule(apply)


@rule
def from_frequencies(call: Call) -> Any:
    """Frequencies do not say where the image lay, so the transformed axes get no coordinates."""
    dims = _transformed(call)
    return call.wrap(call.run(), new=dict.fromkeys(dims))


def rolled(sign: int) -> Callable[[Function], Function]:
    """Each coordinate moves with its pixels, by half of the axis."""

    def apply(call: Call) -> Any:
        shifts = {dim: sign * (call.image.sizes[dim] // 2) for dim in call.axes()}
        result = call.wrap(call.run(), same_values=True)
        coords = result.coords.to_dataset()
        shifts = {dim: shift for dim, shift in shifts.items() if dim in coords.dims}
        return result.assign_coords(coords.roll(shifts, roll_coords=True).coords)

    return rule(apply)


@rule
def convolved(call: Call) -> Any:
    """Each result lies under the kernel's centre."""
    dims = call.axes()
    kernel = _widened(call, "in2", dims)
    result, new = call.run(), {}
    for dim, n, k, m in zip(call.dims, call.image.shape, kernel.shape, result.shape, strict=True):
        start = {"full": 0, "valid": min(n, k) - 1}.get(call.arguments["mode"], (k - 1) // 2)
        if (shift := start - (k - 1) // 2 if dim in dims else 0) or m != n:
            new[dim] = call.at(dim, shift + np.arange(m)) if dim in dims else None
    return call.wrap(result, new=new)


@rule
def deconvolved(call: Call) -> Any:
    _widened(call, "psf", call.spatial)
    return call.wrap(call.run(), same_values=not call.arguments["clip"])


def _widened(call: Call, name: str, dims: Sequence[Hashable]) -> Any:
    """A kernel needs no axes but those that it works along."""
    if is_dataarray(kernel := call.ordered(call.arguments[name])):
        dims, kernel = kernel.dims if {*kernel.dims} <= {*call.dims} else dims, kernel.data
    kernel = kernel if hasattr(kernel, "ndim") else np.asarray(kernel)
    if kernel.ndim == len(dims):
        kernel = kernel[tuple(slice(None) if dim in dims else None for dim in call.dims)]
    call.arguments[name] = kernel
    return kernel


@rule
def registered(call: Call) -> Any:
    """The shift is in pixels, whatever the two images' coordinates, and names its axes."""
    if several := [d for d in call.dims if d not in call.spatial and call.image.sizes[d] > 1]:
        raise ArgumentError(f"every axis would be searched for a shift; pick one {several[0]!r}")
    moving = call.arguments["moving_image"] = call.ordered(call.arguments["moving_image"])
    if is_dataarray(moving) and moving.dims != call.dims:
        raise ArgumentError(f"arrays of {call.dims} and {moving.dims} are not on one grid")
    shift, *others = call.run()
    return loaded("xarray").DataArray(shift, {"axis": [*call.dims]}, ["axis"], "shift"), *others


@rule
def shifted(call: Call) -> Any:
    """The picture moves, and the grid stays."""
    _on_all_axes(call, "shift", 0)
    return call.wrap(call.run(), same_values=True)


@rule
def rotated(call: Call) -> Any:
    """The grid stays, or grows about its centre. Only square pixels keep their size."""
    dims, result, new = call.axes(), call.run(), {}
    down, across = (np.array(call.steps(dim) or (0, np.nan))[1] for dim in dims)
    for dim in dims:
        n, m = call.image.sizes[dim], result.shape[call.dims.index(dim)]
        is_square = np.isclose(abs(down), abs(across), rtol=1e-3, atol=0)
        new[dim] = call.at(dim, np.arange(m) - (m - n) / 2) if is_square else None
    return call.wrap(result, new=new, same_values=True)


@rule
def zoomed(call: Call) -> Any:
    """The picture stays, and each new pixel has the coordinates of the place that it samples."""
    _on_all_axes(call, "zoom", 1)
    result, new = call.run(), {}
    for dim, (n, m) in _resized(call, result).items():
        if call.arguments["grid_mode"]:
            new[dim] = call.at(dim, (np.arange(m) + 0.5) * n / m - 0.5)
        else:
            new[dim] = call.at(dim, np.linspace(0, n - 1, m))
    return call.wrap(result, new=new, same_values=True)


@rule
def warped(call: Call) -> Any:
    """The matrix is for the axes in space. It does not say where the result lies."""
    given, dims = call.arguments, call.spatial
    count, matrix = len(dims), given["matrix"]
    matrix = to_host(as_real_array(matrix.data if is_dataarray(matrix) else matrix))
    matrix = np.diag(matrix) if matrix.ndim == 1 else matrix
    if matrix.shape[1:] == (count + 1,) and len(matrix) in (count, count + 1):
        if call.is_given("offset") or (matrix[count:] != np.eye(count + 1)[-1]).any():
            raise ArgumentError(
                f"the matrix is for {dims} alone, so this one is homogeneous: it takes no offset, "
                "and any last row is (0, ..., 0, 1)"
            )
        matrix, given["offset"] = matrix[:count, :count], matrix[:count, count]
    if matrix.shape != (count, count):
        raise ArgumentError(f"the matrix is for {dims} alone, so it cannot be {matrix.shape}")
    given["matrix"], numbers = np.eye(len(call.dims)), [*map(call.dims.index, dims)]
    given["matrix"][np.ix_(numbers, numbers)] = matrix
    _on_all_axes(call, "offset", 0)
    if call.is_given("output_shape"):
        _on_all_axes(call, "output_shape", -1)
        pairs = zip(given["output_shape"], call.image.shape, strict=True)
        given["output_shape"] = [own if n == -1 else n for n, own in pairs]
    result = call.run()
    return call.wrap(result, new=dict.fromkeys([*dims, *_resized(call, result)]), same_values=True)


@rule
def sampled(call: Call) -> Any:
    """The points take the place of `axes`, with their own coordinates if they are DataArrays."""
    dims, points = call.axes(), call.arguments["coordinates"]
    if isinstance(points, list | tuple) and points and all(map(is_dataarray, points)):
        call.arguments["coordinates"] = points = loaded("xarray").broadcast(*points)
    result, start = call.run(), call.dims.index(dims[0])
    count, new = result.ndim - len(call.dims) + len(dims), dict.fromkeys(dims)
    own: Sequence[Hashable] = ["point"] if count == 1 else [f"point_{n}" for n in range(count)]
    if is_dataarray(first := points[0]):
        own = first.dims
        new |= {dim: first[dim].variable if dim in first.coords else None for dim in own}
    kept = [*call.dims[:start], *own, *call.dims[start + len(dims) :]]
    return call.wrap(result, kept, new, same_values=True)
