"""Where the windows of an image lie, and which of them a mask keeps."""

import math
import zlib
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError


@dataclass(frozen=True)
class Line:
    """The windows along one axis of an image."""

    length: int
    """The image's."""
    size: int
    stride: int
    count: int
    first: int = 0
    """Where window 0 starts."""

    def start(self, index: Any) -> Any:
        return self.first + index * self.stride

    def under(self, windows: range) -> range:
        """The pixels of some windows, which may stick out of the image."""
        return range(self.start(windows[0]), self.start(windows[-1]) + self.size)

    def to_read(self, pixels: range) -> range:
        """The pixels of the image that these are, or are reflections of."""
        start = min(pixels.start, 2 * self.length - pixels.stop - 1)
        return range(max(start, 0), min(max(pixels.stop, 1 - pixels.start), self.length))


@dataclass(frozen=True)
class TileGrid:
    lines: tuple[Line, ...]
    """Down and across."""
    mask: bytes | None = None
    """A bit for each window, compressed, since it travels with every task."""

    def kept(self, rows: range, columns: range) -> NDArray[np.intp]:
        """The row and the column of each window to run among these, in C order."""
        wanted = np.ones((len(rows), len(columns)), np.uint8)
        if self.mask is not None:
            packed = np.frombuffer(zlib.decompress(self.mask), np.uint8)
            band = packed.reshape(self.lines[0].count, -1)[rows.start : rows.stop]
            wanted = np.unpackbits(band, axis=1)[:, columns.start : columns.stop]
        found = np.argwhere(wanted)
        found += (rows.start, columns.start)
        return found

    def only(self, kept: NDArray[np.bool_]) -> "TileGrid":
        """With a boolean for each window."""
        return TileGrid(self.lines, zlib.compress(np.packbits(kept, axis=1).tobytes()))


def covering(length: int, size: int, stride: int, partial: bool) -> Line:
    whole = max(0, (length - size) // stride + 1)
    if not (whole or partial):
        raise ArgumentError(f"no window of {size} fits in {length} pixels; use partial=True")
    reached = (whole - 1) * stride + size if whole else 0
    return Line(length, size, stride, whole + (partial and max(reached, whole * stride) < length))


def overlapping(
    length: int, size: int, result: int, overlap: int, downsample: Fraction
) -> tuple[Line, Line]:
    """The windows along an axis of the image, and their results along that of the map."""
    margin, shared = (size - result * downsample) / 2, overlap / downsample
    if margin < 0 or margin.denominator > 1:
        raise ArgumentError(
            f"a map of {result} pixels at downsample={float(downsample):g} is not the centre of a "
            f"window of {size}, or all of it"
        )
    stride, lead = result - int(shared), int(shared) // 2
    if stride < 1:
        raise ArgumentError(f"overlap must be below the {result * downsample} pixels of a map")
    if any(n.denominator > 1 for n in (shared, lead * downsample, stride * downsample)):
        multiple = downsample.numerator * (1 if downsample.denominator == 1 else 2)
        raise ArgumentError(f"overlap must be a multiple of {multiple} at this downsample")
    count = -(-(extent := math.ceil(length / downsample)) // stride)
    first = -int(lead * downsample + margin)
    windows = Line(length, size, int(stride * downsample), count, first)
    return windows, Line(extent, result, stride, count, -lead)
