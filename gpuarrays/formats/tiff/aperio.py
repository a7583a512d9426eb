"""Aperio SVS, and other scanners' files in its form: tiled levels, among photographs in strips."""

import re
from dataclasses import replace

from tifffile import TiffPage

from gpuarrays.formats import text
from gpuarrays.formats.tiff import dialect, generic, pyramids, tags
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.pyramids import Pyramid
from gpuarrays.formats.tiff.stacks import Stack
from gpuarrays.model import Choice, Layout

_FIELD = re.compile(r"\|\s*(MPP|AppMag)\s*=")


def recognises(tiff: Tiff) -> bool:
    return tiff.is_aperio or (
        not tiff.is_imagej and bool(_FIELD.search(tiff.pages.first.description))
    )


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    layout = generic.read_layout(
        tiff, series, _pyramids if tiff.pages.first.is_tiled else pyramids.of
    )
    description = layout.description.properties.get("tiff.ImageDescription", "")
    fields = (field.partition("=") for field in description.split("|")[1:])
    properties = {f"aperio.{key.strip()}": value.strip() for key, equals, value in fields if equals}
    # A photograph's description may repeat the scan's fields.
    is_scan = layout.series in range(len(layout.series_names))
    mpp = text.positive(properties.get("aperio.MPP")) if is_scan else None
    described = tags.amended(layout.description, properties, {"y": mpp, "x": mpp})
    return replace(layout, format="svs", description=described)


def _pyramids(tiff: Tiff) -> list[Pyramid]:
    """tifffile goes by the pages' places, and so misnames them all if one has been removed."""
    base, *pages = dialect.all_pages(tiff)
    pages += [page.aspage() for page in base.pages or ()]
    sizes, photographs = {base.shaped: [base]}, []
    for page in pages:
        if role := _role(page, base):
            photographs.append(Pyramid([Stack(page, [page])], role=role))
        else:
            sizes.setdefault(page.shaped, []).append(page)
    depth = len(sizes[base.shaped])
    stacks = [
        Stack(run[0], run[:depth]).along(Z=depth) for run in sizes.values() if len(run) >= depth
    ]
    return [Pyramid(sorted(stacks, key=lambda stack: -stack.area)), *photographs]


def _role(page: TiffPage, base: TiffPage) -> str:
    """Empty for a level, or a focal plane of one."""
    stated = pyramids.stated_role(page)
    if page.is_tiled and stated in ("", "thumbnail") and _shows_the_scan(page, base):
        return ""
    if stated or (page.index == 1 and not page.is_reduced):
        return stated or "thumbnail"
    likely = pyramids.likely_role(page, base)
    return "label" if page.is_reduced and page.index != 1 else likely


def _shows_the_scan(page: TiffPage, base: TiffPage) -> bool:
    """Some scanners pad each level to whole tiles. Aperio marks only photographs as reduced."""
    if page.shaped == base.shaped or dialect.is_reduction(page, base):
        return True
    skew = abs(page.imagewidth * base.imagelength - page.imagelength * base.imagewidth)
    a_tile = max(page.tilewidth * base.imagelength, page.tilelength * base.imagewidth)
    return dialect.is_smaller(page, base) and not page.is_reduced and bool(skew <= a_tile)
