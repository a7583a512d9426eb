"""What becomes of a DataArray's axes and coordinates in each kind of operation.

Each rule is a decorator. A test calls every public operation with a DataArray.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gpuarrays._util.docstrings import Function
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.named_axes import Call, is_dataarray, rule
from gpuarrays.model.axes import letter_of
from gpuarrays.model.layout import RGB_NAMES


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
def labelled(call: Call) -> Any:
    call.axes()
    labels, count = call.run()
    return call.wrap(labels), count


@rule
def measured(call: Call) -> Any:
    if is_dataarray(intensity := call.aligned(call.arguments["intensity"])):
        shared = (dim for dim in call.dims if dim in intensity.dims)
        call.arguments["intensity"] = intensity.transpose(*shared, ...)
    return call.run()


@rule
def mapped(call: Call) -> Any:
    """A user's code, which may drop, add or resize a channel axis at either end."""
    call.images = [call.aligned(image) for image in call.images]
    resizes = call.arguments.get("channels") is not None
    if resizes and "c" in map(letter_of, call.dims[:-1]):
        raise ArgumentError(f"channels= needs the channels last, not {call.dims}; transpose first")
    on_all_axes(call, depth=0)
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
    resized = (dim for dim, n, m in zip(dims, shape, result.shape, strict=True) if n != m)
    return call.wrap(result, new=dict.fromkeys(dims[-1:] if resizes else resized))


def on_all_axes(call: Call, **neutral: Any) -> None:
    """For parameters that have a value for every axis: c and t get the one that does nothing."""
    for name, rest in neutral.items():
        given = call.arguments[name]
        if not isinstance(given, Mapping):
            if np.ndim(given) and len(given) != len(call.spatial):
                continue
            values = given if np.ndim(given) else [given] * len(call.spatial)
            call.arguments[name] = dict(zip(call.spatial, values, strict=True))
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
    gone, result = call.axes("axis"), call.run()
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
    gone = call.axes("axis")
    counts, edges = call.run()
    counts = call.wrap(counts, [*(dim for dim in call.dims if dim not in gone), "bin"])
    return counts, _in_units(call, call.wrap(edges, ["edge"]))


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


def _kernel(call: Call, parameter: str, dims: Sequence[Hashable]) -> Any:
    """Settle a kernel along `dims`. It needs no axis for the others."""
    kernel = call.ordered(call.arguments[parameter])
    kernel = kernel.data if is_dataarray(kernel) else kernel
    kernel = kernel if hasattr(kernel, "ndim") else np.asarray(kernel)
    if kernel.ndim == len(dims):
        kernel = kernel[tuple(slice(None) if dim in dims else None for dim in call.dims)]
    call.arguments[parameter] = kernel
    return kernel


@rule
def deconvolved(call: Call) -> Any:
    psf = call.arguments["psf"]
    is_named = is_dataarray(psf) and {*psf.dims} <= {*call.dims}
    _kernel(call, "psf", psf.dims if is_named else call.spatial)
    return call.wrap(call.run(), same_values=not call.arguments["clip"])


@rule
def registered(call: Call) -> Any:
    """The shift is in pixels, in the order of the first image's dimensions."""
    if several := [d for d in call.dims if d not in call.spatial and call.image.sizes[d] > 1]:
        raise ArgumentError(f"every axis would be searched for a shift; pick one {several[0]!r}")
    call.arguments["moving_image"] = call.ordered(call.arguments["moving_image"])
    return call.run()


@rule
def convolved(call: Call) -> Any:
    """Each result lies under the kernel's centre."""
    kernel = _kernel(call, "in2", dims := call.axes())
    result, new = call.run(), {}
    for dim, n, k, m in zip(call.dims, call.image.shape, kernel.shape, result.shape, strict=True):
        start = {"full": 0, "valid": min(n, k) - 1}.get(call.arguments["mode"], (k - 1) // 2)
        if (shift := start - (k - 1) // 2 if dim in dims else 0) or m != n:
            new[dim] = call.at(dim, shift + np.arange(m)) if dim in dims else None
    return call.wrap(result, new=new)
