"""Correlation along two neighbouring axes of one block on the GPU, with no array in between."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuarrays.model import Block, Region, even_step
from gpuarrays.ndimage.line import Line
from gpuarrays.pointwise.unary import as_unary
from gpuarrays.runtime.arrays import cast, module_of
from gpuarrays.runtime.kernel import THREADS, Kernel, struct_of, word_of

_SOURCE = Path(__file__).with_name("plane.cu")
_RUN_BYTES, _VECTOR_BYTES, _ROW, _GROUPS = 64, 16, 496, 56
"""As in ``plane.cu``. That many groups hold any weights within the limits below."""
_MOST_ROWS = {4: 192, 8: 64}
"""That a strip reads, by the size of the real type: ``SOURCES``, or as many as doubles gain by."""
_NARROWEST_STEP = 176
"""In values. With less room beside the weights' reach, two kernels are faster."""
_LONGEST_AXIS = 1 << 27
"""The kernel counts rows, and the bytes in a row, in 32 bits."""
_BLOCKS = 8192
"""Enough thread blocks for the last of them not to keep a large GPU waiting."""
_SHARE = 8
"""A thread block goes about this many times as far as the weights reach, to repay its start."""


@dataclass(frozen=True)
class Plane:
    y: Line
    x: Line

    def suits(self, shape: Sequence[int], real: np.dtype[Any]) -> bool:
        """If it suits an array, it suits every block of it."""
        y, x, run = self.y, self.x, _RUN_BYTES // real.itemsize
        channels = math.prod(shape[x.axis + 1 :])
        room = _ROW - channels * (len(x.weights) - 1 + _VECTOR_BYTES // real.itemsize)
        return (
            (y.axis, y.divisor) == (x.axis - 1, 1)
            and room >= max(_NARROWEST_STEP, run * channels)
            and len(y.weights) + run - 1 <= _MOST_ROWS[real.itemsize]
            and max(shape[y.axis], shape[x.axis] * channels) <= _LONGEST_AXIS
        )

    def __call__(
        self, block: Block, place: Region, real: np.dtype[Any], dtype: np.dtype[Any]
    ) -> Block:
        """The same as one line after the other. The block may be a formula."""
        (block, code), axis, taps = as_unary(block, real), self.y.axis, len(self.x.weights)
        xp, stored = module_of(block), dtype if Kernel.stores(dtype) else real
        leading, trailing = block.shape[:axis], block.shape[axis + 2 :]
        (height, width), (rows, columns) = (
            block.shape[axis : axis + 2],
            place.spans[axis : axis + 2],
        )
        planes, channels, run = math.prod(leading), math.prod(trailing), _RUN_BYTES // real.itemsize
        line, step = _tiling(channels, taps, real)
        strips, steps = math.ceil(len(rows) / run), math.ceil(len(columns) / step)
        wanted = max(math.ceil(_SHARE * taps / step), planes * strips * steps // _BLOCKS)
        stretch = step * even_step(steps, wanted)
        stretches = math.ceil(len(columns) / stretch)

        out = xp.empty((*leading, len(rows), len(columns), *trailing), stored)
        down, across = self.y.grouped(run, real), self.x.grouped(run, real)
        fields = (
            *(block, out, channels, (1 << 16) // channels + 1),
            *(width * channels * block.itemsize, len(columns) * channels * out.itemsize),
            *(line, step, stretch, strips, stretches, len(down)),
            *self.y.fields(height, rows),
            *self.x.fields(width, columns),
            word_of(self.x.divisor),
            0,
        )
        weights = (down.tobytes() + across.tobytes()).ljust(_GROUPS * down[0].nbytes, b"\0")
        job = struct_of(fields).tobytes() + weights + struct_of(code.constants).tobytes()
        job += bytes(-len(job) % _VECTOR_BYTES)
        kernel = code.kernel(_SOURCE, "correlate_plane", block.dtype, real, stored)
        kernel.launch((planes * strips * stretches,), np.frombuffer(job, f"V{len(job)}"))
        return cast(out, dtype)


def passes(lines: Sequence[Line], shape: Sequence[int], real: np.dtype[Any]) -> list[Line | Plane]:
    """The kernels to launch. No block of an array needs more of them than the whole would."""
    if len(lines) < 2:
        return [*lines]
    if (plane := Plane(*lines[-2:])).suits(shape, real):
        return [*passes(lines[:-2], shape, real), plane]
    return [*passes(lines[:-1], shape, real), lines[-1]]


@functools.lru_cache(256)
def _tiling(channels: int, taps: int, real: np.dtype[Any]) -> tuple[int, int]:
    """``line`` and ``step`` in ``plane.cu``. The step is the one that idles the fewest threads."""
    run, vector = _RUN_BYTES // real.itemsize, _VECTOR_BYTES // real.itemsize
    line = (_ROW + vector) // channels // vector * vector
    steps = reversed(range(run, line - (taps - 1) + 1, run))
    return line, min(steps, key=lambda step: -step * channels % THREADS / step)
