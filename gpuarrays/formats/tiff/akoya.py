"""Akoya (PerkinElmer) QPTIFF: a page for each channel of each level, each with its own XML."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from xml.etree.ElementTree import Element

from tifffile import TiffPage

from gpuarrays.formats import text, xml
from gpuarrays.formats.base import choose
from gpuarrays.formats.tiff import dialect, tags, unread
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.level import read_level
from gpuarrays.model import Channel, Choice, Description, Layout, Level

_ROOT = "PerkinElmer-QPI-ImageDescription"
_PHOTOGRAPHS = {"thumbnail": "thumbnail", "overview": "macro", "label": "label"}
_CHANNEL_FIELDS = ("Name", "Biomarker", "Color", "ExposureTime")


def recognises(tiff: Tiff) -> bool:
    return bool(tiff.is_qpi) or xml.peek(tags.text_of(tiff.pages.first)).tag == _ROOT


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    choose(tiff.files, series)
    named = [(_photograph_name(page), page) for page in dialect.all_pages(tiff)]
    base, *runs = dialect.runs_of_one_size(page for name, page in named if not name)
    axes, shape = dialect.leading_axes([("c", len(base))])
    pyramid = [base]
    for run in runs:
        if len(run) == len(base) and dialect.is_reduction(run[0], pyramid[-1][0]):
            pyramid.append(run)
    levels = tuple(read_level(f"level {n}", run, axes, shape) for n, run in enumerate(pyramid))
    readers = ((name, partial(read_level, name, [page])) for name, page in named if name)
    left = unread.those({unread.PAGES: len(pyramid) <= len(runs)})
    return Layout(
        "qptiff", levels, _describe(base, levels[0]), dialect.photographs(readers), unread=left
    )


def _fields(page: TiffPage) -> Element:
    try:
        return xml.parse(tags.text_of(page))
    except xml.InvalidXmlError:
        return Element(_ROOT)  # The order and the sizes of the pages still give the pyramid.


def _photograph_name(page: TiffPage) -> str | None:
    if page.index == 0:
        return None
    if kind := xml.text_at(_fields(page), "ImageType"):
        return _PHOTOGRAPHS.get(kind.lower())
    # On a brightfield slide the thumbnail is the second page, and looks like a level.
    follows = page.index == 1 and page.samplesperpixel == 3 and not page.is_tiled
    return "thumbnail" if follows else None


def _describe(pages: Sequence[TiffPage], level: Level) -> Description:
    description = tags.describe(pages[0], level)
    channels = [_fields(page) for page in pages]
    first = channels[0]
    # The scan profile is a whole document of its own, as elements or as JSON.
    fields = {e.tag: (e.text or "").strip() for e in first if e.tag != "ScanProfile"}
    if pages[0].samplesperpixel == 1:
        description = replace(description, channels=tuple(map(_channel, channels)))
        fields = {name: value for name, value in fields.items() if name not in _CHANNEL_FIELDS}
        for n, channel in enumerate(channels):
            fields |= {f"channel[{n}].{f}": xml.text_at(channel, f) for f in _CHANNEL_FIELDS}
    mpp = None if description.spacing else text.positive(first.findtext(".//PixelSizeMicrons"))
    return tags.amended(description, dialect.prefixed("akoya", fields), {"y": mpp, "x": mpp})


def _channel(fields: Element) -> Channel:
    """A PhenoCycler names the filter, which each cycle repeats, and gives the marker apart."""
    name = xml.text_at(fields, "Biomarker") or xml.text_at(fields, "Name")
    parts = [text.number(part) for part in xml.text_at(fields, "Color").split(",")]
    rgb = [int(part) for part in parts if part is not None and 0 <= part <= 255]
    return Channel(name or None, bytes(rgb).hex().upper() if len(rgb) == len(parts) == 3 else None)
