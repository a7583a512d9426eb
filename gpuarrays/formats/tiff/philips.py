"""Philips TIFF. Each level is padded to whole tiles, so its size does not tell its downsample."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray
from tifffile import TiffPage

from gpuarrays.errors import CorruptTileError
from gpuarrays.formats import text, xml
from gpuarrays.formats.base import UnreadableError, choose
from gpuarrays.formats.tiff import dialect, tags
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.level import read_level
from gpuarrays.model import (
    Choice,
    Delegated,
    DelegatedLevel,
    Description,
    Layout,
    Level,
    Region,
    TiledLevel,
    TileTable,
    grid_shape,
)

_IMAGES = "Attribute[@Name='PIM_DP_SCANNED_IMAGES']/Array/DataObject"
_LEVELS = "PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"
_SPACING = "DICOM_PIXEL_SPACING"
_PHOTOGRAPHS = ("label", "macro")
_MOST_PHOTOGRAPH_PIXELS = 1 << 26

_Fields = Mapping[str, str]


def recognises(tiff: Tiff) -> bool:
    """libvips copies the XML to files whose levels are not padded, but not the software's name."""
    page = tiff.pages.first
    if not (page.is_tiled and (software := tags.text_of(page, "Software")).startswith("Philips")):
        return False
    root = xml.peek(tags.text_of(page))
    return software.startswith("Philips DP") or root.get("ObjectType") == "DPUfsImport"


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    choose(tiff.files, series)
    pages = dialect.all_pages(tiff)
    try:
        root = xml.parse(tags.text_of(pages[0]))
    except xml.InvalidXmlError:
        root = Element("DataObject")
    images = {_fields(e).get("PIM_DP_IMAGE_TYPE"): e for e in reversed(root.findall(_IMAGES))}
    scan = images.get("WSI", root)
    listed = [_fields(e) for e in scan.iterfind(f"Attribute[@Name='{_LEVELS}']/Array/DataObject")]

    tiled = [page for page in pages if page.is_tiled and not _photograph_name(page)]
    factors = _declared_downsamples(listed, tiled) or _halvings(tiled)
    base = read_level("level 0", tiled[:1])
    reduced = [
        _resized(read_level(f"level {n}", [tiled[n]]), base.height // f, base.width // f)
        for n, f in enumerate(factors[1:], 1)
    ]
    if any(level.axes != base.axes for level in reduced):
        raise UnreadableError("its levels differ in their axes")
    return Layout(
        format="philips",
        levels=(base, *reduced),
        description=_describe(tiled[0], base, _fields(root) | _fields(scan), listed),
        associated=dialect.photographs(_photographs(pages, images)),
        downsamples=tuple(map(float, factors)),
    )


def _fields(parent: Element) -> dict[str, str]:
    return {e.get("Name", ""): (e.text or "").strip() for e in parent.iterfind("Attribute")}


def _spacing(fields: _Fields) -> dict[str, float]:
    """In micrometres. The file gives millimetres, between rows and then between columns."""
    values = map(text.positive, fields.get(_SPACING, "").replace('"', " ").split())
    steps = [1000 * value for value in values if value and value < 1e6]
    return dict(zip("yx", steps, strict=True)) if len(steps) == 2 else {}


def _declared_downsamples(listed: Sequence[_Fields], pages: Sequence[TiffPage]) -> list[int]:
    """None at all unless the pages bear them out. The spacings have few digits, so they round."""
    spacings = [sum(_spacing(fields).values()) for fields in listed[: len(pages)]]
    if len(spacings) < len(pages) or min(spacings) < 1e-6:
        return []
    factors = [round(spacing / spacings[0]) for spacing in spacings]
    rising = factors == sorted(set(factors)) and factors[0] == 1
    fit = rising and all(
        _fits(p, pages[0], f, slack=2) for p, f in zip(pages, factors, strict=True)
    )
    return factors if fit else []


def _halvings(pages: Sequence[TiffPage]) -> list[int]:
    """Philips halves each level. Those that do not look it are left out, as they have no scale."""
    factors = [1]
    while len(factors) < len(pages) and _fits(pages[len(factors)], pages[0], 2 * factors[-1]):
        factors.append(2 * factors[-1])
    return factors


def _fits(page: TiffPage, base: TiffPage, factor: int, slack: int = 0) -> bool:
    """Whether a page has as many tiles each way as `base` needs when reduced, within `slack`."""
    if min(tile := (page.tilelength, page.tilewidth)) < 1:
        return False
    needed = grid_shape((-(-base.imagelength // factor), -(-base.imagewidth // factor)), tile)
    stored = grid_shape((page.imagelength, page.imagewidth), tile)
    return all(abs(a - b) <= slack for a, b in zip(needed, stored, strict=True))


def _resized(level: Level, height: int, width: int) -> Level:
    """Cut off the padding. Where a level lacks a last row of tiles, they count as never written."""
    assert isinstance(level, TiledLevel)
    table = level.index
    assert isinstance(table, TileTable)
    if isinstance(level.encoding, Delegated):  # tifffile knows only as many tiles as are stored.
        height, width = min(height, level.height), min(width, level.width)
    shape = list(level.shape)
    shape[level.y_axis], shape[level.x_axis] = size = max(1, height), max(1, width)
    down, across = grid_shape(size, level.tile_shape)
    padding = (0, 0), (0, max(0, down - level.grid[1])), (0, max(0, across - level.grid[2]))
    offsets, lengths = (
        np.pad(column[:, :down, :across], padding) for column in (table.offsets, table.lengths)
    )
    index = replace(table, offsets=offsets, lengths=lengths)
    return replace(level, shape=tuple(shape), index=index)


def _describe(page: TiffPage, base: Level, scan: _Fields, listed: Sequence[_Fields]) -> Description:
    description = tags.describe(page, base)
    # The XML holds a picture of the label, which must not travel with the metadata.
    kept = {k: v for k, v in description.properties.items() if k != "tiff.ImageDescription"}
    fields = {name: value for name, value in scan.items() if name != "PIM_DP_IMAGE_DATA"}
    for n, level in enumerate(listed):
        fields |= {f"{_LEVELS}[{n}].{name}": value for name, value in level.items()}
    # The spacing of the scan is the measured one. Those of the levels are nominal.
    spacing = _spacing(scan) or _spacing(listed[0] if listed else {})
    properties = dialect.prefixed("philips", fields)
    return tags.amended(replace(description, properties=kept), properties, spacing)


def _photograph_name(page: TiffPage) -> str | None:
    start = tags.text_of(page)[:5].lower()
    return start if page.index and start in _PHOTOGRAPHS else None


def _photographs(
    pages: Sequence[TiffPage], images: Mapping[str | None, Element]
) -> Iterator[tuple[str, Callable[[], Level]]]:
    for page in pages:
        if name := _photograph_name(page):
            yield name, partial(read_level, name, [page])
    for name in _PHOTOGRAPHS:
        if (image := images.get(f"{name.upper()}IMAGE")) is not None:
            yield name, partial(_embedded, name, _fields(image).get("PIM_DP_IMAGE_DATA", ""))


def _embedded(name: str, encoded: str) -> Level:
    """A JPEG stream in base 64."""
    import simplejpeg

    try:
        stream = base64.b64decode(encoded.encode("ascii", "ignore") + b"==")
        height, width, *_ = simplejpeg.decode_jpeg_header(stream)
    except (ValueError, KeyError) as error:
        raise UnreadableError(f"the {name} is not a JPEG image: {error}") from None
    if not 0 < height * width <= _MOST_PHOTOGRAPH_PIXELS:
        raise UnreadableError(f"the {name} claims {width} x {height} pixels")

    def read(region: Region) -> NDArray[Any]:
        try:
            return np.ascontiguousarray(simplejpeg.decode_jpeg(stream, strict=True)[region.key])
        except ValueError as error:
            raise CorruptTileError(str(error)) from None

    shape = height, width, 3
    return DelegatedLevel(
        name, "yxc", shape, np.dtype("u1"), 255, shape, "jpeg", "simplejpeg", read
    )
