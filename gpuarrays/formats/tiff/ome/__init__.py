"""OME-TIFF: XML in the first directory places each plane, in this file or in others."""

import re
from contextlib import suppress
from dataclasses import replace

from gpuarrays.formats import xml
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.photographs import role_named
from gpuarrays.formats.tiff import generic, tags
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.ome import image
from gpuarrays.formats.tiff.ome.dataset import Dataset
from gpuarrays.model import Choice, Layout

_FILE_NAME = re.compile(r"""<(?:\w+:)?UUID\s+FileName\s*=\s*(?:"([^"<]*)"|'([^'<]*)')""")
_IMAGE_NAME = re.compile(r"""<(?:\w+:)?Image\s[^<>]*?\bName\s*=\s*["']([^"'<]*)""")
_BINARY_ONLY = re.compile(r"<(?:\w+:)?BinaryOnly\s")


def recognises(tiff: Tiff) -> bool:
    return bool(tiff.is_ome) or xml.peek(tags.text_of(tiff.pages.first)).tag == "OME"


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    try:
        return image.read_layout(Dataset.of(tiff), series)
    except xml.InvalidXmlError as error:
        text = tags.text_of(tiff.pages.first)
        # Read as a plain TIFF, a part of the image would pass for the whole.
        if _BINARY_ONLY.search(text) or len(set(_FILE_NAME.findall(text))) > 1:
            raise UnreadableError(f"it is one of several files of an image, and {error}") from None
        # Or one series for another, since pages are then grouped by their size.
        if _has_a_sound_image(tiff):
            raise
        layout = generic.read_without_xml(tiff, series)
        # Or the label, which shows who the patient is, for one of the images.
        if len(layout.series_names) > 1 and any(map(role_named, _IMAGE_NAME.findall(text))):
            raise
    return replace(layout, unread=(*layout.unread, "the OME-XML, which does not fit the file"))


def _has_a_sound_image(tiff: Tiff) -> bool:
    with suppress(xml.InvalidXmlError):
        dataset = Dataset.of(tiff)
        for series in range(len(dataset.document.names)):
            with suppress(xml.InvalidXmlError):
                return bool(image.read_layout(dataset, series))
    return False
