"""Changes the size of images by averaging over areas, or by taking the nearest value."""

import math
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import cast, module_of
from gpuarrays.runtime.kernel import Kernel

_SOURCE = Path(__file__).with_suffix(".cu")


class Taps(NamedTuple):
    """The pixels that make each result along an axis, as two arrays of (taps, results)."""

    indices: NDArray[np.int64]
    weights: NDArray[np.float64]

    @classmethod
    def between(cls, low: NDArray[np.float64], high: NDArray[np.float64]) -> Self:
        """For the mean over each span. A pixel counts by its share of the span."""
        pixels = np.floor(low) + np.arange((np.ceil(high) - np.floor(low)).max())[:, None]
        shares = (np.minimum(pixels + 1, high) - np.maximum(pixels, low)).clip(0) / (high - low)
        # A spare tap repeats the span's first pixel, so that a NaN next door stays next door.
        return cls(np.where(shares > 0, pixels, pixels[0]).astype(np.int64), shares)

    @classmethod
    def resizing(cls, old: int, new: int) -> Self:
        """A span is at least a pixel wide, which makes enlarging a linear interpolation."""
        edges, wider = np.arange(new + 1) * old / new, max(0, 1 - old / new) / 2
        return cls.between((edges[:-1] - wider).clip(0), (edges[1:] + wider).clip(0, old))

    def apply(self, block: Block, axis: int) -> Block:
        xp = module_of(block)
        weights = xp.asarray(self.weights, np.result_type(block.dtype, np.float32))
        weights = weights.reshape(*weights.shape, *(1,) * (block.ndim - axis - 1))
        taps = zip(xp.asarray(self.indices), weights, strict=True)
        return sum(block.take(index, axis) * weight for index, weight in taps)


def resize(images: Block, out: Block, y: int, x: int) -> None:
    """Fill `out` with images that differ from it along two axes. Both arrays are contiguous."""
    down, across = (Taps.resizing(images.shape[axis], out.shape[axis]) for axis in (y, x))
    xp = module_of(out)
    if Kernel.takes(out) and Kernel.stores(out.dtype) and x == y + 1:
        real = np.result_type(out.dtype, np.float32)
        tables = [
            field
            for indices, weights in (down, across)
            for field in (xp.asarray(indices), xp.asarray(weights, real), *indices.shape)
        ]
        fields = (images, *images.shape[y : x + 1], math.prod(out.shape[x + 1 :]), *tables, out)
        Kernel(_SOURCE, "resize", (out.dtype, real))((math.prod(out.shape[:x]),), *fields)
        return

    def one(n: int) -> None:
        out[n] = cast(across.apply(down.apply(images[n], y - 1), x - 1), out.dtype)

    list((map_on_all_cores if xp is np else map)(one, range(len(out))))


def nearest(old: int, new: int, results: range) -> NDArray[np.int64]:
    """Along an axis that goes from `old` to `new` pixels, the one under each result's centre."""
    return (2 * np.arange(results.start, results.stop) + 1) * old // (2 * new)


def pick_nearest(images: Block, out: Block, y: int, x: int) -> None:
    """As `resize`, with no value that the images lack."""
    for axis in (y, x):
        picks = nearest(images.shape[axis], out.shape[axis], range(out.shape[axis]))
        images = images.take(module_of(images).asarray(picks), axis)
    out[...] = images
