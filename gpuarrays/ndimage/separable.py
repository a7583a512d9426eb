"""Filters that are one 1-D correlation after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Stencil, apply_stencil
from gpuarrays.model import Block
from gpuarrays.ndimage import correlate
from gpuarrays.runtime.arrays import cast, device_of
from gpuarrays.runtime.settings import choice

_MODES = {mode: mode for mode in correlate.MODES} | {
    "grid-mirror": "reflect",
    "grid-constant": "constant",
    "grid-wrap": "wrap",
}


@dataclass(frozen=True)
class Pass:
    axis: int
    weights: tuple[float, ...]
    """An odd number of them, centred."""
    mode: str


def boundary_mode(mode: str) -> str:
    return _MODES[choice("mode", mode, tuple(_MODES))]


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    """Repeat a single value, as SciPy does, or check the length of a sequence."""
    value = value.tolist() if hasattr(value, "tolist") else value
    values = [value] * count if isinstance(value, str) or not np.iterable(value) else list(value)
    if len(values) != count:
        raise ArgumentError(f"{name} has {len(values)} values for {count} axes")
    return values


def correlate_axes(
    array: Any, passes: Sequence[Pass], output: DTypeLike | None, cval: float
) -> Any:
    if not array.ndim:
        raise ArgumentError("a filter needs an array of at least one dimension")
    dtype = _output_dtype(array.dtype, output)
    # An integer result is rounded once, from double precision, so that devices agree on it.
    working = np.result_type(array.dtype, dtype, np.float32 if dtype.kind in "fc" else np.float64)
    depth, wraps = [0] * array.ndim, [False] * array.ndim
    for step in passes:
        depth[step.axis], wraps[step.axis] = len(step.weights) // 2, step.mode == "wrap"
    function = partial(_correlate, tuple(passes), float(cval), working, dtype)
    stencil = Stencil(function, dtype, tuple(depth), tuple(wraps), 2 * working.itemsize)
    return apply_stencil(stencil, array)


def _output_dtype(given: np.dtype[Any], output: DTypeLike | None) -> np.dtype[Any]:
    if hasattr(output, "shape") and not isinstance(output, type | np.dtype):
        raise ArgumentError("output must be a dtype; filters do not write into an existing array")
    try:
        dtype = (given if output is None else np.dtype(output)).newbyteorder("=")
    except TypeError as error:
        raise ArgumentError(f"output must be a dtype: {error}") from None
    if given.char in "gG" or dtype.char in "gG":
        raise ArgumentError("input and output can be of double precision at most")
    if dtype.kind not in ("c" if given.kind == "c" else "biufc"):
        raise ArgumentError(f"an output of {dtype} cannot hold filtered {given}")
    return dtype


def _correlate(
    passes: Sequence[Pass], cval: float, working: np.dtype[Any], dtype: np.dtype[Any], block: Block
) -> Block:
    from scipy import ndimage

    correlate1d = (correlate if device_of(block) == "cuda" else ndimage).correlate1d
    block = block.astype(working, order="C", copy=not passes)
    for step in passes:
        block = correlate1d(block, step.weights, step.axis, mode=step.mode, cval=cval)
    return cast(block, dtype)
