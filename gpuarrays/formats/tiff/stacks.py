"""The pages of one level, with the axes that count them."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from tifffile import TiffPage, TiffPageSeries

from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.tiff.encoding import Pages
from gpuarrays.formats.tiff.level import read_level
from gpuarrays.model import Level, TiledLevel, TransposedLevel
from gpuarrays.model.axes import UNKNOWN

POSITION = "R"
"""tifffile's letter for places on the stage. Each is an image of its own."""
_POSITIONS = {"lsm": "PM", "fluoview": "R", "mmstack": "R"}
_LIKE_CHANNELS = "SE"
"""Samples and wavelengths."""


@dataclass(frozen=True, eq=False)
class Stack:
    first: TiffPage
    """It stands for them all."""
    pages: Pages
    axes: str = ""
    """In tifffile's letters."""
    shape: tuple[int, ...] = ()
    page_axes: str = ""
    """What the metadata calls a page's own axes, if it has a say."""
    fault: str = ""
    """Why it cannot be read. The file's other images may be sound."""

    @classmethod
    def of(cls, series: TiffPageSeries) -> Self:
        page = series.keyframe
        # For SubIFDs that lie end to end, tifffile would list the full-size pages instead.
        is_one_run = page.is_subifd and page.is_shaped and series.dataoffset is not None
        pages: Pages = [page] if is_one_run else list(series)
        stands_for_all = series.is_truncated or is_one_run
        count = series.size // max(1, page.size) if stands_for_all else len(pages)
        flat = cls(page, pages).along(Q=count)
        if series.size != count * page.size:
            if series.kind == "scanimage":  # It states what was planned, and may be stopped.
                return flat
            found = f"it has {count} pages of shape {page.shape}"
            return replace(flat, fault=f"its metadata gives the shape {series.shape}, but {found}")
        axes, shape = series.axes, series.shape
        while shape[-page.ndim :] != page.shape and shape[-1:] == (1,):
            axes, shape = axes[:-1], shape[:-1]
        if shape[-page.ndim :] != page.shape:
            return flat
        axes = "".join(
            POSITION if axis in _POSITIONS.get(series.kind, "") else axis.replace(POSITION, "Q")
            for axis in axes
        )
        own = axes[-page.ndim :] if series.kind == "shaped" else ""
        return cls(page, pages, axes[: -page.ndim], shape[: -page.ndim], own)

    @property
    def count(self) -> int:
        """Of planes. One directory may stand for many."""
        return math.prod(self.shape)

    @property
    def area(self) -> int:
        return int(self.first.imagelength * self.first.imagewidth)

    def along(self, **sizes: int) -> Self:
        """The same pages, on other axes. Those of length 1 are left out."""
        return self.arranged("".join(sizes), tuple(sizes.values()))

    def arranged(self, axes: str, shape: tuple[int, ...]) -> Self:
        kept = [n for n, size in enumerate(shape) if size != 1]
        return replace(
            self, axes="".join(axes[n] for n in kept), shape=tuple(shape[n] for n in kept)
        )

    def by_position(self) -> list[Self]:
        moved = [n for n, axis in enumerate(self.axes) if axis == POSITION]
        if not moved or len(self.pages) != self.count:
            return [self]
        numbers = np.moveaxis(np.arange(self.count).reshape(self.shape), moved, range(len(moved)))
        one = replace(self, axes=self.axes.replace(POSITION, ""), shape=numbers.shape[len(moved) :])
        each = ([self.pages[n] for n in row] for row in numbers.reshape(-1, one.count).tolist())
        return [replace(one, pages=pages) for pages in each if any(p is not None for p in pages)]

    def read(self, name: str) -> Level:
        if self.fault:
            raise UnreadableError(self.fault)
        level = read_level(name, self.pages, UNKNOWN * len(self.shape), self.shape)
        axes = self.axes + self.page_axes
        if not (self.page_axes and axes.count("Y") == axes.count("X") == 1):
            axes = self.axes.replace("Y", "Q").replace("X", "Q") + self.first.axes
        letters = _letters(axes)
        if isinstance(level, TiledLevel) and letters.find("yx") != level.y_axis:
            # tifffile stores an array such as (y, x, z) with a page for each row.
            common = name, letters, level.shape, level.dtype, level.background
            return TransposedLevel(*common, level, tuple(range(len(letters))))
        return replace(level, axes=letters)


def _letters(axes: str) -> str:
    """tifffile has many more than we do, and lets them repeat."""
    for like in _LIKE_CHANNELS:
        if "C" not in axes:
            axes = axes.replace(like, "C", 1)
    return "".join(
        axis.lower() if axis in "TCZYXS" and axis not in axes[n + 1 :] else UNKNOWN
        for n, axis in enumerate(axes)
    )
