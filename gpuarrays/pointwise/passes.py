"""The two passes over a formula's inputs: to store its values, and to reduce them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuarrays.model import Block
from gpuarrays.pointwise.code import Code
from gpuarrays.pointwise.terms import Term
from gpuarrays.runtime.arrays import computable, integer_range, module_of
from gpuarrays.runtime.kernel import THREADS

_EVALUATE, _REDUCE = (Path(__file__).with_name(name) for name in ("evaluate.cu", "reduce.cu"))
_THREAD_BLOCKS = 4096
"""Enough to fill any GPU."""
_FEWEST_VALUES, _MOST_UNSHARED = 8, 256
"""For each thread. Sharing a result among thread blocks costs another launch."""


def evaluate(parts: Sequence[Term], outputs: Sequence[Block]) -> None:
    code, size = Code(parts, outputs[0].shape, outputs=outputs), outputs[0].size
    grid = (math.ceil(size / code.batch / THREADS),)
    code.kernel(_EVALUATE, "evaluate", code.dtype)(grid, *code.fields, size)


def reduce(
    ufunc: np.ufunc,
    parts: Sequence[Term],
    shape: Sequence[int],
    kept: Sequence[int],
    dtype: np.dtype[Any],
    *,
    joins_parts: bool,
) -> Block:
    """The result has the `kept` axes, and then one for the parts unless it joins them."""
    given = parts[0].dtype
    code = Code(parts, shape, kept, last_constant=_initial(ufunc, given))
    results, length = (math.prod(a.length for a in axes) for axes in (code.outer, code.inner))
    lanes_adjoin = code.outer[-1].pitch < code.inner[-1].pitch
    abreast = min(THREADS, code.outer[-1].length) if lanes_adjoin else 1
    depth = min(THREADS // abreast, 1 << (length // _FEWEST_VALUES // 2).bit_length())
    lanes = THREADS // depth
    across = math.ceil(results / lanes)
    shares = min(math.ceil(_THREAD_BLOCKS / across), math.ceil(length / depth / _MOST_UNSHARED))

    real = np.dtype({"f": "f8", "i": "i8"}.get(given.kind, "u8")) if ufunc is np.add else given
    is_last = shares == 1 and not (joins_parts and len(parts) > 1)
    lengths = [shape[axis] for axis in kept]
    out = module_of(code.arrays[0]).empty(
        (shares, *lengths, len(parts)), dtype if is_last else real
    )
    types = code.dtype, computable(real), computable(out.dtype)
    code.kernel(_REDUCE, "reduce", *types, COMBINE=ufunc.__name__)(
        (across, shares), *code.fields, out, results, length, lanes, depth, int(lanes_adjoin)
    )
    if is_last:
        return out[0, ..., 0] if joins_parts else out[0]
    rest = range(1, out.ndim - joins_parts)
    return reduce(ufunc, [Term("input", real, value=out)], out.shape, rest, dtype, joins_parts=True)


def _initial(ufunc: np.ufunc, dtype: np.dtype[Any]) -> float:
    if ufunc is np.add:
        return 0
    if dtype.kind == "f":
        return {"minimum": math.inf, "maximum": -math.inf}.get(ufunc.__name__, math.nan)
    return integer_range(dtype)[ufunc in (np.minimum, np.fmin)]
