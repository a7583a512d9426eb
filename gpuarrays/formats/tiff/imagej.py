"""ImageJ: a plain stack, which may be cut off. `microscopes.imagej` reads its description."""

from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.tiff import generic
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.model import Choice, Layout

_SPARE_BYTES = 1024


def recognises(tiff: Tiff) -> bool:
    return bool(tiff.is_imagej)


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    layout = generic.read_layout(tiff, series)
    _check_stack(tiff)
    return layout


def _check_stack(tiff: Tiff) -> None:
    """tifffile takes ImageJ's stack for its first page if the rest is cut off.

    A page that was copied out of a stack may still have its description, but no pixels follow it.
    """
    page, count = tiff.pages.first, (tiff.imagej_metadata or {}).get("images")
    if isinstance(count, int) and page.is_contiguous and tiff.series[0].size == page.size:
        after = tiff.key.size - page.dataoffsets[0] - page.nbytes
        if page.offset < page.dataoffsets[0] and _SPARE_BYTES < after < (count - 1) * page.nbytes:
            raise UnreadableError(f"it is cut off, and cannot hold its {count} pages")
