"""Leica SCN: pyramids of the whole glass and of each scanned region, which the XML tells apart."""

import base64
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from xml.etree.ElementTree import Element

from tifffile import TiffPage

from gpuarrays.formats import text, xml
from gpuarrays.formats.base import UnreadableError, choose, series_names
from gpuarrays.formats.photographs import unread_of
from gpuarrays.formats.tiff import dialect, generic, tags
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.level import read_level
from gpuarrays.model import Calibration, Channel, Choice, Description, Layout, Level
from gpuarrays.model.axes import channel_count
from gpuarrays.model.layout import as_colour

_BASE64_BARCODES = "http://www.leica-microsystems.com/scn/2010/10/01"

_Planes = dict[tuple[int, int], Element]
"""The ``dimension`` elements of one level, by their c and z."""


@dataclass(frozen=True)
class _Image:
    collection: Element
    element: Element

    def view(self, name: str) -> float | None:
        """Where the image lies on the glass, in nanometres."""
        view = self.element.find("view")
        return None if view is None else text.number(view.get(name))

    @property
    def is_macro(self) -> bool:
        sizes = {name: text.positive(self.collection.get(name)) for name in ("sizeX", "sizeY")}
        whole = all(size and size == self.view(name) for name, size in sizes.items())
        return whole and not (self.view("offsetX") or self.view("offsetY"))

    @property
    def illumination(self) -> str:
        return xml.text_at(self.element, ".//illuminationSource")

    @property
    def pyramid(self) -> list[_Planes]:
        levels: dict[int, _Planes] = {}
        for dimension in self.element.iterfind("pixels/dimension"):
            r, c, z = (xml.integer(dimension, name, 0) for name in "rcz")
            levels.setdefault(r, {})[c, z] = dimension
        return [levels[r] for r in sorted(levels)]


def recognises(tiff: Tiff) -> bool:
    return bool(tiff.is_scn) or xml.peek(tags.text_of(tiff.pages.first)).tag == "scn"


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    try:
        root = xml.parse(tags.text_of(tiff.pages.first))
    except xml.InvalidXmlError:
        return generic.read_without_xml(tiff, series)
    images = [
        _Image(collection, element)
        for collection in root.iterfind("collection")
        for element in collection.iterfind("image")
        if element.find("pixels/dimension") is not None
    ]
    # A tool that crops or converts a slide may copy the XML, which then describes another file.
    if not any(_is_stored(tiff, image) for image in images):
        return generic.read_without_xml(tiff, series)
    images.sort(key=lambda image: image.is_macro)
    # With no region beside it, an image of the whole glass is the scan.
    scans = [image for image in images if not image.is_macro] or images
    names = series_names([image.element.get("name") for image in scans])
    number = choose(tiff.files, series, names, photographs=len(images) - len(scans))
    image = images.pop(number)
    base, *reduced = image.pyramid
    first = _page(tiff, base[min(base)])
    levels = [_level(tiff, "level 0", base, 1 + len(reduced))]
    for planes in reduced:
        if planes.keys() == base.keys() and all(
            _number(d) < len(tiff.pages) for d in planes.values()
        ):
            levels.append(_level(tiff, f"level {len(levels)}", planes))
    description = _describe(image, first, levels[0])
    barcode = dialect.prefixed("leica", {"barcode": _barcode(root, image.collection)})
    photographs = list(_photographs(tiff, root, images))
    return Layout(
        format="scn",
        levels=tuple(levels),
        description=tags.amended(description, barcode, {}),
        associated=dialect.photographs(photographs),
        unread=unread_of(name for name, _ in photographs),
        series=number,
        series_names=names,
    )


def _number(element: Element) -> int:
    return xml.integer(element, "ifd")


def _is_stored(tiff: Tiff, image: _Image) -> bool:
    try:
        _page(tiff, next(iter(image.pyramid[0].values())))
    except UnreadableError:
        return False
    return True


def _page(tiff: Tiff, element: Element) -> TiffPage:
    if (number := _number(element)) >= len(tiff.pages):
        raise UnreadableError(f"it ends before directory {number}, which its XML names")
    page = dialect.page_at(tiff, number)
    for name, size, tile in (
        ("sizeX", page.imagewidth, page.tilewidth),
        ("sizeY", page.imagelength, page.tilelength),
    ):
        if not 0 <= size - xml.integer(element, name, size) <= tile:
            raise UnreadableError(f"directory {number} differs from the size that its XML gives")
    return page


def _level(tiff: Tiff, name: str, planes: _Planes, level_count: int = 1) -> Level:
    channels, depth = (max(numbers) + 1 for numbers in zip(*planes, strict=True))
    axes, shape = dialect.leading_axes([("c", channels), ("z", depth)])
    found = {place: _page(tiff, dimension) for place, dimension in planes.items()}
    dialect.check_unwritten(channels * depth - len(found), found[min(found)], level_count)
    pages = [found.get((c, z)) for c in range(channels) for z in range(depth)]
    return read_level(name, pages, axes, shape)


def _photographs(
    tiff: Tiff, root: Element, others: Sequence[_Image]
) -> Iterator[tuple[str, Callable[[], Level]]]:
    def read_macro(image: _Image) -> Level:
        return _level(tiff, "macro", image.pyramid[0])

    def read_label(element: Element) -> Level:
        return read_level("label", [_page(tiff, element)])

    # A fluorescence slide has a macro image in each kind of light.
    for image in sorted(others, key=lambda image: image.illumination != "brightfield"):
        if image.is_macro:
            yield "macro", partial(read_macro, image)
    for element in root.iterfind(".//supplementalImage[@type='label']"):
        yield "label", partial(read_label, element)


def _describe(image: _Image, page: TiffPage, level: Level) -> Description:
    element, description = image.element, tags.describe(page, level)
    device = next(element.iterfind("device"), Element("device"))
    fields = {
        "aperture": xml.text_at(element, ".//numericalAperture"),
        "creation-date": xml.text_at(element, "creationDate"),
        "device-model": device.get("model"),
        "device-version": device.get("version"),
        "illumination-source": image.illumination,
        "objective": xml.text_at(element, ".//objective"),
    }
    spacing = (
        {"z": (text.positive(image.view("spacingZ")) or 0) / 1000} if "z" in level.axes else {}
    )
    corner = {}
    for axis, count in (("y", level.height), ("x", level.width)):
        size, offset = (image.view(name + axis.upper()) for name in ("size", "offset"))
        if size is not None and size >= 1:
            spacing[axis] = size / count / 1000
            if offset is not None and abs(offset) < 1e12:
                corner[axis] = offset / 1000
                fields[f"offset-{axis}"] = f"{offset:.0f}"
                fields[f"bounds-{axis}"] = f"{offset // (size / count):.0f}"
    channels = sorted(element.iterfind(".//channelSettings/channel"), key=_index)
    if page.samplesperpixel == 1 and len(channels) == channel_count(level.axes, level.shape):
        named = tuple(Channel(e.get("name"), as_colour(e.get("rgb"))) for e in channels)
        description = replace(description, channels=named)
    description = replace(description, name=element.get("name"))
    # The size of the view is rounded, so the resolution tags come first.
    spacing |= description.spacing
    description = tags.amended(description, dialect.prefixed("leica", fields), spacing)
    calibrations = dict(description.calibrations)
    for axis, edge in corner.items() if len(corner) == 2 else ():
        calibrations[axis] = Calibration.micrometres(spacing[axis], edge + spacing[axis] / 2)
    return replace(description, calibrations=calibrations)


def _index(channel: Element) -> float:
    return text.number(channel.get("index")) or 0


def _barcode(root: Element, collection: Element) -> str:
    barcode = xml.text_at(collection, "barcode") or collection.get("barcode", "")
    if root.get("xmlns") == _BASE64_BARCODES:
        with suppress(ValueError):
            return base64.b64decode(barcode, validate=True).decode()
    return barcode
