"""Correlation along one axis of one block.

CuPy's own compiles a kernel for each length of weights, axis and mode, which takes seconds.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuarrays.graph.boundary import MODES
from gpuarrays.model import Block, along
from gpuarrays.runtime.arrays import as_computable, cast, module_of
from gpuarrays.runtime.kernel import THREADS, Kernel

_RUN = 8
_SOURCE = Path(__file__).with_name("line.cu")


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
        self, block: Block, span: range, real: np.dtype[Any], dtype: np.dtype[Any]
    ) -> Block:
        """The results for a span of the axis, computed in `real` and returned as `dtype`."""
        block = as_computable(block)
        if Kernel.takes(block):
            stored = dtype if Kernel.stores(dtype) else real
            return cast(self._on_device(block, span, real, stored), dtype)
        from scipy.ndimage import correlate1d

        arguments = (self.weights, self.axis, real, self.mode, self.cval.real, self.origin)
        result = correlate1d(block, *arguments)
        if self.divisor != 1:
            result /= self.divisor
        return cast(result[along(self.axis, slice(span.start, span.stop))], dtype)

    def _on_device(
        self, block: Block, span: range, real: np.dtype[Any], dtype: np.dtype[Any]
    ) -> Block:
        xp = module_of(block)
        leading, trailing = block.shape[: self.axis], block.shape[self.axis + 1 :]
        outer, inner = math.prod(leading), math.prod(trailing)
        out = xp.empty((*leading, len(span), *trailing), dtype)
        Kernel(_SOURCE, "correlate_line", (block.dtype, real, dtype))(
            (math.ceil(outer * math.ceil(len(span) / _RUN) * inner / THREADS),),
            xp.ascontiguousarray(block),
            out,
            *(outer, block.shape[self.axis], len(span), inner),
            span.start - self.before,
            xp.asarray([*self.weights, self.cval.real, self.divisor], real),
            len(self.weights),
            MODES.index(self.mode),
        )
        return out
