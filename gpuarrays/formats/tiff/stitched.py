"""Ventana BIF and Trestle. Their tiles overlap, so as plain TIFF they would repeat tissue."""

import math
import re
from contextlib import suppress

from tifffile import TiffPage

from gpuarrays.errors import OpenError
from gpuarrays.formats import limits, openslide
from gpuarrays.formats.openslide.handle import Plan
from gpuarrays.formats.tiff import dialect, tags
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.model import Choice, Layout

_XMP = 700
_FIRST_PAGES = 8
"""Ventana puts a label and a map of the tissue before level 0."""
_AREA = re.compile(r"<ImageInfo\s[^<>]*")
_AREA_EDGE = re.compile(r"""\bNum(?:Rows|Cols)\s*=\s*["']\s*[-+]?(\d{1,30})""")


def recognises(tiff: Tiff) -> bool:
    return _is_trestle(tiff) or _is_ventana(tiff)


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    for page in dialect.all_pages(tiff):
        _check(page)
    links = {"slide.tif": tiff.key}
    if is_trestle := _is_trestle(tiff):
        name = tiff.key.url.name if tiff.key.url else tiff.key.link or tiff.key.path
        stem = name.rpartition("/")[2].rsplit(".", 1)[0]
        with suppress(OpenError):
            links["slide.Full"] = tiff.files.named(f"{stem}.Full")  # The macro image.
    plan = Plan("trestle" if is_trestle else "ventana", "slide.tif", links)
    return openslide.read_planned(tiff.files, series, plan)


def _is_trestle(tiff: Tiff) -> bool:
    page = tiff.pages.first
    described = page.is_tiled and "ImageDescription" in page.tags
    return bool(described) and tags.text_of(page, "Software").startswith("MedScan")


def _is_ventana(tiff: Tiff) -> bool:
    """An image that was exported from a slide may keep the XMP, but has no such levels."""
    if "<iScan" not in tags.text_of(tiff.pages.first, _XMP):
        return False
    pages = (dialect.page_at(tiff, n) for n in range(min(_FIRST_PAGES, len(tiff.pages))))
    return any("level=" in tags.text_of(page) for page in pages)


def _check(page: TiffPage) -> None:
    """OpenSlide allocates by these sizes, and aborts the process if it cannot."""
    name, plane = f"page {page.index}", (page.imagelength, page.imagewidth)
    if page.is_tiled:
        limits.check_tiles(name, plane, (page.tilelength, page.tilewidth), 4)
    areas = _AREA.findall(tags.text_of(page, _XMP))
    count = sum(math.prod(map(int, _AREA_EDGE.findall(area))) for area in areas)
    limits.check_tile_count(name, count)
