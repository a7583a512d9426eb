"""One level of a TIFF pyramid: its axes, tile index and encoding."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage, TiffPageSeries

from gpuarrays.formats import aperio
from gpuarrays.model import Delegated, Encoding, Jpeg, Raw, TiledLevel, TileTable

_JPEG_CODES = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_STRIP_BYTES = 1 << 20


class UnreadableError(Exception):
    """The reason why an image cannot be read. The caller adds the file's name."""


def read_level(series: TiffPageSeries, name: str) -> TiledLevel:
    page = series.keyframe
    pages = list(series)
    _check(page, pages, name)
    assert page.dtype is not None
    if page.is_tiled:
        tile_shape = (page.tilelength, page.tilewidth)
    else:
        tile_shape = (min(page.rowsperstrip, page.imagelength) or page.imagelength, page.imagewidth)
    grid = (
        page.shaped[0],
        math.ceil(page.imagelength / tile_shape[0]),
        math.ceil(page.imagewidth / tile_shape[1]),
    )

    def index(values: Sequence[int]) -> NDArray[np.int64]:
        count = math.prod(grid)
        # Spare tiles mean that the width is wrong, and with it every tile's place.
        if len(values) < count or (page.is_tiled and any(values[count:])):
            raise UnreadableError(f"{name} needs {count} tiles, and its index lists {len(values)}")
        return np.array(values[:count], np.uint64).astype(np.int64).reshape(grid)

    absent = (0,) * len(page.dataoffsets)
    offsets = [index(absent if other is None else other.dataoffsets) for other in pages]
    lengths = [index(absent if other is None else other.databytecounts) for other in pages]
    if series.is_truncated and page.is_contiguous:
        # One directory stands for a whole stack of uncompressed pages, as in ImageJ's large files.
        offsets = [offsets[0] + n * page.nbytes for n in range(series.size // page.size)]
        lengths *= len(offsets)
    axes, shape = _dimensions(series, len(offsets))
    table = TileTable(np.concatenate(offsets), np.concatenate(lengths))
    level = TiledLevel(
        name=name,
        axes=axes,
        shape=shape,
        dtype=page.dtype.newbyteorder("="),
        tile_shape=tile_shape,
        index=table,
        encoding=_encoding(page, pages),
        background=_background(page),
    )
    raw_strips = isinstance(level.encoding, Raw) and not page.is_tiled
    return _in_thin_strips(level, table) if raw_strips else level


def _in_thin_strips(level: TiledLevel, table: TileTable) -> TiledLevel:
    """Index uncompressed strips as thinner ones, so that a region need not read a whole one."""
    rows, width = level.tile_shape
    row_bytes = level.tile_bytes // rows
    thin = min(rows, max(1, _STRIP_BYTES // row_bytes))
    if rows < level.height:
        thin = next(n for n in range(thin, 0, -1) if rows % n == 0)
    strip, row = np.divmod(np.arange(0, level.height, thin), rows)
    skip = (row * row_bytes)[:, None]
    offsets, lengths = table.offsets[:, strip], table.lengths[:, strip]
    # What lies beyond a short strip is too short in turn, and not absent.
    parts = np.where(lengths > 0, (lengths - skip).clip(1, thin * row_bytes), lengths)
    offsets = np.where(offsets > 0, offsets + skip, offsets)
    return replace(level, tile_shape=(thin, width), index=TileTable(offsets, parts))


def decodes_to_rgb(page: TiffPage) -> bool:
    interleaved_jpeg = page.compression in _JPEG_CODES and page.planarconfig == PLANARCONFIG.CONTIG
    return (
        page.photometric == PHOTOMETRIC.RGB
        or (page.photometric == PHOTOMETRIC.YCBCR and interleaved_jpeg)
        or aperio.is_jpeg2000(page)
    )


def _check(page: TiffPage, pages: Sequence[Any], name: str) -> None:
    """Refuse at once what would otherwise fail at every tile, or be misread."""
    if page.dtype is None:
        raise UnreadableError(f"{name} has {page.bitspersample}-bit samples of an unknown type")
    if 0 in page.shaped:
        raise UnreadableError(f"{name} has no pixels")
    if page.compression != COMPRESSION.NONE and page.compression not in TIFF.DECOMPRESSORS:
        raise UnreadableError(f"{name} has compression {page.compression!r}, which has no decoder")
    if page.is_subsampled and page.compression not in TIFF.IMAGE_COMPRESSIONS:
        raise UnreadableError(f"{name} has subsampled chroma outside JPEG, which is not supported")
    if page.imagedepth > 1:
        raise UnreadableError(f"{name} uses the ImageDepth tag, which is not supported")
    if any(other is not None and other.parent is not page.parent for other in pages):
        raise UnreadableError(f"{name} is spread over several files, which is not supported")


def _dimensions(series: TiffPageSeries, page_count: int) -> tuple[str, tuple[int, ...]]:
    """The axes that count pages, followed by those of a page."""
    page = series.keyframe
    if series.size != page_count * page.size:
        raise UnreadableError(
            f"its metadata gives the shape {series.shape}, "
            f"but it has {page_count} pages of shape {page.shape}"
        )
    leading = len(series.shape) - page.ndim
    axes, shape = series.axes[:leading], series.shape[:leading]
    if series.shape[leading:] != page.shape or set(axes) & set("YXS"):
        axes, shape = ("Q", (page_count,)) if page_count > 1 else ("", ())
    axes = (axes + page.axes).lower()
    return axes if "c" in axes else axes.replace("s", "c"), (*shape, *page.shape)


def _encoding(page: TiffPage, pages: Sequence[Any]) -> Encoding:
    assert page.dtype is not None
    whole_bytes = page.bitspersample == 8 * page.dtype.itemsize and page.sampleformat != 5
    if (
        page.compression == COMPRESSION.NONE
        and whole_bytes
        and page.predictor == page.fillorder == 1
    ):
        native = "<" if sys.byteorder == "little" else ">"
        return Raw(swapped=page.parent.byteorder != native)

    # Each page has tables of its own, which its planes share.
    tables = tuple(
        getattr(other, "jpegtables", None) or b"" for other in pages for _ in range(page.shaped[0])
    )
    colours = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    grey_or_colour = page.shaped[-1] == 1 or (page.shaped[-1] == 3 and page.photometric in colours)
    plain_jpeg = page.compression == COMPRESSION.JPEG and page.jpegheader is None
    if plain_jpeg and grey_or_colour and whole_bytes and page.dtype == np.uint8:
        return Jpeg(tables, ycbcr=page.photometric == PHOTOMETRIC.YCBCR)
    return _through_tifffile(page, tables)


def _through_tifffile(page: TiffPage, tables: Sequence[bytes]) -> Delegated:
    decode_segment, header = page.decode, page.jpegheader
    maybe_ycbcr = aperio.is_jpeg2000(page) and page.compression == COMPRESSION.APERIO_JP2000_YCBC
    is_jpeg, per_page = page.compression == COMPRESSION.JPEG, math.prod(page.chunked)

    def tables_for(number: int) -> bytes:
        return (
            tables[number // per_page * page.shaped[0]] if page.compression in _JPEG_CODES else b""
        )

    def decode(data: bytes, number: int) -> NDArray[Any]:
        shared = tables_for(number) or None
        segment = decode_segment(data, number % per_page, jpegtables=shared, jpegheader=header)[0]
        assert segment is not None
        return aperio.jpeg2000_to_rgb(data, segment[0]) if maybe_ycbcr else segment[0]

    def whole_jpeg(data: bytes, number: int) -> bytes:
        if header:  # The tile is one restart interval, and ends in the marker of the next.
            return header + data[:-2]
        return data[:2] + tables_for(number)[2:-2] + data[2:]

    name = COMPRESSION(page.compression).name.lower().replace("none", "packed")
    return Delegated(name, decode, whole_jpeg if is_jpeg else None)


def _background(page: TiffPage) -> float:
    if "GDAL_NODATA" not in page.tags and decodes_to_rgb(page) and page.dtype == np.uint8:
        return 255  # Glass, on a brightfield slide.
    return page.nodata
