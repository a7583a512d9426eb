"""Where patches lie: on a regular grid, wherever it has enough tissue or enough of a mask."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.color.overview import Picture, overview_of
from gpuarrays.color.section import Section, find_section
from gpuarrays.errors import ArgumentError, GPUArraysWarning
from gpuarrays.graph.arguments import as_number
from gpuarrays.graph.polygons import Polygons, are_shapes, as_geometries
from gpuarrays.model.tiles import Column
from gpuarrays.slide.derived import Pyramid
from gpuarrays.slide.loader.coverage import Spans, of_array, of_shapes
from gpuarrays.slide.loader.cutter import Cutter
from gpuarrays.slide.loader.overlays import plane_shape
from gpuarrays.slide.thumbnail import thumbnail
from gpuarrays.workers.warn import warn

_TISSUE = 0.25
_MOST_LOST = 0.25
"""The share of a slide's tissue that the default leaves out with no warning, along its edges."""
_MOST_INK = 0.5
_THUMBNAIL_BYTES = 1 << 28
_DYE = re.compile(
    r"dapi|hoechst|draq|fitc|tritc|[gyrc]fp|mcherry|rhodamine|texas|alexa|\b(cy|af|atto|opal) ?\d",
    re.IGNORECASE,
)
_MASK_PIXELS_PER_PATCH = 8
_MASK_EDGES = 1024, 4096


class Grid:
    """Starts at the top left, and goes on until the level is covered."""

    def __init__(self, cutter: Cutter, stride: tuple[int, int]) -> None:
        self._cutter, self._lengths = cutter, [cutter.source.shape[n] for n in cutter.source.plane]
        self._starts = []
        axes = zip(self._lengths, cutter.extent, cutter.size, stride, strict=True)
        for length, extent, size, step in axes:
            pixels = max(1, step * extent / size)
            count = 1 + math.ceil(max(0, length - extent) / pixels)
            starts = np.rint(np.arange(count) * pixels)
            self._starts.append(starts[starts < length])

    def __len__(self) -> int:
        return math.prod(map(len, self._starts))

    def locations(self, kept: NDArray[np.bool_] | None = None) -> Column:
        """Row by row, as (x, y) in level 0."""
        pairs = zip(self._starts, self._cutter.downsample, strict=True)
        y, x = (np.rint(at * factor).astype(np.int64) for at, factor in pairs)
        rows, columns = np.nonzero(np.ones((len(y), len(x)), bool) if kept is None else kept)
        return np.column_stack((x[columns], y[rows]))

    @property
    def mask_edge(self) -> int:
        """How long a mask should be to judge these patches."""
        patches = max(self._lengths) / min(self._cutter.extent)
        return int(np.clip(_MASK_PIXELS_PER_PATCH * patches, *_MASK_EDGES))

    def shares(
        self, areas: Callable[[Spans, Spans], NDArray[Any]], steps: Sequence[float]
    ) -> NDArray[Any]:
        """How much of each patch a mask covers. Padding counts against it.

        One of the mask's pixels spans `steps` of the level's.
        """
        extent = self._cutter.extent
        axes = zip(self._starts, extent, self._lengths, steps, strict=True)
        down, across = (np.minimum([at, at + size], n) / step for at, size, n, step in axes)
        # Rounding lets a patch that is covered entirely reach 1.
        return np.asarray(areas(down, across) * math.prod(steps) / math.prod(extent)).round(9)

    def shares_of_array(self, mask: Any) -> NDArray[Any]:
        return self.shares(partial(of_array, mask), np.divide(self._lengths, mask.shape).tolist())

    def shares_of_shapes(self, shapes: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        """They are in pixels of level 0, which has that shape."""
        polygons = Polygons.of(as_geometries("mask", shapes), shape, (1, 1))
        steps = [1 / factor for factor in self._cutter.downsample]
        return self.shares(partial(of_shapes, polygons, shape), steps)


def as_share(tissue: Any) -> float | None:
    if tissue is True:  # As a number it would keep only the patches that have no glass at all.
        raise ArgumentError(f"tissue is a share from 0 to 1, such as {_TISSUE}, not True")
    return None if tissue is None else as_number("tissue", tissue, 0, 1)


def on_mask(grid: Grid, least: float | None, slide: Pyramid, mask: Any) -> Column:
    """The locations of the patches that shapes or a pyramid cover by at `least` that share."""
    if are_shapes(mask):
        shares = grid.shares_of_shapes(mask, plane_shape(slide))
    else:
        array, (y, x) = mask.array(0), mask.plane
        if others := tuple(axis for axis in range(array.ndim) if axis not in (y, x)):
            array = array.any(others)
        shares = grid.shares_of_array(array.T if x < y else array)
    least = _TISSUE if least is None else least
    if not (kept := (shares >= least) & (shares > 0)).any():
        message = f"the mask covers {shares.max():.0%} at most of any patch of {slide.name}"
        warn(
            GPUArraysWarning(f"{message}, so the loader has none from it. tissue= sets the share.")
        )
    return grid.locations(kept)


def on_tissue(grid: Grid, least: float | None, slide: Pyramid) -> Column:
    """The locations of the patches that are at `least` that share tissue. None is the default.

    A derived slide is judged on the one that was opened, whose coarse levels cost little.
    """
    slide = slide.original or slide
    if least == 0:
        return grid.locations()
    wanted = least or _may_be_brightfield(slide)
    section = _section_of(slide, grid.mask_edge) if wanted else None
    if section is None or not section.brightfield:
        if least:
            raise ArgumentError(
                f"tissue is found in brightfield RGB slides, and {slide.name} is not one"
            )
        return grid.locations()
    transposed = slide.axes.index("x") < slide.axes.index("y")
    shares = grid.shares_of_array(section.tissue.T if transposed else section.tissue)
    kept = shares >= (least or _TISSUE)
    if not kept.any():
        message = f"no patch of {slide.name} is {least or _TISSUE:.0%} tissue, so the loader has"
        warn(GPUArraysWarning(f"{message} none from it. With tissue=0 it keeps all."))
    elif least is None and section.ink > _MOST_INK:
        message = f"{section.ink:.0%} of what darkens {slide.name} is left out as ink"
        warn(GPUArraysWarning(f"{message}. If that is tissue, tissue=0 keeps all."))
    elif least is None and (lost := shares[~kept].sum() / shares.sum()) > _MOST_LOST:
        message = f"{lost:.0%} of the tissue of {slide.name} lies in patches that are left out"
        warn(
            GPUArraysWarning(
                f"{message}, being under {_TISSUE:.0%} tissue. A lower tissue= keeps them."
            )
        )
    return grid.locations(kept)


def _may_be_brightfield(slide: Pyramid) -> bool:
    """Channels that are named after dyes are not, whatever they look like."""
    return not any(_DYE.search(name or "") for name in slide.channel_names or ())


def _section_of(slide: Pyramid, edge: int) -> Section | None:
    """None if the slide is not RGB."""
    lengths = dict(zip(slide.axes, slide.shapes[0], strict=True))
    if lengths.get("c") not in (3, 4) or slide.dtype.kind not in "iuf":
        return None
    # A thumbnail keeps every focal plane.
    bytes_per_pixel = (
        slide.dtype.itemsize * math.prod(slide.shapes[0]) // (lengths["y"] * lengths["x"])
    )
    edge = max(1, min(edge, math.isqrt(_THUMBNAIL_BYTES // bytes_per_pixel)))
    picture = Picture.with_axes(thumbnail(slide, edge, edge), slide.axes)
    return find_section(overview_of(picture, edge * edge).colours)
