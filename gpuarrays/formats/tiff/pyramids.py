"""Groups a file's pages into pyramids, and tells its images from the pictures beside them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tifffile import TiffPage, TiffPageSeries

from gpuarrays.formats.photographs import role_by_shape
from gpuarrays.formats.tiff import dialect, tags
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.stacks import Stack

MASK = "mask"

_ROLES = {
    **{name: name for name in ("label", "macro", "thumbnail", "map")},
    **{"overview": "macro", "preview": "thumbnail", "probability": "map"},
}
# Aperio's name is on the second line, before the size.
_NAMED = re.compile(
    rf"^(?:slide[ _]?)?({'|'.join(_ROLES)})(?:[ _]?image)?(?: *\r?$| \d+x\d+| -)",
    re.IGNORECASE | re.MULTILINE,
)
_MACRO_TYPE = 9
"""The NewSubfileType that Aperio, and those who follow it, give the picture of the whole glass."""
_DWARFED = 16
_SIS_TAG = 33560


@dataclass(frozen=True, eq=False)
class Pyramid:
    levels: Sequence[Stack]
    name: str = ""
    """The file's own."""
    role: str = ""
    """If it is no image of its own: `MASK`, or the name of an associated image."""

    @property
    def base(self) -> Stack:
        return self.levels[0]


def of(tiff: Tiff) -> list[Pyramid]:
    """As tifffile groups them, with the levels that it sets apart because of a large step."""
    # tifffile would take every page for a plane, previews included.
    vars(tiff)["is_sis"] = "shape" in (tiff.sis_metadata or ())
    found: list[Pyramid] = []
    for pyramid in (pyramid for series in tiff.series for pyramid in _pyramids_in(series)):
        if found and _is_level_of(found[-1].base, pyramid):
            levels = sorted([*found[-1].levels, *pyramid.levels], key=lambda level: -level.area)
            found[-1] = replace(found[-1], levels=levels)
        else:
            found.append(pyramid)
    if len(found) < 2:
        return found
    main = max(found, key=_standing)
    return [each if each is main else replace(each, role=_role(each, main)) for each in found]


def stated_role(page: TiffPage, name: str = "") -> str:
    """What a page's text or its type calls it, if that is a photograph."""
    if page.dtype != np.uint8:
        return ""  # A mask of objects may be called "label" too.
    texts = name, tags.text_of(page, "PageName"), tags.text_of(page)[:256]
    if named := next(filter(None, map(_NAMED.search, texts)), None):
        return _ROLES[named[1].lower()]
    return "macro" if page.subfiletype == _MACRO_TYPE else ""


def likely_role(page: TiffPage, base: TiffPage) -> str:
    """For a photograph that has no name, by its shape."""
    return role_by_shape(*(each.imagewidth / max(1, each.imagelength) for each in (page, base)))


def _pyramids_in(series: TiffPageSeries) -> Iterator[Pyramid]:
    """tifffile takes any page of half the size for a level, though it may be another image."""
    base, *others = map(Stack.of, series.levels)
    levels = [each for each in others if _is_marked(each.first) and not stated_role(each.first)]
    name = series.name if series.kind in ("shaped", "avs", "eer") else ""
    yield Pyramid([base, *levels], name or tags.text_of(base.first, "PageName"))
    yield from (Pyramid([each]) for each in others if each not in levels)


def _is_marked(page: TiffPage) -> bool:
    return bool(page.is_reduced or page.is_tiled or page.is_subifd)


def _is_level_of(base: Stack, other: Pyramid) -> bool:
    page = other.base.first
    marked = page.is_tiled and page.is_reduced and not page.is_mask
    if not marked or stated_role(page, other.name) not in ("", "thumbnail"):
        return False
    return other.base.shape == base.shape and dialect.is_reduction(page, base.first)


def _standing(pyramid: Pyramid) -> tuple[int, ...]:
    """The image that the file is about has the highest."""
    page = pyramid.base.first
    aside = page.is_mask, bool(stated_role(page, pyramid.name)), page.is_reduced
    return *(not flag for flag in aside), _SIS_TAG in page.tags, pyramid.base.area


def _role(pyramid: Pyramid, main: Pyramid) -> str:
    page, base = pyramid.base.first, main.base.first
    if page.is_mask:
        return MASK
    if _SIS_TAG in base.tags and _SIS_TAG not in page.tags and page.index == 0:
        return "thumbnail"  # Olympus puts an 8-bit rendering first, for other programs.
    if (page.imagelength, page.imagewidth) == (base.imagelength, base.imagewidth):
        return ""
    if stated := stated_role(page, pyramid.name):
        return stated
    if page.is_reduced and not base.is_reduced:
        return "thumbnail" if pyramid.base.count > 1 else likely_role(page, base)
    # A scanner tiles its scans and gives them levels. Its photographs are small single pages.
    is_scan = base.is_tiled and len(main.levels) > 1
    is_plain = len(pyramid.levels) == pyramid.base.count == 1 and page.dtype == np.uint8
    is_small = pyramid.base.area * (_DWARFED if page.is_tiled else 1) < main.base.area
    return likely_role(page, base) if is_scan and is_plain and is_small and not pyramid.name else ""
