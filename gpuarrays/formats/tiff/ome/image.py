"""The images of an OME data set, as pyramids."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from xml.etree.ElementTree import Element

from tifffile import TiffFrame, TiffPage

from gpuarrays.formats import limits, xml
from gpuarrays.formats.base import choose
from gpuarrays.formats.tiff import dialect
from gpuarrays.formats.tiff import unread as tiff_unread
from gpuarrays.formats.tiff.encoding import Pages, keyframe_of
from gpuarrays.formats.tiff.level import read_level
from gpuarrays.formats.tiff.ome import axes, metadata, unread
from gpuarrays.formats.tiff.ome.dataset import Dataset
from gpuarrays.formats.tiff.ome.pages import Plane, runs_of
from gpuarrays.model import Choice, Layout, Level

_Pyramid = list[list[TiffPage | TiffFrame | None]]


def read_layout(dataset: Dataset, series: Choice) -> Layout:
    document = dataset.document
    if not document.images or not (document.is_placed or dataset.is_one_file):
        raise xml.InvalidXmlError("its XML places no image in a TIFF file")
    own = dataset.own_image() if series is None else 0
    number = choose(dataset.files, series, document.names, own, len(document.photographs))
    layout = _read(dataset, image := document.images[number])
    names = [channel.name for channel in layout.description.channels]
    phrases = (*layout.unread, *unread.in_image(image, names), *document.unread)
    return replace(
        layout,
        associated=dialect.photographs(_photographs(dataset, image)),
        companions=() if dataset.home == dataset.files.main else (dataset.home,),
        series=number,
        series_names=document.names,
        plate=document.plate,
        unread=tuple(dict.fromkeys(phrases)),
    )


def _read(dataset: Dataset, image: Element, name: str | None = None) -> Layout:
    """With a `name`, only the full resolution."""
    pixels = image.findall("Pixels")[0]
    declared = axes.declared_sizes(pixels)
    height, width = (xml.integer(pixels, f"Size{axis}") for axis in "YX")
    limits.check_shape("its XML", (*declared.values(), max(1, height), max(1, width)))
    entries = pixels.findall("TiffData") or [Element("TiffData")]
    with runs_of(dataset, entries, math.prod(declared.values())) as runs:
        if (first := next((keyframe_of(run[0].pages[0]) for run in runs if run), None)) is None:
            raise xml.InvalidXmlError("none of the planes in its XML was written")
        # A tool that crops or shrinks an image may copy the XML, which then describes another.
        if (first.imagelength, first.imagewidth) != (height, width):
            raise xml.InvalidXmlError(
                f"its XML gives planes of {width} x {height} pixels, "
                f"and they have {first.imagewidth} x {first.imagelength}"
            )
        sizes = axes.in_planes(declared, max(1, first.samplesperpixel))
        letters, shape = dialect.leading_axes(
            axes.unfolded(sizes, dataset.document.annotations(image))
        )
        planes = axes.place(sizes, entries, runs)
        depth = min((len(plane.pages) for plane in planes if plane), default=0)
        if not depth:
            raise xml.InvalidXmlError("its XML places every plane outside the image")
        dialect.check_unwritten(sum(plane is None for plane in planes), first, depth)
        pyramid = _pyramid(planes, depth)
        if len(pyramid) == 1:
            pyramid += _following_levels(dataset, pyramid[0])
        levels = tuple(
            read_level(name or f"level {n}", pages, letters, shape)
            for n, pages in enumerate(pyramid[: 1 if name else None])
        )
        description = metadata.describe(dataset.document, image, first, levels[0])
        lost = tuple(_unread_pages(dataset, pyramid, first))
        if "ColorMap" in first.tags and not any(each.colour for each in description.channels):
            lost += ("the palette",)
    cut_off = max((plane.cut_off for run in runs for plane in run), default="")
    return Layout("ome-tiff", levels, description, cut_off=cut_off, unread=lost)


def _unread_pages(dataset: Dataset, pyramid: _Pyramid, first: TiffPage) -> Iterator[str]:
    if any(page is None for page in pyramid[0]):
        yield "which planes were never written: they are background"
    yield from tiff_unread.of(first)
    if len(first.subifds or ()) >= len(pyramid):
        yield "the SubIFDs that are no levels"
    if (tiff := dataset.tiff) is not None and dataset.is_one_file:
        if len(dataset.document.images) == 1:
            used = {page.offset for level in pyramid for page in level if page is not None}
            has_others = not used.issuperset(tiff.directories)
        else:
            has_others = len(tiff.directories) > dataset.document.most_planes
        if has_others:
            yield "the pages that its XML does not list"


def _pyramid(planes: Sequence[Plane | None], depth: int) -> _Pyramid:
    """A level that some plane lacks is left out, where background would hide that plane."""
    written = [plane for plane in planes if plane]
    pyramid: _Pyramid = []
    for n in range(depth):
        if n == 0 or len({keyframe_of(plane.pages[n]).shaped for plane in written}) == 1:
            pyramid.append([plane.pages[n] if plane else None for plane in planes])
    return pyramid


def _following_levels(dataset: Dataset, base: Pages) -> _Pyramid:
    """libvips, unless told otherwise, appends the levels as pages that the XML does not list."""
    tiff, first = dataset.tiff, None if base[0] is None else keyframe_of(base[0])
    if tiff is None or first is None or not dataset.is_one_file:
        return []
    in_order = all(page is not None and page.index == n for n, page in enumerate(base))
    if not (in_order and first.is_tiled and len(dataset.document.described) == 1):
        return []
    pyramid: _Pyramid = []
    rest = (dialect.page_at(tiff, n) for n in range(len(base), len(tiff.directories)))
    for run in dialect.runs_of_one_size(rest):
        if len(run) == len(base) and run[0].is_tiled and dialect.is_reduction(run[0], first):
            pyramid.append([*run])
            first = run[0]
    return pyramid


def _photographs(dataset: Dataset, shown: Element) -> Iterator[tuple[str, Callable[[], Level]]]:
    def read(image: Element, name: str) -> Level:
        return _read(dataset, image, name).levels[0]

    named = reversed(dataset.document.photographs.items())
    first_of_each = {name: image for image, name in named if image is not shown}
    return ((name, partial(read, image, name)) for name, image in first_of_each.items())
