"""Correlation along one axis of one block.

CuPy's own compiles a kernel for each length of weights, axis and mode, which takes seconds.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.graph.boundary import MODES
from gpuarrays.model import Block, Region, along
from gpuarrays.pointwise import evaluated
from gpuarrays.runtime.arrays import as_computable, cast, module_of
from gpuarrays.runtime.kernel import THREADS, Kernel, word_of

_RUNS = {4: 17, 8: 11}
"""``RUN`` in ``line.cuh``, by the size of the real type."""
_HALO_SLOTS = 7
"""``SLOTS - RUN`` in ``row.cu``."""
_SHORTEST_ROW = 2 * THREADS
"""A row takes at least a whole block of threads."""
_LINE, _ROW = (Path(__file__).with_name(name) for name in ("line.cu", "row.cu"))


@dataclass(frozen=True)
class Line:
    axis: int
    weights: tuple[float, ...]
    mode: str
    cval: complex
    origin: int = 0
    divisor: int = 1
    """Dividing afterwards keeps a mean of integers exact, so that its ties round to even."""

    @property
    def before(self) -> int:
        """How many weights lie before the pixel."""
        return len(self.weights) // 2 + self.origin

    @property
    def depth(self) -> int:
        return max(self.before, len(self.weights) - 1 - self.before)

    def __call__(
        self, block: Block, place: Region, real: np.dtype[Any], dtype: np.dtype[Any]
    ) -> Block:
        """The results for the place's span on the axis, computed in `real`, as `dtype`."""
        block, span = as_computable(evaluated(block)), place.spans[self.axis]
        if Kernel.takes(block):
            stored = dtype if Kernel.stores(dtype) else real
            return cast(self._on_device(block, span, real, stored), dtype)
        from scipy.ndimage import correlate1d

        arguments = (self.weights, self.axis, real, self.mode, self.cval.real, self.origin)
        result = correlate1d(block, *arguments)
        if self.divisor != 1:
            result /= self.divisor
        return cast(result[along(self.axis, slice(span.start, span.stop))], dtype)

    def grouped(self, group: int, real: np.dtype[Any]) -> NDArray[Any]:
        """The weights as ``Weights`` in ``correlate.cuh``."""
        padding = (0,) * (-(len(self.weights) - 1) % group)
        return np.array((0,) * (group - 1) + self.weights + padding, real).reshape(-1, group)

    def fields(self, length: int, span: range) -> tuple[int, ...]:
        """Those of ``Axis`` in ``correlate.cuh``."""
        place = (length, len(span), span.start - self.before)
        return (*place, len(self.weights), MODES.index(self.mode), word_of(self.cval.real))

    def _on_device(
        self, block: Block, span: range, real: np.dtype[Any], dtype: np.dtype[Any]
    ) -> Block:
        xp = module_of(block)
        leading, trailing = block.shape[: self.axis], block.shape[self.axis + 1 :]
        outer, inner = math.prod(leading), math.prod(trailing)
        count, taps, run = len(span), len(self.weights), _RUNS[real.itemsize]
        if _suits_rows(count, inner, taps, run):
            kernel = Kernel(_ROW, "correlate_row", (block.dtype, real, dtype))
            pieces = math.ceil(count * inner / (THREADS * run - (inner - 1) * (run - 1)))
            blocks = outer * pieces
        else:
            kernel = Kernel(_LINE, "correlate_line", (block.dtype, real, dtype))
            pieces = math.ceil(count / run)
            blocks = math.ceil(outer * pieces * inner / THREADS)
        out = xp.empty((*leading, count, *trailing), dtype)
        kernel(
            (blocks,),
            *(xp.ascontiguousarray(block), out, xp.asarray(self.grouped(run - 1, real))),
            *(outer, inner, pieces),
            *self.fields(block.shape[self.axis], span),
            word_of(self.divisor),
        )
        return out


def _suits_rows(count: int, inner: int, taps: int, run: int) -> bool:
    """Whether ``row.cu`` can do the work in its shared memory, and gains by it."""
    last_read = (THREADS - 1) * run + (taps + run - 2) * inner
    fits = inner < run and last_read < THREADS * (run + _HALO_SLOTS)
    return fits and count * inner >= _SHORTEST_ROW
