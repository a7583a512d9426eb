"""OME-TIFF: XML in the first directory places each plane, in this file or in others."""

import re

from gpuarrays.formats import xml
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.tiff import dialect, generic
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.ome import image
from gpuarrays.formats.tiff.ome.dataset import Dataset
from gpuarrays.model import Layout

_FILE_NAME = re.compile(rb"""<(?:\w+:)?UUID\s+FileName\s*=\s*(?:"([^"<]*)"|'([^'<]*)')""")
_BINARY_ONLY = re.compile(rb"<(?:\w+:)?BinaryOnly\s")


def recognises(tiff: Tiff) -> bool:
    return bool(tiff.is_ome) or xml.peek(dialect.description_of(tiff.pages.first)).tag == "OME"


def read_layout(tiff: Tiff, series: int) -> Layout:
    text = dialect.description_of(tiff.pages.first)
    try:
        return _read(tiff, text, series)
    except xml.InvalidXmlError as error:
        # Read as a plain TIFF, a part of the image would pass for the whole.
        if _BINARY_ONLY.search(text) or len(set(_FILE_NAME.findall(text))) > 1:
            raise UnreadableError(f"it is one of several files of an image, and {error}") from None
        # Or one series for another, since pages are then grouped by their size.
        if series and _has_first_series(tiff, text):
            raise
    return generic.read_without_xml(tiff, series)


def _read(tiff: Tiff, text: bytes, series: int) -> Layout:
    return image.read_layout(Dataset.of(tiff, xml.parse(text)), series)


def _has_first_series(tiff: Tiff, text: bytes) -> bool:
    try:
        _read(tiff, text, 0)
    except xml.InvalidXmlError:
        return False
    return True
