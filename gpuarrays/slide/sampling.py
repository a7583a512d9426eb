"""`patches`: from slides and a description of their patches to a loader."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.color import rgb2hsv
from gpuarrays.color.tissue import SATURATION, is_tissue
from gpuarrays.errors import ArgumentError, GPUArraysWarning
from gpuarrays.graph.arguments import as_integer, as_number
from gpuarrays.model.layout import RGB_NAMES
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import to_host
from gpuarrays.runtime.progress import progress
from gpuarrays.runtime.settings import warn
from gpuarrays.slide.arguments import as_locations, check_alike, width_and_height
from gpuarrays.slide.cutter import Cutter
from gpuarrays.slide.grid import Grid
from gpuarrays.slide.loader import Patches
from gpuarrays.slide.order import Order
from gpuarrays.slide.slide import Slide, cutter_of

_TISSUE = 0.25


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
        By default it is 0.25 for 8-bit RGB slides, and for others 0, which keeps all.
        A slide that is left with no patch causes a warning.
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
                places.append(_on_grid(slide, cutter, step, least))
    elif stride is not None or tissue is not None:
        raise ArgumentError("stride and tissue are for a grid; given locations are all used")
    else:
        places = _given([locations] if single else locations, len(opened))
    return Patches(cutters, places, replace(order, counts=[*map(len, places)]), prefetch)


def _given(locations: Any, slides: int) -> list[Column]:
    if not isinstance(locations, Iterable) or len(lists := list(locations)) != slides:
        raise ArgumentError(f"locations must hold a list of (x, y) for each of {slides} slides")
    return [as_locations(each) for each in lists]


def _on_grid(slide: Slide, cutter: Cutter, step: tuple[int, int], least: float | None) -> Column:
    grid, lengths = Grid(cutter, step[::-1]), dict(zip(slide.axes, cutter.shape, strict=True))
    # Converters such as bioformats2raw give every slide axes t and z, of length 1.
    flat = all(length == 1 for axis, length in lengths.items() if axis not in "cyx")
    rgb = flat and lengths.get("c") in (3, 4)
    if least is None:
        # Three channels of fluorescence have the shape of RGB too, but not its names.
        named = (slide.channel_names or ())[:3] == RGB_NAMES
        least = _TISSUE if rgb and named and cutter.source.dtype == np.uint8 else 0
    if not least:
        return grid.locations()
    if not rgb:
        raise ArgumentError(f"tissue is found in RGB slides, and {slide.path} is not one")
    locations = grid.locations(grid.shares(_mask_of(slide, grid.mask_edge)) >= least)
    if not len(locations):
        message = f"no patch of {slide.path} is {least:.0%} tissue, so the loader has none from it"
        warn(GPUArraysWarning(f"{message}. With tissue=0 it keeps all."))
    return locations


def _mask_of(slide: Slide, edge: int) -> NDArray[np.bool_]:
    """Its axes are y and x."""
    keys = {"c": slice(3), "y": slice(None), "x": slice(None)}
    colours = slide.thumbnail(edge)[tuple(keys.get(axis, 0) for axis in slide.axes)]
    axes = [axis for axis in slide.axes if axis in keys]
    # A thumbnail is averaged already. Smoothing it, as `tissue_mask` does, would widen the tissue.
    hsv = rgb2hsv(colours, channel_axis=(axis := axes.index("c")), dtype="float32")
    mask = to_host(is_tissue(hsv, axis, SATURATION))
    return mask.T if axes.index("x") < axes.index("y") else mask
