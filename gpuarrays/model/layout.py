"""What a format module learns from a file: where the tiles are and what the pixels mean."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model.encoding import Encoding


@dataclass(frozen=True)
class FileKey:
    """One version of one file. It stands for the file's tile index in pickles and caches."""

    path: str
    size: int
    mtime_ns: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> Self:
        return cls(path, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True, eq=False)
class Level:
    """One tiled image. A strip is a tile as wide as the image.

    Its axes are any number of leading ones, then y and x, then the interleaved samples if there
    are several. Each position on the leading axes is a *plane* with its own grid of tiles.
    """

    name: str
    """What messages call it: "level 0", "label"."""
    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    tile_shape: tuple[int, int]
    offsets: NDArray[np.int64]
    """Where each tile starts in the file, as (planes, tile rows, tile columns)."""
    lengths: NDArray[np.int64]
    """Each tile's size in bytes, likewise. Zero marks a tile that was never written."""
    encoding: Encoding
    background: float
    """The value of pixels that the file does not hold."""

    @property
    def y_axis(self) -> int:
        """The position of y, which is also the number of leading axes."""
        return self.axes.index("y")

    @property
    def height(self) -> int:
        return self.shape[self.y_axis]

    @property
    def width(self) -> int:
        return self.shape[self.y_axis + 1]

    @property
    def samples(self) -> int:
        return math.prod(self.shape[self.y_axis + 2 :])

    @property
    def tile_bytes(self) -> int:
        """The size of a decoded tile."""
        return math.prod(self.tile_shape) * self.samples * self.dtype.itemsize

    def locate(self, number: int) -> tuple[int, int, int]:
        """A tile's plane, and its row and column in the grid."""
        _, down, across = self.offsets.shape
        return number // (down * across), number // across % down, number % across

    def extent(self, number: int) -> tuple[int, int]:
        """How many of a tile's rows and columns lie in the image."""
        (_, row, column), (height, width) = self.locate(number), self.tile_shape
        return min(height, self.height - row * height), min(width, self.width - column * width)


@dataclass(frozen=True, eq=False)
class Layout:
    """One pyramid in a file, with its metadata."""

    format: str
    levels: tuple[Level, ...]
    associated: Mapping[str, Level] = field(default_factory=dict)
    spacing: Mapping[str, float] = field(default_factory=dict)
    """Micrometres between level 0's samples, for the axes where the file gives it."""
    channel_names: tuple[str, ...] | None = None
    properties: Mapping[str, str] = field(default_factory=dict)
    icc_profile: bytes | None = None
    cut_off: bool = False
    """Whether the file refers to further images, which lie beyond its end."""

    def level(self, index: int | str) -> Level:
        """A level of the pyramid by its number, or an associated image by its name."""
        return self.associated[index] if isinstance(index, str) else self.levels[index]
