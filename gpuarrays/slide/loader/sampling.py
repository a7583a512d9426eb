"""`patches`: from slides and a description of their patches to a loader."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from gpuarrays._util.progress import progress
from gpuarrays._util.settings import warn
from gpuarrays.color.overview import Picture, overview_of
from gpuarrays.color.section import Section, find_section
from gpuarrays.errors import ArgumentError, GPUArraysWarning
from gpuarrays.graph.arguments import as_integer, as_number
from gpuarrays.model.tiles import Column
from gpuarrays.slide.arguments import as_locations, check_alike, width_and_height
from gpuarrays.slide.loader.batches import Patches
from gpuarrays.slide.loader.grid import Grid
from gpuarrays.slide.loader.order import Order
from gpuarrays.slide.slide import Slide, cutter_of

_TISSUE = 0.25
_MOST_LOST = 0.25
"""The share of a slide's tissue that the default leaves out with no warning, along its edges."""
_MOST_INK = 0.5
_THUMBNAIL_BYTES = 1 << 28
_DYE = re.compile(
    r"dapi|hoechst|draq|fitc|tritc|[gyrc]fp|mcherry|rhodamine|texas|alexa|\b(cy|af|atto|opal) ?\d",
    re.IGNORECASE,
)


def patches(
    slides: Slide | Iterable[Slide],
    size: int | Sequence[int] = 256,
    batch_size: int = 256,
    *,
    locations: Any = None,
    level: int = 0,
    mpp: float | None = None,
    stride: int | Sequence[int] | None = None,
    tissue: float | None = None,
    shuffle: bool = False,
    seed: int = 0,
    slides_per_batch: int = 8,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool = False,
    prefetch: int = 2,
) -> Patches:
    """A loader that reads batches of patches ahead, from a grid over tissue or given locations.

    Tissue is found now, from each slide's thumbnail. Patches are read as they are asked for, in
    this process.

    Parameters
    ----------
    slides
        One slide, or several whose patches have the same axes, shape, dtype and device.
    size, level, mpp
        As in `Slide.read_patches`.
    batch_size
        How many patches a batch holds. The last may hold fewer.
    locations
        The (x, y) of top left corners in pixels of level 0, or for several slides a list of those.
        By default they form a grid, whose last row and column may be padded.
    stride
        The grid's step in pixels of a patch, or its (x, y). By default it is `size`.
    tissue
        The least share of a grid's patch that has to be tissue, by `color.tissue_mask`'s rule.
        By default it is 0.25 for brightfield RGB slides, and for others 0, which keeps all.
        A slide causes a warning if it is left with no patch, or if the default leaves out over a
        quarter of its tissue, or more ink than there is tissue.
    shuffle, seed
        Visit the patches in a random order, which the seed and `Patches.set_epoch` determine.
    slides_per_batch
        About how many slides a shuffled batch draws on. Each costs a read. Make it `batch_size`
        for a uniform shuffle.
    rank, world_size
        Take one of `world_size` shares, which together hold each patch once. All ranks have to
        give the same slides and other arguments.
    drop_last
        Leave out the last patches, so that all ranks have the same number of full batches.
    prefetch
        How many batches are read ahead.

    Examples
    --------
    >>> loader = ga.patches([ga.open(path) for path in paths], 224, mpp=0.5, shuffle=True)
    >>> for pixels, locations, slides, indices in loader:
    ...     train(pixels, labels[slides])
    """
    single = isinstance(slides, Slide)
    given = list(slides) if isinstance(slides, Iterable) and not single else [slides]
    opened = [slide for slide in given if isinstance(slide, Slide)]
    if not given or len(opened) < len(given):
        raise ArgumentError("slides must be one or more results of gpuarrays.open(path)")
    order = Order(batch_size, shuffle, seed, slides_per_batch, rank, world_size, drop_last)
    prefetch = as_integer("prefetch", prefetch, 0)
    cutters = [cutter_of(slide, size, level, mpp) for slide in opened]
    check_alike((c.source, f"{c.axes} {c.shape}") for c in cutters)
    left_out = 0
    if locations is None:
        step = width_and_height("stride", size if stride is None else stride)
        if tissue is True:  # As a number it would keep only the patches that have no glass at all.
            raise ArgumentError(f"tissue is a share from 0 to 1, such as {_TISSUE}, not True")
        least = None if tissue is None else as_number("tissue", tissue, 0, 1)
        places: list[Column] = []
        with progress("finding tissue") as advance:
            for slide, cutter in zip(opened, cutters, strict=True):
                if advance and len(opened) > 1:  # For one slide, its thumbnail's share shows.
                    advance(len(places) / len(opened))
                grid = Grid(cutter, step[::-1])
                places.append(_on_grid(slide, grid, least))
                left_out += len(grid) - len(places[-1])
    elif stride is not None or tissue is not None:
        raise ArgumentError("stride and tissue are for a grid; given locations are all used")
    else:
        places = _given([locations] if single else locations, len(opened))
    return Patches(cutters, places, replace(order, counts=[*map(len, places)]), prefetch, left_out)


def _given(locations: Any, slides: int) -> list[Column]:
    if not isinstance(locations, Iterable) or len(lists := list(locations)) != slides:
        raise ArgumentError(f"locations must hold a list of (x, y) for each of {slides} slides")
    return [as_locations(each) for each in lists]


def _on_grid(slide: Slide, grid: Grid, least: float | None) -> Column:
    if least == 0:
        return grid.locations()
    section = _section_of(slide, grid.mask_edge) if least or _may_be_brightfield(slide) else None
    if section is None or not section.brightfield:
        if least:
            raise ArgumentError(
                f"tissue is found in brightfield RGB slides, and {slide.path} is not one"
            )
        return grid.locations()
    transposed = slide.axes.index("x") < slide.axes.index("y")
    shares = grid.shares(section.tissue.T if transposed else section.tissue)
    kept = shares >= (least or _TISSUE)
    if not kept.any():
        message = f"no patch of {slide.path} is {least or _TISSUE:.0%} tissue, so the loader has"
        warn(GPUArraysWarning(f"{message} none from it. With tissue=0 it keeps all."))
    elif least is None and section.ink > _MOST_INK:
        message = f"{section.ink:.0%} of what darkens {slide.path} is left out as ink"
        warn(GPUArraysWarning(f"{message}. If that is tissue, tissue=0 keeps all."))
    elif least is None and (lost := shares[~kept].sum() / shares.sum()) > _MOST_LOST:
        message = f"{lost:.0%} of the tissue of {slide.path} lies in patches that are left out"
        warn(
            GPUArraysWarning(
                f"{message}, being under {_TISSUE:.0%} tissue. A lower tissue= keeps them."
            )
        )
    return grid.locations(kept)


def _may_be_brightfield(slide: Slide) -> bool:
    """Channels that are named after dyes are not, whatever they look like."""
    return not any(_DYE.search(name or "") for name in slide.channel_names or ())


def _section_of(slide: Slide, edge: int) -> Section | None:
    """None if the slide is not RGB."""
    level = slide[0]
    lengths = dict(zip(slide.axes, level.shape, strict=True))
    if lengths.get("c") not in (3, 4) or level.dtype.kind not in "iuf":
        return None
    bytes_per_pixel = level.nbytes // (lengths["y"] * lengths["x"])  # It keeps every focal plane.
    edge = max(1, min(edge, math.isqrt(_THUMBNAIL_BYTES // bytes_per_pixel)))
    thumbnail = Picture.with_axes(slide.thumbnail(edge), slide.axes)
    return find_section(overview_of(thumbnail, edge * edge).colours)
