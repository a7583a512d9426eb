"""A 1-D transform of every line of one block, on either device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gpuarrays.fft import cufft
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import device_of, module_of

Norm = Literal["backward", "ortho", "forward"] | None


def real_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """The precision in which NumPy transforms these."""
    inexact = (dtype if dtype.kind in "fc" else np.float64 for dtype in dtypes)
    real: np.dtype[Any] = np.finfo(np.result_type(*inexact, np.float32)).dtype
    return real


@dataclass(frozen=True)
class Pass:
    kind: str
    """The name of a 1-D function in `numpy.fft`."""
    axis: int
    length: int
    norm: Norm = None

    @property
    def gives_real(self) -> bool:
        return self.kind in ("irfft", "hfft")

    @property
    def is_complex(self) -> bool:
        """Such passes can run in any order."""
        return self.kind in ("fft", "ifft")

    def shape_after(self, shape: Sequence[int]) -> tuple[int, ...]:
        length = self.length // 2 + 1 if self.kind in ("rfft", "ihfft") else self.length
        return (*shape[: self.axis], length, *shape[self.axis + 1 :])

    def dtype_after(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return np.result_type(real_dtype(dtype), np.float32 if self.gives_real else np.complex64)

    def __call__(self, block: Block) -> Block:
        if not block.size:
            zeros = module_of(block).zeros
            return zeros(self.shape_after(block.shape), self.dtype_after(block.dtype))
        if device_of(block) == "cuda":
            return self._on_device(block.swapaxes(self.axis, -1)).swapaxes(self.axis, -1)
        from scipy import fft

        return getattr(fft, self.kind)(block, self.length, self.axis, self.norm)

    def _on_device(self, lines: Block) -> Block:
        """cuFFT has three unscaled transforms. Conjugates and symmetry give the others."""
        real, length = real_dtype(lines.dtype), self.length
        inverse = self.kind.startswith("i")
        if self.gives_real:
            result = cufft.complex_to_real(lines if inverse else lines.conj(), length, real)
        elif lines.dtype.kind == "c":
            result = cufft.complex_to_complex(lines, length, inverse)
        else:
            result = cufft.real_to_complex(lines, length, real)
            if self.is_complex:
                mirrored = result[..., (length - 1) // 2 : 0 : -1].conj()
                result = module_of(lines).concatenate([result, mirrored], axis=-1)
            if inverse:
                result.imag *= -1
        if self.norm == "ortho":
            result *= length**-0.5
        elif inverse != (self.norm == "forward"):
            result *= 1 / length
        return result


def run_passes(passes: Sequence[Pass], block: Block) -> Block:
    for step in passes:
        block = step(block)
    return block
