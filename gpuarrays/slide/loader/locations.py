"""The locations of a loader's patches on each of its slides."""

from collections.abc import Iterable, Sequence
from typing import Any

from gpuarrays._util.progress import progress
from gpuarrays.errors import ArgumentError
from gpuarrays.model.tiles import Column
from gpuarrays.slide.arguments import as_locations
from gpuarrays.slide.derived import Pyramid
from gpuarrays.slide.loader.cutter import Cutter


def on_grids(
    slides: Sequence[Pyramid],
    cutters: Sequence[Cutter],
    stride: tuple[int, int],
    tissue: Any,
    masks: Sequence[Any],
) -> tuple[list[Column], int]:
    """Each slide's locations, and how many were left out for lack of tissue."""
    from gpuarrays.slide.loader import sampling  # It imports much of SciPy.

    least, places, left_out = sampling.as_share(tissue), list[Column](), 0
    with progress("finding tissue") as advance:
        for slide, cutter, mask in zip(slides, cutters, masks, strict=True):
            if advance and len(slides) > 1:  # For one slide, its thumbnail's share shows.
                advance(len(places) / len(slides))
            grid = sampling.Grid(cutter, stride[::-1])
            if mask is None:
                places.append(sampling.on_tissue(grid, least, slide))
            else:
                places.append(sampling.on_mask(grid, least, slide, mask))
            left_out += len(grid) - len(places[-1])
    return places, left_out


def as_given(locations: Any, slides: int) -> list[Column]:
    if not isinstance(locations, Iterable) or len(lists := list(locations)) != slides:
        raise ArgumentError(f"locations must hold a list of (x, y) for each of {slides} slides")
    return [as_locations(each) for each in lists]
