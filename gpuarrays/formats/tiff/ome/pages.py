"""Fetches the directories that ``TiffData`` elements name, from one file at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from tifffile import TIFF, TiffFileError, TiffFrame, TiffPage

from gpuarrays.formats import xml
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.tiff import dialect
from gpuarrays.formats.tiff.encoding import keyframe_of
from gpuarrays.formats.tiff.file import Tiff, opened
from gpuarrays.formats.tiff.ome.dataset import Dataset
from gpuarrays.formats.tiff.ome.document import Source

_LAYOUT_TAGS = frozenset(
    TIFF.TAGS[name]
    for name in (
        *("ImageWidth", "ImageLength", "ImageDepth", "RowsPerStrip"),
        *("TileWidth", "TileLength", "TileDepth", "PlanarConfiguration"),
        *("SamplesPerPixel", "BitsPerSample", "SampleFormat", "ExtraSamples", "FillOrder"),
        *("Compression", "Predictor", "PhotometricInterpretation", "YCbCrSubSampling"),
    )
)
_MOST_SAMPLES = 1 << 16
_MOST_LEVELS = 64
_HEADER_BYTES = 8


class _Frames:
    """Reads a stack's directories quickly: of those that are alike, only the first in full.

    tifffile's own frames are taken on trust to be like their keyframe. These are compared.
    """

    def __init__(self, tiff: Tiff) -> None:
        self._tiff = tiff
        self._keyframes: dict[tuple[object, ...], TiffPage] = {}

    def at(self, offset: int, index: tuple[int, ...]) -> TiffPage | TiffFrame:
        tiff = self._tiff
        layout = tuple(self._layout(offset))
        if (keyframe := self._keyframes.get(layout)) is not None and not tiff.tiff.is_ndpi:
            # Given its keyframe, a frame would take the lengths of its tiles from there.
            own = TiffFrame(tiff, index, offset=offset)
            tiles = {"dataoffsets": own.dataoffsets, "databytecounts": own.databytecounts}
            if len(own.databytecounts) == len(keyframe.databytecounts):  # Else a page mends them.
                frame = TiffFrame(tiff, index, offset=offset, keyframe=keyframe, **tiles)
                frame.subifds, frame.jpegtables = own.subifds, own.jpegtables
                return frame
        tiff.filehandle.seek(offset)
        page = tiff.pages.first if index == (0,) else TiffPage(tiff, index=index)
        self._keyframes.setdefault(layout, page)
        return page

    def _layout(self, offset: int) -> Iterator[tuple[int, int | bytes]]:
        """The tags that say how pixels are stored, with their values."""
        file, inline = self._tiff.filehandle, 8 if self._tiff.is_bigtiff else 4
        for code, _, length, value in self._tiff.entries(offset):
            if code in _LAYOUT_TAGS and 2 * length <= inline:
                yield code, value
            elif code in _LAYOUT_TAGS:  # Those with several values are all of 16 bits.
                file.seek(min(value, file.size))
                yield code, file.read(2 * min(length, _MOST_SAMPLES))


@dataclass(frozen=True)
class Plane:
    pages: Sequence[TiffPage | TiffFrame]
    """One for each level, finest first."""
    cut_off: str = ""
    """The path of its file, if further levels lie beyond the end of that."""


@contextmanager
def runs_of(dataset: Dataset, entries: Sequence[Element], most: int) -> Iterator[list[list[Plane]]]:
    """For each entry, those of its first `most` planes that were written.

    The file of the first plane stays open, because tifffile reads most tags on demand.
    """
    by_source = defaultdict(list)
    for number, entry in enumerate(entries):
        by_source[Source.of(entry)].append(number)
    keys = {source: dataset.locate(source) for source in by_source}
    runs: list[list[Plane]] = [[] for _ in entries]
    total = 0
    with ExitStack() as first:
        for source, numbers in by_source.items():
            with ExitStack() as stack, _naming(dataset, source):
                stays_open = total == 0
                if (tiff := dataset.tiff) is None or tiff.key != keys[source]:
                    tiff = stack.enter_context(opened(dataset.files, keys[source]))
                    dataset.check_member(tiff, source)
                planes: dict[int, Plane] = {}
                frames = _Frames(tiff)
                for number in numbers:
                    span = _span(tiff, entries[number], most)
                    if (total := total + len(span)) > dialect.MOST_PLANES:
                        raise UnreadableError(f"its XML lists over {dialect.MOST_PLANES} planes")
                    planes |= {n: _plane(tiff, frames, n) for n in span if n not in planes}
                    runs[number] = [planes[n] for n in span]
                if stays_open:
                    first.enter_context(stack.pop_all())
                elif tiff is not dataset.tiff:
                    _detach(tiff, [page for plane in planes.values() for page in plane.pages])
        yield runs


@contextmanager
def _naming(dataset: Dataset, source: Source) -> Iterator[None]:
    try:
        yield
    except (UnreadableError, TiffFileError) as error:
        if dataset.is_one_file or not source.name:
            raise
        raise UnreadableError(f"it needs the file {source.name!r}, but {error}") from None


def _span(tiff: Tiff, entry: Element, most: int) -> range:
    """An entry means one directory if it says which, and else all. Old files say NumPlanes."""
    start, stored = xml.integer(entry, "IFD", 0), len(tiff.directories)
    count = xml.integer(entry, "PlaneCount", xml.integer(entry, "NumPlanes", 1))
    if not {"IFD", "PlaneCount", "NumPlanes"} & entry.attrib.keys():
        count = most
    stop = start + min(count, most)
    # An acquisition that was stopped ends properly, and its other planes were never written.
    if stop > max(start, stored) and tiff.has_lost_pages:
        raise UnreadableError(f"it is cut off before directory {max(start, stored)}")
    return range(start, min(stop, stored))


def _plane(tiff: Tiff, frames: _Frames, number: int) -> Plane:
    base, size = frames.at(tiff.directories[number], (number,)), tiff.key.size
    offsets = (base.subifds or ())[:_MOST_LEVELS]
    reduced = [
        frames.at(at, (number, n)) for n, at in enumerate(offsets) if _HEADER_BYTES <= at < size
    ]
    reduced = [page for page in reduced if dialect.is_smaller(keyframe_of(page), keyframe_of(base))]
    reduced.sort(key=lambda page: -page.size)
    return Plane([base, *reduced], tiff.key.path * (max(offsets, default=0) >= size))


def _detach(tiff: Tiff, pages: Sequence[TiffPage | TiffFrame]) -> None:
    """Make pages usable once their file is closed, and cheap to keep."""
    for page in pages:
        _ = keyframe_of(page).decode  # To choose a JPEG decoder, tifffile looks at the first tile.
    # Each of a thousand files may repeat megabytes of XML.
    first = tiff.pages.first
    first.description = ""
    if "ImageDescription" in first.tags:
        del first.tags["ImageDescription"]
