"""Filters made of 1-D correlations: one after another, and sums of those."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from gpuarrays.graph import Stencil, apply_stencil
from gpuarrays.model import Block, Region
from gpuarrays.ndimage import banded
from gpuarrays.ndimage.arguments import (
    Output,
    averages,
    continues_in_range,
    output_dtype,
    real_dtype,
)
from gpuarrays.ndimage.line import Line
from gpuarrays.ndimage.plane import passes
from gpuarrays.pointwise import stored
from gpuarrays.runtime.arrays import cast, device_of, meta_for, module_of
from gpuarrays.runtime.kernel import Kernel

Term = Sequence[Line]
"""At most one line for each axis."""
Combine = Callable[[Iterable[Block]], Block]


def magnitude(terms: Iterable[Block]) -> Block:
    squares: Block = sum(term * term for term in terms)
    return module_of(squares).sqrt(squares)


def filter_lines(array: Any, terms: Sequence[Term], output: Output, combine: Any = None) -> Any:
    """Apply one term, or `combine` the results of several."""
    in_range = not combine and _is_mean(terms[0], array.dtype)
    dtype = output_dtype(array.dtype, output, in_range=in_range)
    terms = [_in_order(term) for term in terms] if array.dtype.kind in "biu" else terms
    job = _Job(terms or [[]], combine if terms else None, real_dtype(array.dtype, dtype), dtype)
    lines = [line for term in terms for line in term]
    wraps = {line.axis for line in lines if line.mode == "wrap"}
    if isinstance(array, da.Array) and wraps & {line.axis for line in lines if line.mode != "wrap"}:
        # No one window serves a term that wraps and another that does not.
        exact = np.result_type(array.dtype, job.real)
        results = (filter_lines(array, [term], exact) for term in terms)
        meta = meta_for(device_of(array._meta), array.ndim, dtype)
        return da.map_blocks(partial(_combined, combine, dtype), *results, meta=meta)
    depth = tuple(
        max((line.depth for line in lines if line.axis == axis), default=0)
        for axis in range(array.ndim)
    )
    size, fuses = job.bytes_per_value(array), not combine and bool(lines)
    stencil = Stencil(job, dtype, depth, size, tuple(sorted(wraps)), takes_formulas=fuses)
    return apply_stencil(stencil, array)


def _in_order(lines: Term) -> Term:
    """Lines share a kernel only in the order of their axes. A constant or a divisor fixes theirs.

    So do floats, whose differences are most accurate before they are smoothed.
    """
    fixed = any(line.divisor != 1 or (line.mode == "constant" and line.cval) for line in lines)
    return lines if fixed else sorted(lines, key=lambda line: line.axis)


def _is_mean(lines: Term, given: np.dtype[Any]) -> bool:
    """A line may leave its division to a later one, whose constant is then as much larger."""
    gain = 1.0
    for line in lines:
        positive = min(line.weights) >= 0 and max(line.weights) > 0
        if not positive or not continues_in_range(given, line.mode, line.cval / gain):
            return False
        gain *= math.fsum(line.weights) / line.divisor
    return averages(gain)


def _combined(combine: Combine, dtype: np.dtype[Any], *terms: Block) -> Block:
    return cast(combine(terms), dtype)


@dataclass(frozen=True)
class _Job:
    terms: Sequence[Term]
    combine: Combine | None
    real: np.dtype[Any]
    dtype: np.dtype[Any]

    def bytes_per_value(self, array: Any) -> int:
        plain = Kernel.stores(array.dtype) and Kernel.stores(self.dtype)
        if self.combine or not (
            plain and self.terms[0] and Kernel.takes(getattr(array, "_meta", array))
        ):
            real = np.result_type(array.dtype, self.real).itemsize
            return int(4 * real if self.combine else 2 * real + array.itemsize)
        # A kernel holds its input and its output. The first may have to store a view or a formula.
        between = [self.real] * (len(passes(self.terms[0], array.shape, self.real)) - 1)
        stages = itertools.pairwise([array.dtype, *between, self.dtype])
        return max(int(given.itemsize + made.itemsize) for given, made in stages)

    @np.errstate(invalid="ignore")
    def __call__(self, window: Block, place: Region) -> Block:
        if self.combine is None:
            return self._term(self.terms[0], window, place, self.dtype)
        exact = np.result_type(window.dtype, self.real)
        terms = (self._term(term, window, place, exact) for term in self.terms)
        return cast(self.combine(terms), self.dtype)

    def _term(self, lines: Term, block: Block, place: Region, dtype: np.dtype[Any]) -> Block:
        if block.dtype.kind == "c":
            out = module_of(block).empty(place.shape, dtype)
            for part in ("real", "imag"):
                own = [replace(line, cval=getattr(line.cval, part)) for line in lines]
                getattr(out, part)[...] = self._term(own, getattr(block, part), place, self.real)
            return out
        on_device = Kernel.takes(stored(block))
        if lines and not on_device and banded.suits(lines, block, place, self.real):
            return banded.correlate(lines, block, place, self.real, dtype)
        needed = place
        for line in lines:
            needed = needed.replace(line.axis, range(block.shape[line.axis]))
        block = block[needed.key]
        if not lines:
            return cast(block.copy(), dtype)
        *earlier, last = passes(lines, block.shape, self.real) if on_device else lines
        for one in earlier:
            block = one(block, place, self.real, self.real)
        return last(block, place, self.real, dtype)
