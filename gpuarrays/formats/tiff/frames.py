"""Reads a stack's directories quickly: of those that are alike, only the first in full."""

import struct
from collections.abc import Iterator

from tifffile import TIFF, TiffFileError, TiffFrame, TiffPage

from gpuarrays.formats.tiff.file import Tiff

_LAYOUT_TAGS = frozenset(
    TIFF.TAGS[name]
    for name in (
        *("ImageWidth", "ImageLength", "ImageDepth", "RowsPerStrip"),
        *("TileWidth", "TileLength", "TileDepth", "PlanarConfiguration"),
        *("SamplesPerPixel", "BitsPerSample", "SampleFormat", "ExtraSamples", "FillOrder"),
        *("Compression", "Predictor", "PhotometricInterpretation", "YCbCrSubSampling"),
    )
)
_LARGEST_COUNT = 1 << 16
"""Of a directory's entries, or of a pixel's samples."""


class Frames:
    """tifffile's own frames are taken on trust to be like their keyframe. These are compared."""

    def __init__(self, tiff: Tiff) -> None:
        self._tiff = tiff
        self._keyframes: dict[tuple[bytes, ...], TiffPage] = {}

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

    def _layout(self, offset: int) -> Iterator[bytes]:
        """The entries that say how pixels are stored, with their values."""
        file, form = self._tiff.filehandle, self._tiff.tiff
        order, width = form.byteorder, "Q" if form.is_bigtiff else "I"
        field = struct.calcsize(width)
        file.seek(offset)
        try:
            (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
            data = file.read(min(count, _LARGEST_COUNT) * form.tagsize)
            entries = struct.iter_unpack(f"{order}HH{width}{field}s", data)
        except struct.error:
            raise TiffFileError(f"its directory at offset {offset} is cut off") from None
        for code, _, length, value in entries:
            if code in _LAYOUT_TAGS:
                if 2 * length > field:  # Those with several values are all of 16 bits.
                    file.seek(min(struct.unpack(order + width, value)[0], file.size))
                    value = file.read(2 * min(length, _LARGEST_COUNT))
                yield code.to_bytes(2) + value
