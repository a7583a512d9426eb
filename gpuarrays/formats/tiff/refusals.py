"""Refuses files that tifffile would open as a different image from the one that they hold."""

from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.tiff import dialect
from gpuarrays.formats.tiff.file import Tiff

_AFTER_THE_HEADER = 8
_OLYMPUS, _CANON = b"\x18\0IS", b"CR\2\0"
_SPARE_BYTES = 1024


def check_for_previews(tiff: Tiff) -> None:
    """Some files are valid TIFF, though their pages only preview pixels that lie elsewhere."""
    tiff.filehandle.seek(_AFTER_THE_HEADER)
    mark = tiff.filehandle.read(4)
    if mark == _OLYMPUS and _is_vsi(tiff):
        kind, place = "an Olympus cellSens (VSI) file", "in the .ets files of a folder beside it"
    elif mark == _CANON:
        kind, place = "a Canon raw file", "in Canon's own encoding"
    elif _is_imaris(tiff):
        kind, place = "an Imaris 3 file", "laid out in Imaris's own way"
    else:
        return
    raise UnreadableError(
        f"it is {kind}, whose TIFF pages are only previews. Its pixels are {place}, "
        "which gpuarrays does not read. Export it as OME-TIFF first"
    )


def _is_vsi(tiff: Tiff) -> bool:
    """Olympus's ordinary TIFF files start in the same way, but hold the image that EXIF gives."""
    key = tiff.key
    if (key.url.name if key.url else key.link or key.path).lower().endswith(".vsi"):
        return True
    exif = tiff.pages.first.tags.valueof("ExifTag")
    width = exif.get("PixelXDimension") if isinstance(exif, dict) else None
    return bool(width) and all(page.imagewidth != width for page in dialect.all_pages(tiff))


def _is_imaris(tiff: Tiff) -> bool:
    """After a thumbnail, each channel is a page with a whole plane in each strip."""
    if not tiff.pages.first.description.startswith("[") or len(tiff.directories) < 2:
        return False
    page = dialect.page_at(tiff, 1)
    strips = page.tags.get("StripOffsets")
    whole = page.rowsperstrip >= page.imagelength
    return whole and strips is not None and bool(strips.count > page.samplesperpixel)


def check_imagej_stack(tiff: Tiff) -> None:
    """tifffile takes ImageJ's stack for its first page if the rest is cut off.

    A page that was copied out of a stack may still have its description, but no pixels follow it.
    """
    page, count = tiff.pages.first, (tiff.imagej_metadata or {}).get("images")
    if isinstance(count, int) and page.is_contiguous and tiff.series[0].size == page.size:
        after = tiff.key.size - page.dataoffsets[0] - page.nbytes
        if page.offset < page.dataoffsets[0] and _SPARE_BYTES < after < (count - 1) * page.nbytes:
            raise UnreadableError(f"it is cut off, and cannot hold its {count} pages")
