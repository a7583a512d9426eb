"""The images of an OME data set, as pyramids with each plane in its place on their axes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar
from xml.etree.ElementTree import Element

from tifffile import TIFF, TiffFrame, TiffPage

from gpuarrays.formats import limits, text, xml
from gpuarrays.formats.base import choose
from gpuarrays.formats.tiff import dialect
from gpuarrays.formats.tiff import unread as tiff_unread
from gpuarrays.formats.tiff.encoding import Pages, keyframe_of
from gpuarrays.formats.tiff.level import read_level
from gpuarrays.formats.tiff.ome import metadata, unread
from gpuarrays.formats.tiff.ome.dataset import Dataset
from gpuarrays.formats.tiff.ome.pages import Plane, runs_of
from gpuarrays.formats.tiff.ome.placement import placed
from gpuarrays.model import Choice, Layout, Level

_Pyramid = list[list[TiffPage | TiffFrame | None]]
T = TypeVar("T")


def read_layout(dataset: Dataset, series: Choice) -> Layout:
    document = dataset.document
    if not document.images or not (document.is_placed or dataset.is_one_file):
        raise xml.InvalidXmlError("its XML places no image in a TIFF file")
    own = dataset.own_image() if series is None else 0
    number = choose(dataset.files, series, document.names, own, len(document.photographs))
    image = document.images[number]
    layout = placed(_read(dataset, image), image)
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
    declared = _declared_sizes(pixels)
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
        sizes = _in_planes(declared, max(1, first.samplesperpixel))
        letters, shape = dialect.leading_axes(_unfolded(sizes, dataset.document.annotations(image)))
        planes = _place_planes(sizes, entries, runs)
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


def _declared_sizes(pixels: Element) -> dict[str, int]:
    """Of c, z and t, slowest first."""
    order = pixels.get("DimensionOrder", "").strip().upper()
    sizes = {axis: xml.integer(pixels, f"Size{axis}", 1) for axis in "TZC"}
    if 0 in sizes.values():
        raise xml.InvalidXmlError("its XML gives an axis the length 0")
    if order[:2] == "XY" and sorted(order[2:]) == sorted(sizes):
        return {axis: sizes[axis] for axis in reversed(order[2:])}
    if sum(size > 1 for size in sizes.values()) > 1:
        raise xml.InvalidXmlError(f"its XML gives the DimensionOrder {order!r:.40}")
    return sizes


def _in_planes(sizes: Mapping[str, int], samples: int) -> dict[str, int]:
    """SizeC counts samples. Writers get SamplesPerPixel wrong, so `samples` is the page's."""
    channels, left_over = divmod(sizes["C"], samples)
    return dict(sizes) if left_over else {**sizes, "C": channels}


def _place_planes(
    sizes: Mapping[str, int], entries: Sequence[Element], runs: Sequence[Sequence[T]]
) -> list[T | None]:
    """Each entry's run of planes, laid from its first c, z and t onwards."""
    starts: list[int | None] = [0] * len(entries)
    for axis, size in sizes.items():
        firsts = [xml.integer(entry, f"First{axis}", 0) for entry in entries]
        origin = int((min(firsts), max(firsts)) == (1, size))  # Some writers count from 1.
        # ImageJ keeps the entries of planes that it has cropped away.
        starts = [
            None if start is None or first - origin >= size else start * size + first - origin
            for start, first in zip(starts, firsts, strict=True)
        ]
    planes: list[T | None] = [None] * math.prod(sizes.values())
    for start, run in zip(starts, runs, strict=True):
        if start is not None:
            planes[start : start + len(run)] = run[: len(planes) - start]
    return planes


def _unfolded(sizes: Mapping[str, int], notes: Sequence[Element]) -> Iterator[tuple[str, int]]:
    """With the axes, such as angle or lifetime, that a Modulo annotation folds into c, z or t."""
    for axis, size in sizes.items():
        along = next((e for note in notes for e in note.iter(f"ModuloAlong{axis}")), None)
        if along is not None and (inner := _modulo_length(along)) and size % inner == 0:
            letter = TIFF.AXES_CODES.get(along.get("Type", ""), "Q").lower()
            yield axis.lower(), size // inner
            yield "q" if letter in "tczyxs" else letter, inner
        else:
            yield axis.lower(), size


def _modulo_length(along: Element) -> int:
    start, end = text.number(along.get("Start")), text.number(along.get("End"))
    if start is None or end is None:
        return len(along.findall("Label"))
    steps = (end - start) / (text.number(along.get("Step")) or 1)
    return math.floor(steps + 1e-6) + 1 if 0 <= steps < math.inf else 0
