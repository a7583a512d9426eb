"""One level of an NDPI file. Its restart intervals are its tiles."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from tifffile import PHOTOMETRIC, TiffPage

from gpuarrays.bitstreams.jpeg import LONGEST_EDGE, Header
from gpuarrays.formats import limits
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.tiff import level as ordinary
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.ndpi import intervals
from gpuarrays.formats.tiff.ndpi.intervals import Stream, interval_header, interval_shape
from gpuarrays.model import Jpeg, Level, TiledLevel, TileTable, grid_shape
from gpuarrays.model.tiles import Column

_MOST_GROWTH = 16
"""Even the worst codes, with every byte stuffed, take less over the size of a decoded tile."""


def read_level(
    name: str, pages: Sequence[TiffPage], axes: str = "", shape: Sequence[int] = ()
) -> Level:
    """`axes` and `shape` are those that count the pages, which are all of one size."""
    streams = [stream for stream in map(Stream.of, pages) if stream]
    sound = [header for stream in streams if (header := stream.header())]
    if len(streams) < len(pages) or any(h.bits != 8 or h.components not in (1, 3) for h in sound):
        return ordinary.read_level(name, pages, axes, shape)

    page = pages[0]
    plane = page.imagelength, page.imagewidth
    # tifffile calls a page 16-bit grey on the strength of its CaptureMode. The stream wins.
    samples = sound[0].components if sound else 3 if page.samplesperpixel > 1 else 1
    limits.check_shape(name, (*shape, *plane))
    frames = {_frame(name, header, plane) for header in sound}
    tile = _tile_shape(sound, frames) if len(sound) == len(pages) else None
    bare = tile is not None
    if tile:
        limits.check_tiles(name, plane, tile, samples, len(pages))
        offsets, lengths = _intervals(name, streams, sound, grid_shape(frames.pop(), tile))
        down, across = grid_shape(plane, tile)
        offsets, lengths = offsets[:, :down, :across], lengths[:, :down, :across]
        lengths = lengths.clip(max=_MOST_GROWTH * math.prod(tile) * samples)
        tables = tuple(map(interval_header, sound))
    else:
        tile = max(size[0] for size in (plane, *frames)), max(size[1] for size in (plane, *frames))
        _check_whole(name, tile, samples, damaged=len(sound) < len(pages))
        limits.check_tiles(name, plane, tile, samples, len(pages))
        spans = np.array([(stream.offset, stream.length) for stream in streams], np.uint64)
        offsets, lengths = spans.astype(np.int64).T.reshape(2, -1, 1, 1)
        tables = (b"",) * len(pages)
    files = (cast(Tiff, page.parent).key,)
    is_rgb = page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.RGB
    return TiledLevel(
        name=name,
        axes=axes + "yx" + ("s" if "c" in axes else "c") * (samples > 1),
        shape=(*shape, *plane, *(samples,) * (samples > 1)),
        dtype=np.dtype(np.uint8),
        background=255 if samples > 1 else 0,
        tile_shape=tile,
        index=TileTable(files, np.ascontiguousarray(offsets), np.ascontiguousarray(lengths)),
        encoding=Jpeg(tables, ycbcr=not is_rgb, bare=bare),
    )


def _frame(name: str, header: Header, plane: tuple[int, int]) -> tuple[int, ...]:
    """The size that the stream's MCUs cover. Only the tags can hold a large one."""
    pairs = zip((header.height, header.width), plane, strict=True)
    frame = tuple(own if own and tagged <= LONGEST_EDGE else tagged for own, tagged in pairs)
    if frame[0] < plane[0] or frame[1] < plane[1]:
        raise UnreadableError(
            f"{name} has {plane[1]} x {plane[0]} pixels, and its JPEG stream only "
            f"{frame[1]} x {frame[0]}"
        )
    return frame


def _tile_shape(headers: Sequence[Header], frames: set[tuple[int, ...]]) -> tuple[int, int] | None:
    """None unless the intervals of all planes cut each row of MCUs into the same equal parts."""
    if len(frames) > 1 or len({(interval_shape(h), h.components) for h in headers}) > 1:
        return None
    header, (frame,) = headers[0], frames
    if not header.interval or grid_shape(frame, header.mcu_shape)[1] % header.interval:
        return None
    tile = interval_shape(header)
    return tile if tile[1] <= LONGEST_EDGE else None


def _intervals(
    name: str, streams: Sequence[Stream], headers: Sequence[Header], grid: Sequence[int]
) -> tuple[Column, Column]:
    """Their offsets and lengths, as (planes, rows, columns)."""
    count = math.prod(grid)
    limits.check_tile_count(name, count * len(streams))
    pairs = zip(streams, headers, strict=True)
    spans = [intervals.locate(name, stream, len(header.text), count) for stream, header in pairs]
    offsets, lengths = (np.stack(part).reshape(-1, *grid) for part in zip(*spans, strict=True))
    return offsets, lengths


def _check_whole(name: str, plane: tuple[int, int], samples: int, *, damaged: bool) -> None:
    if max(plane) > LONGEST_EDGE or math.prod(plane) * samples > limits.LARGEST_TILE:
        fault = "a damaged header" if damaged else "no restart markers that cut it into tiles"
        raise UnreadableError(
            f"{name} is a JPEG stream of {plane[1]} x {plane[0]} pixels, with {fault}"
        )
