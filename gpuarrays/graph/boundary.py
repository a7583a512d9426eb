"""How an array continues beyond its edges: SciPy's boundary modes."""

import math
from collections.abc import Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_scalar
from gpuarrays.model import Block, Region, along
from gpuarrays.runtime.arrays import integer_range, module_of
from gpuarrays.runtime.kernel import THREADS, Kernel

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
_SYNONYMS = {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}
_SOURCE = Path(__file__).with_name("boundary.cu")
_MOST_AXES, _BYTES_PER_THREAD = 6, 16


def as_mode(mode: Any) -> str:
    if not isinstance(mode, str):
        raise ArgumentError(f"mode must be one name here, such as 'reflect', not {mode!r}")
    return _SYNONYMS.get(choice("mode", mode, (*MODES, *_SYNONYMS)), mode)


def as_cval(cval: Any, dtype: np.dtype[Any]) -> Any:
    """The constant mode's value, as a Python number that suits an array of `dtype`."""
    cval = as_scalar(cval)
    if not isinstance(cval, Number) or (isinstance(cval, complex) and dtype.kind != "c"):
        raise ArgumentError(f"cval must be a number that can continue {dtype}, not {cval!r}")
    return cval


def holds(dtype: np.dtype[Any], value: float) -> bool:
    if dtype.kind in "fc":
        return True
    low, high = integer_range(dtype)
    return low <= value <= high and value == int(value)


def surround(
    block: Block, place: Region, depth: Sequence[int], modes: Sequence[str], cval: Any
) -> Block:
    """A place in a block with a margin, continued where the block ends. A view if it does not."""
    xp = module_of(block)
    for axis, (span, reach, mode) in enumerate(zip(place, depth, modes, strict=True)):
        start, stop, length = span.start - reach, span.stop + reach, block.shape[axis]
        before, after = np.arange(start, min(stop, 0)), np.arange(max(start, length), stop)
        parts = [block[along(axis, slice(max(start, 0), max(stop, 0)))]]
        for at, outside in ((0, before), (2, after)):
            if outside.size and mode == "constant":
                shape = (*block.shape[:axis], outside.size, *block.shape[axis + 1 :])
                parts.insert(at, xp.full(shape, cval, block.dtype))
            elif outside.size:
                parts.insert(at, block.take(xp.asarray(continued(outside, length, mode)), axis))
        block = xp.concatenate(parts, axis) if len(parts) > 1 else parts[0]
    return block


def copy_box(
    block: Block, box: Region, mode: str = "nearest", cval: Any = 0, out: Block = None
) -> Block:
    """A contiguous copy of a box of real numbers, which may stick out of the block.

    The GPU makes it in one pass. `out` is the start of an allocation.
    """
    out = module_of(block).empty(box.shape, block.dtype) if out is None else out
    if not Kernel.takes(block) or block.ndim > _MOST_AXES:
        out[...] = surround(block, box, [0] * block.ndim, [mode] * block.ndim, cval)
        return out
    size = block.itemsize
    axes = [
        (span.start, len(span), length, stride // size)
        for span, length, stride in zip(box, block.shape, block.strides, strict=True)
    ][::-1]
    inner = 1  # Whole axes at the end, such as the colours, are part of a row.
    for start, count, length, stride in axes:
        if stride != inner * axes[0][3]:
            break
        row = (count * inner, max(0, -start) * inner, min(count, length - start) * inner)
        if (start, count) != (0, length):
            break
        inner *= count
    constant = np.array(cval if mode == "constant" else 0, block.dtype).view(f"i{size}")
    Kernel(_SOURCE, "copy_box", (np.dtype(f"u{size}"),))(
        (math.ceil(out.nbytes / (THREADS * _BYTES_PER_THREAD)),),
        *(block, out, out.size, MODES.index(mode), int(constant), *row, len(axes)),
        *sum(axes, ()),
        *(0,) * 4 * (_MOST_AXES - len(axes)),
    )
    return out


def continued(positions: NDArray[np.intp], length: int, mode: str) -> NDArray[np.intp]:
    if mode == "wrap":
        return positions % length
    if mode == "nearest" or length == 1:
        return positions.clip(0, length - 1)
    repeats_edge = mode == "reflect"
    period = 2 * length - (0 if repeats_edge else 2)
    return np.minimum(positions % period, period - positions % period - repeats_edge)
