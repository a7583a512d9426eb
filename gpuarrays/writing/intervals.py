"""Stacks the restart intervals of an NDPI level into tiles, which decode to the same pixels.

An interval depends on no other, so only the number in the marker that ends it has to change.
"""

import functools
import struct
from contextlib import suppress
from typing import cast

import numpy as np
from numpy.typing import NDArray

from gpuarrays.bitstreams import flat
from gpuarrays.bitstreams.jpeg import (
    BLOCK_EDGE,
    DRI,
    END_OF_IMAGE,
    RESTART_MARKERS,
    RST0,
    SOS,
    START_OF_IMAGE,
    Header,
    check_scan,
    colour_mark,
    plain_segments,
)
from gpuarrays.codecs.splice import Splice
from gpuarrays.model import Jpeg, TiledLevel
from gpuarrays.model.tiles import Column

_EDGE = 256
"""A tile's height, and its least width."""
_MULTIPLE = 16
"""TIFF asks for this of both."""
_MARKERS = b"".join(bytes([0xFF, RST0 + n]) for n in range(RESTART_MARKERS)) + END_OF_IMAGE


def tile_shape(level: TiledLevel) -> tuple[int, int]:
    """A decoder would blend intervals along an axis on which their chroma is halved."""
    height, width = level.tile_shape
    mcus = np.max([_header(text).mcu_shape for text in {*_jpeg(level).tables}], axis=0)
    if mcus[0] == BLOCK_EDGE:
        height = min(_EDGE, -(-level.height // _MULTIPLE) * _MULTIPLE)
    if mcus[1] == BLOCK_EDGE:
        across = -(-_EDGE // width)
        width *= across + bool(across * width % _MULTIPLE)
    return height, width


def header(level: TiledLevel, plane: int) -> bytes:
    """Of a tile."""
    own = _header(_jpeg(level).tables[plane])
    text = bytearray(own.text)
    struct.pack_into(">HH", text, own.precision_at + 1, *tile_shape(level))
    restarts = struct.pack(">BBHH", 0xFF, DRI, 4, own.width // own.mcu_shape[1])
    mark = colour_mark(own.is_ycbcr(_jpeg(level).ycbcr)) * (own.components > 1)
    before, *scan = plain_segments(bytes(text), mark).rpartition(bytes([0xFF, SOS]))
    return b"".join((START_OF_IMAGE, before, restarts, *scan))


def blank(level: TiledLevel, plane: int) -> bytes | None:
    """An interval of background, which stands for a missing one or lies beyond the image."""
    own = _header(_jpeg(level).tables[plane])
    return flat.jpeg_scan(own, int(level.background), ycbcr=own.is_ycbcr(_jpeg(level).ycbcr))


def stack(level: TiledLevel, splice: Splice, plane: int, spans: Column) -> Column:
    """From a plane's (rows, columns, 2) of intervals, the pieces of each tile."""
    down, across = np.floor_divide(tile_shape(level), level.tile_shape)
    spans = _without_markers(splice.stored, spans)
    _drop_padding(_jpeg(level).tables[plane], splice.stored, spans.reshape(-1, 2))
    spans = np.pad(spans, ((0, -len(spans) % down), (0, -spans.shape[1] % across), (0, 0)))
    scans = spans.reshape(len(spans) // down, down, -1, across, 2).swapaxes(1, 2)
    scans = scans.reshape(-1, down * across, 2)
    missing = scans[..., 1] == 0
    markers = np.arange(down * across) % RESTART_MARKERS
    markers[-1] = RESTART_MARKERS
    pieces = np.full((len(scans), 1 + 2 * len(markers), 2), len(END_OF_IMAGE))
    pieces[:, 0] = splice.add(header(level, plane))
    pieces[:, 1::2] = np.where(missing[..., None], splice.add(blank(level, plane) or b""), scans)
    pieces[:, 2::2, 0] = splice.add(_MARKERS)[0] + len(END_OF_IMAGE) * markers
    pieces[missing.all(axis=1)] = 0
    return pieces


def _without_markers(data: NDArray[np.uint8], spans: Column) -> Column:
    """An interval ends at its first marker, whatever the index says."""
    offsets, ends = spans[..., 0], spans.sum(axis=-1)
    last = ends.max()
    first = offsets.min(where=ends > offsets, initial=last)
    prefixes = first + np.flatnonzero(data[first : max(last - 1, 0)] == 0xFF)
    markers = np.append(prefixes[np.isin(data[prefixes + 1], [*_MARKERS[1::2]])], last)
    return np.dstack((offsets, np.minimum(ends, markers[markers.searchsorted(offsets)]) - offsets))


def _drop_padding(head: bytes, data: NDArray[np.uint8], spans: Column) -> None:
    """Zeros after a scan are forgiven at the end of a stream, and are damage before a restart."""
    long = np.flatnonzero(spans[:, 1] > 2)
    ends = spans[long].sum(axis=1)
    for row in long[(data[ends - 1] | data[ends - 2]) == 0]:
        scan = data[spans[row, 0] :][: spans[row, 1]].tobytes().rstrip(b"\0")
        scan += b"\0" * scan.endswith(b"\xff")  # That one is stuffing.
        for text in (scan, scan + b"\0"):
            with suppress(ValueError):
                check_scan(head + text)
                spans[row, 1] = len(text)
                break


def _jpeg(level: TiledLevel) -> Jpeg:
    return cast(Jpeg, level.encoding)


_header = functools.lru_cache(maxsize=256)(Header.of)
