"""Splits a formula for a kernel that reads a contiguous array, and loads each value a few times."""

from typing import Any

import numpy as np

from gpuarrays.model import Block
from gpuarrays.pointwise.code import Code
from gpuarrays.pointwise.formula import Formula, evaluated
from gpuarrays.pointwise.terms import Term, astype, steps_of
from gpuarrays.runtime.arrays import as_computable, module_of

_CHEAP = {"input", "constant", "astype", "add", "subtract", "multiply", "negative"}
_MOST_STEPS = 12
"""More steps, or others, take longer to repeat than to store. That is so even of a division."""


def as_unary(block: Block | Formula, real: np.dtype[Any]) -> tuple[Block, Code]:
    """An array, and the code for ``unary.cuh`` that makes the block's values of it, as `real`."""
    steps = [*steps_of(block.parts)] if isinstance(block, Formula) and block.axis is None else []
    inputs = [term.value for term in steps if term.name == "input"]
    is_cheap = len(steps) <= _MOST_STEPS and all(term.name in _CHEAP for term in steps)
    if is_cheap and len(inputs) == 1 and inputs[0].flags.c_contiguous:
        array, last = as_computable(inputs[0]), steps[-1]
    else:
        array = as_computable(evaluated(block))
        array = module_of(array).ascontiguousarray(array)
        last = Term("input", array.dtype, value=array)
    return array, Code([astype(last, real)], array.shape)
