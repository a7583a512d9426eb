"""TIFF files. A dialect is a module with ``recognises(tiff)`` and ``read_layout(tiff, series)``."""

from dataclasses import replace

from gpuarrays.formats.base import Files
from gpuarrays.formats.tiff import (
    akoya,
    aperio,
    generic,
    imagej,
    leica,
    ndpi,
    ome,
    philips,
    stitched,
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
    imagej,
)


def read_layout(files: Files, series: Choice) -> Layout:
    with opened(files, files.main) as tiff:
        dialect = next((each for each in _DIALECTS if each.recognises(tiff)), generic)
        layout: Layout = dialect.read_layout(tiff, series)
        return replace(layout, cut_off=layout.cut_off or files.main.path * tiff.is_cut_off)
