"""cuFFT along the last axis, unscaled, with plans that all threads share.

CuPy keeps up to 16 plans for each thread, each with a work area as large as its data. Here a few
plans serve the process, and lines go through them in batches, so their memory is bounded.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import finish, module_of
from gpuarrays.workers.target import block_size

_PLANS = 8
_BATCHES_PER_BLOCK = 2


def complex_to_complex(lines: Block, length: int, inverse: bool) -> Block:
    data = _fitted(lines, length, lines.dtype)
    return _execute("C2C", length, data, data, inverse)


def real_to_complex(lines: Block, length: int, real: np.dtype[Any]) -> Block:
    out = module_of(lines).empty((*lines.shape[:-1], length // 2 + 1), _complex(real))
    # cuFFT needs real lines aligned as complex numbers are.
    ready = lines.flags.c_contiguous and lines.data.ptr % out.itemsize == 0
    if not (ready and lines.dtype == real and lines.shape[-1] == length):
        lines = _fitted(lines, length, real)
    return _execute("R2C", length, lines, out)


def complex_to_real(lines: Block, length: int, real: np.dtype[Any]) -> Block:
    data = _fitted(lines, length // 2 + 1, _complex(real))  # Always a copy: cuFFT destroys it.
    # NumPy ignores these parts, which symmetry says are 0. With them, cuFFT's result is undefined.
    data.imag[..., 0] = 0
    if length % 2 == 0:
        data.imag[..., -1] = 0
    return _execute("C2R", length, data, module_of(lines).empty((*lines.shape[:-1], length), real))


def real_transforms(like: Block, axes: tuple[int, ...]) -> Sequence[Callable[..., Block]]:
    """`rfftn` and `irfftn` along the last axes, for one task that repeats them many times.

    They have plans of their own, which transpose nothing. Each takes as much memory as `like`.
    """
    from cupyx.scipy import fft

    lengths = like.shape[axes[0] :]
    half = module_of(like).empty((*like.shape[:-1], lengths[-1] // 2 + 1), _complex(like.dtype))
    return [
        partial(function, s=lengths, axes=axes, plan=fft.get_fft_plan(given, lengths, axes, kind))
        for function, given, kind in ((fft.rfftn, like, "R2C"), (fft.irfftn, half, "C2R"))
    ]


def _complex(real: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(real, np.complex64)


def _fitted(lines: Block, length: int, dtype: np.dtype[Any]) -> Block:
    """A contiguous copy, cut or padded with zeros to `length`."""
    xp, held = module_of(lines), min(length, lines.shape[-1])
    fitted = (xp.empty if held == length else xp.zeros)((*lines.shape[:-1], length), dtype)
    fitted[..., :held] = lines[..., :held]
    return fitted


def _execute(kind: str, length: int, data: Block, out: Block, inverse: bool = False) -> Block:
    from cupy.cuda import cufft, runtime

    # cuFFT fails on a thread that has no context yet, as a new one with a cached plan has not.
    runtime.setDevice(runtime.getDevice())
    if np.finfo(out.dtype).bits == 64:
        kind = kind.replace("C", "Z").replace("R", "D")
    rows, results = (array.reshape(-1, array.shape[-1]) for array in (data, out))
    # An even number of lines keeps each batch aligned.
    pairs = block_size("cuda") // _BATCHES_PER_BLOCK // (2 * results[0].nbytes)
    batch = 2 * max(1, pairs)
    direction = cufft.CUFFT_INVERSE if inverse else cufft.CUFFT_FORWARD
    with _one_at_a_time():
        for start in range(0, len(rows), batch):
            part = rows[start : start + batch]
            plan = _plan(getattr(cufft, f"CUFFT_{kind}"), length, len(part), out.device.id)
            plan.fft(part, results[start : start + batch], direction)
        return finish(out)


@per_process()
def _one_at_a_time() -> threading.Lock:
    """A plan's work area serves one transform, until that has finished."""
    return threading.Lock()


@per_process(maxsize=_PLANS)
def _plan(kind: int, length: int, batch: int, gpu: int) -> Any:
    from cupy.cuda import cufft

    return cufft.Plan1d(length, kind, batch)
