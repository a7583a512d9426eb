"""Checks a model's arguments against what its file declares."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError, ModelError
from gpuarrays.graph import small_array
from gpuarrays.graph.arguments import as_number
from gpuarrays.interop.onnx.files import Port, Signature
from gpuarrays.interop.onnx.providers import Options
from gpuarrays.interop.onnx.session import Constant, Wiring
from gpuarrays.interop.onnx.stage import Normalisation

LAYOUTS = ("nchw", "nhwc")
_MOST_COLOURS = 4
_OURS = {
    "device_id": "a model runs on the GPU that holds its input",
    "user_compute_stream": "a session serves every stream",
    "has_user_compute_stream": "a session serves every stream",
    "enable_cuda_graph": "a graph would replay on the first batch's buffers",
}


def as_options(options: Any) -> Options:
    given = _as_mapping("provider_options", options)
    for name in given.keys() & _OURS.keys():
        raise ArgumentError(f"provider_options cannot set {name}: {_OURS[name]}")
    # It parses 0 and 1 for every switch, and Python's True and False for only some.
    plain = {name: int(v) if isinstance(v, bool | np.bool_) else v for name, v in given.items()}
    return tuple(sorted((str(name), str(value)) for name, value in plain.items()))


def as_wiring(path: str, signature: Signature, output: Any, constants: Any) -> Wiring:
    given = _as_mapping("constants", constants)
    fixed = {_port(path, "input", signature.inputs, name): value for name, value in given.items()}
    free = [name for name in signature.inputs if name not in {*given, *signature.weights}]
    if len(free) != 1:
        raise ArgumentError(
            f"exactly one input of {path} takes the batch, and constants= gives the others; "
            f"these have no value: {free}"
        )
    if output is None and len(signature.outputs) > 1:
        raise ArgumentError(f"{path} has outputs {[*signature.outputs]}; choose with output=")
    names = [*signature.outputs] if output is None else output
    names = names if isinstance(names, list | tuple) else [names]
    outputs = tuple(_port(path, "output", signature.outputs, name) for name in names)
    if len({port.dtype for port in outputs}) != 1 or len(set(outputs)) < len(outputs):
        raise ArgumentError(f"output must name different outputs of one dtype, not {output!r}")
    batched = _port(path, "input", signature.inputs, free[0])
    for port in (batched, *outputs):
        if port.shape == ():
            raise ModelError(f"{path} declares {port}, which has no axis for the batch")
    if batched.item_shape is None:
        # Where an input's size was opened after the export, maps still declare the size traced.
        outputs = tuple(replace(p, shape=None) if len(p.shape or ()) > 2 else p for p in outputs)
    ordered = sorted(fixed, key=lambda port: port.name)
    return Wiring(batched, outputs, tuple(_constant(port, fixed[port]) for port in ordered))


def as_layout(path: str, layout: Any, port: Port) -> str:
    if layout is not None:
        return str(choice("layout", layout, LAYOUTS))
    if port.shape is not None and len(port.shape) != 4:
        return "nchw"
    _, first, middle, last = port.shape or (None,) * 4
    # Channels are few, or else they stand beside a square or an open height and width.
    few = [n is not None and n <= _MOST_COLOURS for n in (first, last)]
    apart = [middle == last != first, first == middle != last]
    for is_first, is_last in (apart, few):
        if is_first != is_last:
            return "nchw" if is_first else "nhwc"
    raise ArgumentError(f"{path} takes {port}; say which it is with layout='nchw' or 'nhwc'")


def as_normalisation(scale: Any, mean: Any, std: Any, port: Port) -> Normalisation | None:
    if scale is None and mean is None and std is None:
        return None
    if port.dtype.kind != "f":
        raise ArgumentError(f"scale, mean and std need an input of floats, and not {port.dtype}")
    scale = None if scale is None else as_number("scale", scale)
    means, stds = _per_channel("mean", mean, 0), _per_channel("std", std, 1)
    if scale == 0 or min(stds) <= 0:
        raise ArgumentError(f"scale and std must be positive, not {scale} and {std}")
    if len({len(means), len(stds)} - {1}) > 1:
        raise ArgumentError(f"mean has {len(means)} values, and std has {len(stds)}")
    return Normalisation(scale, means, stds)


def _constant(port: Port, value: Any) -> Constant:
    what = f"constants[{port.name!r}]"
    array = small_array(what, np.asarray(value) if np.isscalar(value) else value)
    if array.size == 1 and port.shape is not None and set(port.shape) <= {1, None}:
        array = array.reshape((1,) * len(port.shape))
    if not port.fits(array.shape):
        raise ArgumentError(f"{what} has shape {array.shape}, and the model takes {port}")
    with np.errstate(invalid="ignore", over="ignore"):
        held = array.real.astype(port.dtype)
    kept = np.isinf(held) == np.isinf(array) if port.dtype.kind == "f" else held == array
    if array.dtype.kind == "c" or not kept.all():
        raise ArgumentError(f"{what} has values that the input's {port.dtype} does not hold")
    return Constant(port, array.shape, held.tobytes())


def _per_channel(name: str, value: Any, default: float) -> tuple[float, ...]:
    value = default if value is None else value
    values = small_array(name, [value] if np.isscalar(value) else value).ravel()
    if not values.size or values.dtype.kind == "c" or not np.isfinite(values).all():
        raise ArgumentError(f"{name} must be a finite number, or one for each channel: {value!r}")
    return tuple(map(float, values))


def _port(path: str, kind: str, ports: Mapping[str, Port], name: Any) -> Port:
    if not isinstance(name, str) or name not in ports:
        raise ArgumentError(f"{path} has no {kind} {name!r}; it has {[*ports]}")
    if ports[name].dtype.hasobject:
        raise ModelError(f"the {kind} {name!r} of {path} is not a tensor of a NumPy number type")
    return ports[name]


def _as_mapping(name: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a mapping from names, not {type(value).__name__}")
    return value or {}
