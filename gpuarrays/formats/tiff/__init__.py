"""TIFF files. A dialect is a module with ``recognises(tiff)`` and ``read_layout(tiff, series)``."""

from dataclasses import replace

from gpuarrays.formats.base import Files
from gpuarrays.formats.tiff import (
    akoya,
    aperio,
    generic,
    holes,
    leica,
    ndpi,
    ome,
    philips,
    refusals,
    stitched,
    unread,
)
from gpuarrays.formats.tiff.file import opened
from gpuarrays.model import Choice, Layout

_DIALECTS = (
    ome,  # Converted files keep the tags and the text of their scanner.
    stitched,
    philips,
    leica,
    akoya,
    ndpi,
    aperio,
)


def read_layout(files: Files, series: Choice) -> Layout:
    with opened(files, files.main) as tiff:
        refusals.check_for_previews(tiff)
        dialect = next((each for each in _DIALECTS if each.recognises(tiff)), generic)
        layout: Layout = dialect.read_layout(tiff, series)
        if dialect is generic and tiff.is_imagej:
            refusals.check_imagej_stack(tiff)
        if dialect in (ome, philips, leica, akoya):
            phrases = dict.fromkeys((*unread.of(tiff.pages.first), *layout.unread))
            layout = replace(layout, unread=tuple(phrases))
        # Philips and GDAL leave tiles out on purpose, at every level.
        if dialect is not philips and not tiff.pages.first.is_geotiff:
            layout = holes.mended(layout)
        return replace(layout, cut_off=layout.cut_off or files.main.path * tiff.is_cut_off)
