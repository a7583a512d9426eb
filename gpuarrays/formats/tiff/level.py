"""One level of a TIFF pyramid: its axes and its tile index."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import cast

import numpy as np
from tifffile import COMPRESSION, TIFF, TiffPage

from gpuarrays.formats import limits
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.tiff import tags
from gpuarrays.formats.tiff.encoding import (
    CODECS,
    Pages,
    decodes_to_rgb,
    distinct_keyframes,
    encoding_of,
)
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.strips import band_rows, in_bands
from gpuarrays.model import (
    Compressed,
    Delegated,
    Jpeg2000,
    Level,
    Raw,
    TiledLevel,
    TileTable,
    grid_shape,
)
from gpuarrays.model.tiles import Column

_MOST_PADDED_PIXELS = 1 << 20
_MAP_TAGS = ("GeoKeyDirectoryTag", "ModelTiepointTag", "ModelTransformationTag")
_BEST_RATIO = 1 << 16
"""zstd reaches half of that on a blank tile."""


def read_level(name: str, pages: Pages, axes: str = "", shape: Sequence[int] = ()) -> Level:
    """`axes` and `shape` are those that count the pages, and come before a page's own.

    The pages may lie in several files. A single one may stand for a whole stack of uncompressed
    pages that follow it, as in ImageJ's large files.
    """
    if not (keyframes := distinct_keyframes(pages)):
        raise UnreadableError(f"{name} has no page")
    for each in keyframes:
        _check(name, each)
    if len({(each.shaped, each.dtype, _tile_shape(each)) for each in keyframes}) > 1:
        raise UnreadableError(f"the pages of {name} differ in their size, type or tiles")
    page = keyframes[0]
    assert page.dtype is not None
    limits.check_shape(name, (*shape, *page.shape))
    axes += page.axes.lower()
    table = _table(name, page, pages, math.prod(shape))
    level = TiledLevel(
        name=name,
        axes=axes if "c" in axes else axes.replace("s", "c"),
        shape=(*shape, *page.shape),
        dtype=page.dtype.newbyteorder("="),
        tile_shape=_tile_shape(page),
        index=table,
        encoding=encoding_of(page, pages),
        background=_background(page),
    )
    _check_lengths(level, table)
    if banded := in_bands(level, page, uniform=all(each.hash == page.hash for each in keyframes)):
        return banded
    if isinstance(level.encoding, Raw) and not page.is_tiled:
        level = _in_thin_strips(level, table)
    elif isinstance(level.encoding, Compressed) and not page.is_tiled:
        # A writer may pad even an image's only strip, but a huge count of rows just means all.
        rows = page.tags.valueof("RowsPerStrip")
        if isinstance(rows, int) and 0 < rows * level.width <= _MOST_PADDED_PIXELS:
            level = replace(level, tile_shape=(rows, level.width))
    pixel_bytes = level.samples * level.dtype.itemsize
    limits.check_tiles(name, (level.height, level.width), level.tile_shape, pixel_bytes)
    return level


def _tile_shape(page: TiffPage) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength) or page.imagelength, page.imagewidth


def _table(name: str, page: TiffPage, pages: Pages, page_count: int) -> TileTable:
    grid = (math.prod(page.shaped[:2]), *grid_shape(page.shaped[2:4], _tile_shape(page)))
    count = math.prod(grid)

    def index(values: Sequence[int]) -> Column:
        # Spare tiles mean that the width is wrong, and with it every tile's place.
        if len(values) < count or (page.is_tiled and any(values[count:])):
            raise UnreadableError(f"{name} needs {count} tiles, and its index lists {len(values)}")
        return np.array(values[:count], np.uint64).astype(np.int64).reshape(grid)

    absent = 0 * index(page.dataoffsets)
    limits.check_tile_count(name, count * page_count)
    offsets = np.stack([absent if each is None else index(each.dataoffsets) for each in pages])
    lengths = np.stack([absent if each is None else index(each.databytecounts) for each in pages])
    offsets[offsets == 0] = -1  # The header is there.
    keys = [cast(Tiff, (page if each is None else each).parent).key for each in pages]
    if len(pages) != page_count:
        if len(pages) > 1 or not page.is_contiguous:
            raise UnreadableError(f"{name} needs {page_count} pages, and has {len(pages)}")
        if page_count * page.nbytes > keys[0].size:
            raise UnreadableError(f"{name} needs {page_count} pages, which the file cannot hold")
        offsets = offsets + np.arange(page_count).reshape(-1, 1, 1, 1) * page.nbytes
        lengths, keys = lengths.repeat(page_count, axis=0), keys * page_count
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    file = np.repeat([numbers[key] for key in keys], grid[0]).reshape(-1, 1, 1)
    planes = (-1, *grid[1:])
    return TileTable(tuple(numbers), offsets.reshape(planes), lengths.reshape(planes), file)


def _check_lengths(level: TiledLevel, table: TileTable) -> None:
    """Huge tiles cost their memory before a decoder finds that their bytes are too few."""
    if isinstance(level.encoding, Delegated | Jpeg2000):
        return
    ratio = 1 if isinstance(level.encoding, Raw) else _BEST_RATIO
    stored = min(int(table.lengths.max()), max(file.size for file in table.files))
    needed = min(level.tile_shape[0], level.height) * level.tile_bytes // level.tile_shape[0]
    if needed > limits.MOST_PADDING and 0 < stored * ratio < needed:
        raise UnreadableError(
            f"{level.name} has tiles of {needed} bytes, which {stored} stored bytes cannot hold"
        )


def _in_thin_strips(level: TiledLevel, table: TileTable) -> TiledLevel:
    """Index uncompressed strips as thinner ones, so that a region need not read a whole one."""
    rows, width = level.tile_shape
    row_bytes, thin = level.tile_bytes // rows, band_rows(level)
    limits.check_tile_count(level.name, level.grid[0] * -(-level.height // thin))
    strip, row = np.divmod(np.arange(0, level.height, thin), rows)
    skip = (row * row_bytes)[:, None]
    offsets, lengths = table.offsets[:, strip], table.lengths[:, strip]
    # What lies beyond a short strip is too short in turn, and not absent.
    parts = np.where(lengths > 0, (lengths - skip).clip(1, thin * row_bytes), lengths)
    offsets = np.where(offsets > 0, offsets + skip, offsets)
    index = replace(table, offsets=offsets, lengths=parts)
    return replace(level, tile_shape=(thin, width), index=index)


def _check(name: str, page: TiffPage) -> None:
    """Refuse at once what would otherwise fail at every tile, or be misread."""
    if page.dtype is None:
        raise UnreadableError(f"{name} has {page.bitspersample}-bit samples of an unknown type")
    if 0 in (*page.shaped, *_tile_shape(page)):
        raise UnreadableError(f"{name} has no pixels")
    if page.compression != COMPRESSION.NONE and page.compression not in TIFF.DECOMPRESSORS:
        raise UnreadableError(f"{name} has compression {page.compression!r}, which has no decoder")
    if page.compression in CODECS and page.predictor not in TIFF.UNPREDICTORS:
        raise UnreadableError(f"{name} has predictor {page.predictor!r}, which is not supported")
    if page.is_subsampled and page.compression not in TIFF.IMAGE_COMPRESSIONS:
        raise UnreadableError(f"{name} has subsampled chroma outside JPEG, which is not supported")
    if page.tiledepth > 1:
        raise UnreadableError(f"{name} has tiles of several planes, which are not supported")


def _background(page: TiffPage) -> float:
    if "GDAL_NODATA" in page.tags:
        return _no_data(page)
    is_map = any(tag in page.tags for tag in _MAP_TAGS)
    is_brightfield = decodes_to_rgb(page) and page.dtype == np.uint8 and not is_map
    return 255 if is_brightfield else 0


def _no_data(page: TiffPage) -> float:
    """tifffile gives zero for the extremes of a type, which are the usual choices."""
    assert page.dtype is not None
    with suppress(ArithmeticError, ValueError):
        value = Decimal(tags.text_of(page, "GDAL_NODATA").replace(",", "."))
        if page.dtype.kind not in "fc":
            return int(page.dtype.type(int(value))) if abs(value) < 1 << 64 else 0
        most = float(np.finfo(page.dtype).max)  # Printing may have rounded it up.
        return min(max(float(value), -most), most) if value.is_finite() else float(value)
    return 0
