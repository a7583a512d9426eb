"""What the dialects have in common."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import cast

from tifffile import TiffFileError, TiffPage

from gpuarrays.errors import FormatError, OpenError
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.model import Level

MOST_PLANES = 1 << 20
"""In one image."""
_MOST_UNWRITTEN_PLANES, _MOST_UNWRITTEN_TILES = 1 << 18, 1 << 22
"""Over all levels. They cost time and memory, though they take no room in the file."""


def page_at(tiff: Tiff, number: int) -> TiffPage:
    return cast(TiffPage, tiff.pages.get(number, cache=True))


def all_pages(tiff: Tiff) -> list[TiffPage]:
    return [page_at(tiff, number) for number in range(len(tiff.pages))]


def leading_axes(sizes: Iterable[tuple[str, int]]) -> tuple[str, tuple[int, ...]]:
    """The letters and the lengths of the axes that count pages, without those of length 1."""
    kept = [(axis, size) for axis, size in sizes if size != 1]
    shape = tuple(size for _, size in kept)
    if math.prod(shape) > MOST_PLANES:
        raise UnreadableError(
            f"it claims {math.prod(shape)} planes, and the limit is {MOST_PLANES}"
        )
    return "".join(axis for axis, _ in kept), shape


def check_unwritten(planes: int, like: TiffPage, levels: int) -> None:
    """`planes` of each level were never written. `like` is one of level 0 that was."""
    count = planes * levels
    if count > _MOST_UNWRITTEN_PLANES or count * len(like.dataoffsets) > _MOST_UNWRITTEN_TILES:
        raise UnreadableError(f"it claims {planes} planes that it does not hold, over the limit")


def runs_of_one_size(pages: Iterable[TiffPage]) -> list[list[TiffPage]]:
    return [list(run) for _, run in itertools.groupby(pages, lambda page: page.shaped)]


def is_reduction(page: TiffPage, base: TiffPage) -> bool:
    """Whether a page can show the same as `base`, in fewer pixels."""
    skew = abs(page.imagewidth * base.imagelength - page.imagelength * base.imagewidth)
    two_pixels = 2 * (base.imagewidth + base.imagelength)
    return is_smaller(page, base) and bool(skew <= two_pixels)


def is_smaller(page: TiffPage, base: TiffPage) -> bool:
    """Whether a page has fewer pixels than `base`, of the same kind."""
    return (page.axes, page.dtype, page.samplesperpixel) == (
        base.axes,
        base.dtype,
        base.samplesperpixel,
    ) and bool(page.size < base.size)


def photographs(readers: Iterable[tuple[str, Callable[[], Level]]]) -> dict[str, Level]:
    """The first of each name that can be read. Anonymisers ruin them, and the slide must open."""
    found = {}
    for name, read in readers:
        if name not in found:
            with suppress(UnreadableError, TiffFileError, FormatError, OpenError):
                found[name] = read()
    return found


def prefixed(vendor: str, fields: Mapping[str, str | None]) -> dict[str, str]:
    """As properties, without the empty ones."""
    return {f"{vendor}.{name}": value for name, value in fields.items() if value}
