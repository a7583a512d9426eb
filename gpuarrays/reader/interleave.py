"""Copies pixels into the order of axes that a user asked for."""

import math
from pathlib import Path

import numpy as np

from gpuarrays.model import Block
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.runtime.kernel import THREADS, Kernel

_SOURCE = Path(__file__).with_name("interleave.cu")
_BYTES_PER_PART = 16 * THREADS
"""What one thread block takes of each plane."""


def copy_into(out: Block, view: Block) -> None:
    """`out` is contiguous. A general copy is several times slower at interleaving a few planes."""
    samples, size = view.shape[-1], view.itemsize
    planar = (n for n in range(view.ndim - 1) if np.moveaxis(view, -1, n).flags.c_contiguous)
    if not 1 < samples <= MOST_SAMPLES or size > 8 or (axis := next(planar, None)) is None:
        out[...] = view
    elif Kernel.takes(view):
        images, pixels = math.prod(view.shape[:axis]), math.prod(view.shape[axis:-1])
        parts = math.ceil(pixels * size / _BYTES_PER_PART)
        kernel = Kernel(_SOURCE, "interleave", (np.dtype(f"u{size}"),))
        kernel((images * parts,), view, out, samples, pixels, parts)
    else:
        for sample in range(samples):
            out[..., sample] = view[..., sample]
