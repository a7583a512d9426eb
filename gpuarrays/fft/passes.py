"""A transform as 1-D passes, before each of which the blocks are made whole along its axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import dask.array as da
import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import as_array, as_axes
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import device_of, finish, meta_for
from gpuarrays.runtime.memory import block_size, reserve
from gpuarrays.runtime.settings import choice

Norm = Literal["backward", "ortho", "forward"] | None

_WORKING_COPIES = 3
"""The input made contiguous, cuFFT's work area, and the result."""


@dataclass(frozen=True)
class _Pass:
    kind: str
    """The name of a 1-D function in `numpy.fft`."""
    axis: int
    length: int
    norm: Norm
    real: np.dtype[Any]
    """The precision of the whole transform."""

    @property
    def complex(self) -> np.dtype[Any]:
        return np.result_type(self.real, np.complex64)

    def __call__(self, block: Block) -> Block:
        device = device_of(block)
        if device == "cuda":
            from cupy import fft
        else:
            from scipy import fft
        with reserve(device, _WORKING_COPIES * block.size * self.complex.itemsize):
            block = block.astype(self.real if self.kind == "rfft" else self.complex, copy=False)
            return finish(getattr(fft, self.kind)(block, self.length, self.axis, self.norm))

    def lazily(self, array: da.Array) -> da.Array:
        chunks = list(array.chunks)
        chunks[self.axis] = (self.length // 2 + 1 if self.kind == "rfft" else self.length,)
        dtype = self.real if self.kind == "irfft" else self.complex
        meta = meta_for(device_of(array._meta), array.ndim, dtype)
        result: da.Array = array.map_blocks(self, chunks=tuple(chunks), meta=meta, token=self.kind)
        return result


def transform(
    a: Any, s: Sequence[int] | None, axes: Sequence[int], norm: Norm, *, last: str, others: str
) -> Any:
    """Apply the 1-D transform `last` to the last of `axes`, and `others` to the rest."""
    array = as_array(a)
    passes = _plan(array, s, as_axes(axes, array.ndim), norm, last, others)
    for step in passes:
        if isinstance(array, da.Array):
            array = step.lazily(_whole_along(array, step, [other.axis for other in passes]))
        else:
            array = step(array)
    return array


def _plan(
    array: Any, s: Sequence[int] | None, axes: tuple[int, ...], norm: Norm, last: str, others: str
) -> list[_Pass]:
    choice("norm", norm, (None, "backward", "ortho", "forward"))
    if last == "rfft" and array.dtype.kind == "c":
        raise ArgumentError(f"a real transform cannot take {array.dtype}; use fft2")
    if not axes or (s is not None and np.shape(s) != (len(axes),)):
        raise ArgumentError(f"s={s!r} must have one length for each of axes={axes}")
    lengths = [array.shape[axis] for axis in axes]
    if s is not None:
        lengths = [whole if given == -1 else given for whole, given in zip(lengths, s, strict=True)]
    elif last == "irfft":
        lengths[-1] = 2 * (lengths[-1] - 1)
    if not all(isinstance(length, Integral) and int(length) > 0 for length in lengths):
        raise ArgumentError(f"a transform needs lengths of at least 1, not {lengths}")

    inexact = array.dtype if array.dtype.kind in "fc" else np.float64
    real = np.finfo(np.result_type(inexact, np.float32)).dtype
    kinds = [others] * (len(axes) - 1) + [last]
    passes = [_Pass(*step, norm, real) for step in zip(kinds, axes, lengths, strict=True)]
    # The real pass comes first on the way in, and last on the way out.
    return passes if last == "irfft" else passes[::-1]


def _whole_along(array: da.Array, step: _Pass, axes: list[int]) -> da.Array:
    """One chunk along the pass's axis: along all `axes` if that fits, to save an exchange."""
    values = block_size(device_of(array._meta)) // step.real.itemsize
    if math.prod(array.shape[axis] for axis in axes) > values:
        axes = [step.axis]
    if all(array.numblocks[axis] == 1 for axis in axes):
        return array
    chunks = {axis: -1 if axis in axes else "auto" for axis in range(array.ndim)}
    limit = values * array.dtype.itemsize
    whole: da.Array = array.rechunk(chunks, block_size_limit=limit, method="tasks")
    return whole
