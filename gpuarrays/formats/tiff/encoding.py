"""How the tiles of TIFF pages are encoded."""

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffFrame, TiffPage

from gpuarrays.bitstreams import jpeg2000, pictures
from gpuarrays.bitstreams.jpeg import check_scan
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.model import Compressed, Delegated, Encoding, Jpeg, Jpeg2000, Raw

Pages: TypeAlias = Sequence[TiffPage | TiffFrame | None]
"""The pages of a level, in C order. None stands for one that was never written."""

_JPEG_CODES = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_APERIO_CODES = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB)
_JPEG2000_CODES = (*_APERIO_CODES, COMPRESSION.JPEG_2000_LOSSY, COMPRESSION.JPEG2000)
CODECS: dict[int, Any] = {
    COMPRESSION.LZW: "lzw",
    COMPRESSION.ADOBE_DEFLATE: "deflate",
    COMPRESSION.DEFLATE: "deflate",
    COMPRESSION.ZSTD: "zstd",
    COMPRESSION.ZSTD_DEPRECATED: "zstd",
    COMPRESSION.PACKBITS: "packbits",
    COMPRESSION.LZMA: "lzma",
}
_INTO_A_BUFFER: dict[int, str] = {
    COMPRESSION.JPEGXL: "jpegxl_decode",
    COMPRESSION.JPEGXL_DNG: "jpegxl_decode",
    COMPRESSION.JPEGXR: "jpegxr_decode",
    COMPRESSION.JPEGXR_NDPI: "jpegxr_decode",
}
"""These refuse a stream that is larger than their buffer, before they decode it."""
_PREDICTORS: dict[int, Any] = {1: "none", 2: "integer", 3: "float"}
_PREDICTED_KINDS = {"none": "iufc", "integer": "iuf", "float": "f"}


def keyframe_of(page: TiffPage | TiffFrame) -> TiffPage:
    """tifffile reads few tags of a frame, and takes the rest from its keyframe."""
    assert page.keyframe is not None
    return page.keyframe


def distinct_keyframes(pages: Pages) -> list[TiffPage]:
    keyframes = (keyframe_of(page) for page in pages if page is not None)
    return list({id(each): each for each in keyframes}.values())


def encoding_of(page: TiffPage, pages: Pages) -> Encoding:
    """`page` is the one that stands for them all."""
    assert page.dtype is not None
    if any(other.hash != page.hash for other in distinct_keyframes(pages)):
        return through_tifffile(page, pages)
    whole_bytes = page.bitspersample == 8 * page.dtype.itemsize and page.sampleformat != 5
    if whole_bytes and page.fillorder == 1 and (lossless := _lossless(page)):
        return lossless
    if page.compression in _JPEG2000_CODES and Jpeg2000.holds(page.dtype, page.shaped[-1]):
        return Jpeg2000(ycbcr=_is_ycbcr_jpeg2000(page))

    colours = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    grey_or_colour = page.shaped[-1] == 1 or (page.shaped[-1] == 3 and page.photometric in colours)
    plain_jpeg = page.compression == COMPRESSION.JPEG and page.jpegheader is None
    if plain_jpeg and grey_or_colour and whole_bytes and page.dtype == np.uint8:
        # Each page has tables of its own, which its planes share.
        tables = tuple(_tables(other) for other in pages for _ in range(math.prod(page.shaped[:2])))
        return Jpeg(tables, ycbcr=page.photometric == PHOTOMETRIC.YCBCR)
    return through_tifffile(page, pages)


def _lossless(page: TiffPage) -> Raw | Compressed | None:
    assert page.dtype is not None
    swapped = page.parent.byteorder != ("<" if sys.byteorder == "little" else ">")
    if page.compression == COMPRESSION.NONE:
        return Raw(swapped)  # As libtiff has it, a predictor belongs to a compressor.
    codec, predictor = CODECS.get(page.compression), _PREDICTORS.get(page.predictor)
    if codec and predictor and page.dtype.kind in _PREDICTED_KINDS[predictor]:
        return Compressed(codec, Raw(swapped, predictor))
    return None


def through_tifffile(page: TiffPage, pages: Pages) -> Delegated:
    """Each page is decoded in its own way."""
    keyframes = [page if other is None else keyframe_of(other) for other in pages]
    decoders, tables = [each.decode for each in keyframes], [*map(_tables, pages)]
    assert page.dtype is not None
    dtype = page.dtype
    header, per_page = page.jpegheader, math.prod(page.chunked)
    *_, rows, columns = page.tile or (page.rowsperstrip, page.imagewidth)
    shape = (rows, columns, page.shaped[-1])
    size = math.prod(shape) * dtype.itemsize
    ycbcr = _is_ycbcr_jpeg2000(page)

    def decode(data: bytes, number: int) -> NDArray[Any]:
        at, index = divmod(number, per_page)
        if (compression := keyframes[at].compression) in _INTO_A_BUFFER:
            return _into_a_buffer(_INTO_A_BUFFER[compression], data, size)
        if compression == COMPRESSION.LERC and dtype.kind == "f":
            return _lerc_floats(data, size)
        if compression in TIFF.IMAGE_COMPRESSIONS:
            pictures.check_size(data, shape)
        if compression == COMPRESSION.JPEG:  # tifffile's decoder hides damage.
            # With a header, the tile is one restart interval, and ends in the marker of the next.
            check_scan(header + data[:-2] if header else data[:2] + tables[at][2:-2] + data[2:])
        segment = decoders[at](data, index, jpegtables=tables[at] or None, jpegheader=header)[0]
        assert segment is not None
        return jpeg2000.ycbcr_to_rgb(data, segment[0]) if ycbcr else segment[0]

    name = COMPRESSION(page.compression).name.lower().replace("none", "packed")
    return Delegated(name, decode)


def _into_a_buffer(decoder: str, data: bytes, size: int) -> NDArray[Any]:
    try:
        return np.atleast_3d(getattr(imagecodecs, decoder)(data, out=bytearray(size)))
    except (TypeError, ValueError) as error:
        if "buffer is smaller" not in str(error):
            raise
        raise ValueError(f"it inflates past its size of {size} bytes") from None


def _lerc_floats(data: bytes, size: int) -> NDArray[Any]:
    """libtiff stores NaN as a mask, which tifffile ignores."""
    room: Any = bytearray(size)
    pixels, valid = imagecodecs.lerc_decode(data, masks=True, out=room)
    if valid is not None:
        pixels[~valid] = np.nan
    # A NaN in only some of a pixel's samples makes libtiff store them as planes.
    return np.atleast_3d(np.moveaxis(pixels, 0, -1) if np.ndim(valid) == 3 else pixels)


def decodes_to_rgb(page: TiffPage) -> bool:
    interleaved_jpeg = page.compression in _JPEG_CODES and page.planarconfig == PLANARCONFIG.CONTIG
    return (
        page.photometric == PHOTOMETRIC.RGB
        or (page.photometric == PHOTOMETRIC.YCBCR and interleaved_jpeg)
        or _is_aperio_jpeg2000(page)
        or _is_ycbcr_jpeg2000(page)
    )


def _is_aperio_jpeg2000(page: TiffPage) -> bool:
    """Other writers reuse Aperio's codes, for plain RGB."""
    is_coded = page.compression in _APERIO_CODES and page.shaped[-1] == 3
    return is_coded and cast(Tiff, page.parent).is_aperio


def _is_ycbcr_jpeg2000(page: TiffPage) -> bool:
    if _is_aperio_jpeg2000(page):
        return page.compression == COMPRESSION.APERIO_JP2000_YCBC
    is_coded = page.compression in _JPEG2000_CODES and page.shaped[-1] == 3
    return is_coded and page.photometric == PHOTOMETRIC.YCBCR and page.dtype == np.uint8


def _tables(page: TiffPage | TiffFrame | None) -> bytes:
    return getattr(page, "jpegtables", None) or b""
