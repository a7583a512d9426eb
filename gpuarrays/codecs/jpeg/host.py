"""JPEG on the host, through libjpeg-turbo."""

import itertools
import math
import operator
import re
import struct
from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays.bitstreams.jpeg import (
    BLOCK_EDGE,
    DRI,
    END_OF_IMAGE,
    LONGEST_EDGE,
    RESTART_MARKERS,
    RST0,
    START_OF_IMAGE,
    Header,
    decode_strictly,
    largest_frame,
    table_segments,
)
from gpuarrays.codecs.batch import DamagedError, Refusal, one_by_one
from gpuarrays.codecs.jpeg import libtiff
from gpuarrays.model import Jpeg, TiledLevel, Tiles, TileTable
from gpuarrays.model.tiles import Tile

_Flags = NDArray[np.bool_]
_STACK_BYTES = 16 << 20
"""Decoded tiles wait here to be copied. Fewer copies count for more than a warm cache."""
_ENDING = re.compile(rb"\xff[\xd0-\xd7\xd9]")


def decode(
    level: TiledLevel, encoding: Jpeg, data: NDArray[np.uint8], tiles: Tiles, out: NDArray[Any]
) -> list[Refusal]:
    """Decode tiles many at a time, and copy neighbours into place together.

    Threads scale only if they run little Python, and seldom give up the GIL, for each tile. Tiles
    that are odd or damaged take the careful route afterwards.
    """
    if not tiles:
        return []
    decoder, width = _Decoder(level, encoding), level.tile_shape[1]
    most = max(1, _STACK_BYTES // level.tile_bytes)
    if in_place := _is_stack(out, level, tiles):
        stack, follows = out, np.diff(tiles.plane) == 1
    else:
        stack = np.empty((min(most, len(tiles)), *level.tile_shape, level.samples), np.uint8)
        follows = _neighbours(tiles, width, out.shape[2])
    same_plane = np.diff(tiles.number // math.prod(level.grid[1:])) == 0
    batch = (_Intervals if encoding.bare else _Streams)(decoder, data, tiles, same_plane)
    runs = list(_runs(follows & batch.alike, most))
    left_over = np.ones(len(tiles), bool)
    for run, first in zip(runs, tiles[[run.start for run in runs]], strict=True):
        if batch.fill(out[first.plane :] if in_place else stack, run):
            left_over[run] = False
            if not in_place:
                _place(stack[: run.stop - run.start], first, out)
    return one_by_one(decoder.decode, data, tiles[left_over], out)


def decode_alone(encoding: Jpeg, stream: bytes, shape: tuple[int, int, int]) -> NDArray[Any]:
    """One tile of at most about this shape, as (rows, columns, samples)."""
    table = TileTable((), np.zeros((1, 1, 1), np.int64), np.full((1, 1, 1), len(stream)))
    level = TiledLevel("tile", "yxc", shape, np.dtype("u1"), 0, shape[:2], table, encoding)
    return _Decoder(level, encoding).decode(memoryview(stream), 0)


def _is_stack(out: NDArray[Any], level: TiledLevel, tiles: Tiles) -> bool:
    """Whether the output's planes are whole tiles, as those of patches are."""
    shifted = tiles.top.any() or tiles.left.any()
    return out.shape[1:3] == level.tile_shape and out.flags.carray and not shifted


def _neighbours(tiles: Tiles, width: int, out_width: int) -> _Flags:
    """Which tiles have the next beside them in the output, both at their full width."""
    whole = (tiles.left >= 0) & (tiles.left + width <= out_width)
    follows = (np.diff(tiles.number) == 1) & (np.diff(tiles.left) == width)
    return np.asarray(follows & whole[1:] & whole[:-1])


def _place(stack: NDArray[np.uint8], first: Tile, out: NDArray[Any]) -> None:
    """Copy one tile, or several neighbours."""
    (plane, rows, columns), part = first.overlap(out.shape)
    pixels = stack[:, *part].swapaxes(0, 1)
    target = out[plane, rows, columns.start : columns.start + len(stack) * pixels.shape[2]]
    target.reshape(pixels.shape)[...] = pixels


def _runs(follows: _Flags, most: int) -> Iterator[slice]:
    edges = [0, *(np.flatnonzero(~follows) + 1).tolist(), len(follows) + 1]
    for start, stop in itertools.pairwise(edges):
        yield from (slice(at, min(at + most, stop)) for at in range(start, stop, most))


class _Streams:
    """A batch's streams. They are all made first, while the cache still holds the interpreter."""

    def __init__(
        self, decoder: "_Decoder", data: NDArray[np.uint8], tiles: Tiles, same_plane: _Flags
    ) -> None:
        planes = _runs(same_plane, len(tiles))
        made = itertools.chain.from_iterable(decoder.plain(data, tiles[run]) for run in planes)
        self._frames, self._streams = zip(*made, strict=True)
        self.alike = np.fromiter(map(operator.eq, self._frames, self._frames[1:]), bool)
        """Which tiles can be decoded with the next."""

    def fill(self, stack: NDArray[np.uint8], run: slice) -> bool:
        """Decode tiles that are alike. Returns whether all were sound and full size."""
        frame = self._frames[run.start]
        return frame is not None and libtiff.decode(frame, self._streams[run], stack)


class _Intervals:
    """The same for bare tiles, which can mostly be joined into one stream."""

    def __init__(
        self, decoder: "_Decoder", data: NDArray[np.uint8], tiles: Tiles, same_plane: _Flags
    ) -> None:
        self._decoder, self._data, self._tiles, self.alike = decoder, data, tiles, same_plane

    def fill(self, stack: NDArray[np.uint8], run: slice) -> bool:
        decoder, data, tiles = self._decoder, self._data, self._tiles[run]
        if decoder.fill_as_one(stack, data, tiles):
            return True
        apart = _Streams(decoder, data, tiles, np.ones(len(tiles) - 1, bool))
        return bool(apart.alike.all()) and apart.fill(stack, slice(0, None))


class _Decoder:
    """For one thread. It keeps the last header, which the next tile usually repeats."""

    def __init__(self, level: TiledLevel, encoding: Jpeg) -> None:
        self._level = level
        self._encoding = encoding
        self._colours = "RGB" if level.samples == 3 else "GRAY"
        self._header: Header | None = None
        self._start = b""

    def plain(
        self, data: NDArray[np.uint8], tiles: Tiles
    ) -> Iterator[tuple[libtiff.Frame | None, bytes]]:
        """For tiles of one plane, each one's stream, and its frame if libtiff can fill the tile."""
        tables, view = self._tables(int(tiles.number[0])), data.data
        shape, bare = (*self._level.tile_shape, self._level.samples), self._encoding.bare
        frame, text, head = None, b"", b""
        spans = zip(tiles.offset.tolist(), (tiles.offset + tiles.length).tolist(), strict=True)
        for start, stop in spans:
            if text and view[start : min(stop, start + len(text))].tobytes() == text:
                yield frame, b"".join((head, view[start + len(text) : stop], END_OF_IMAGE))
                continue
            try:
                stream = self._stream(view[start:stop], tables)
            except ValueError:
                yield None, b""
                continue
            assert self._header
            frame = libtiff.frame_of(self._header, b"" if bare else tables, self._encoding.ycbcr)
            frame = frame if frame and frame[:3] == shape else None
            if not bare:
                text = self._header.text
                head = self._start + tables + text[len(START_OF_IMAGE) :]
            yield frame, stream

    def decode(self, data: memoryview, number: int) -> NDArray[Any]:
        try:
            stream = self._stream(data, self._tables(number))
            pixels = decode_strictly(stream, self._colours)
            return _decode_rare(stream) if pixels is None else pixels
        except (RuntimeError, ValueError) as error:
            raise DamagedError(str(error)) from None

    def _tables(self, number: int) -> bytes:
        tables = self._encoding.tables[self._level.locate(number)[0]]
        return tables if self._encoding.bare else table_segments(tables)

    def fill_as_one(self, stack: NDArray[np.uint8], data: NDArray[np.uint8], tiles: Tiles) -> bool:
        """Small intervals take less time to decode than libjpeg takes to start."""
        from simplejpeg import decode_jpeg

        try:
            header = self._load(memoryview(self._tables(int(tiles.number[0]))))
            fills_tile = (header.height, header.width) == self._level.tile_shape
            if not (fills_tile and (joined := _stacked_intervals(header, data, tiles))):
                return False
            stream = b"".join((self._start, joined[len(START_OF_IMAGE) :], END_OF_IMAGE))
            decode_jpeg(stream, self._colours, buffer=stack[: len(tiles)], strict=True)
        except ValueError:
            return False
        return True

    def _stream(self, data: memoryview, tables: bytes) -> bytes:
        if self._encoding.bare:
            data, tables = _lone_interval(tables, data), b""
        self._load(data)
        # The added marker forgives a complete scan that only lacks its own.
        return b"".join((self._start, tables, data[len(START_OF_IMAGE) :], END_OF_IMAGE))

    def _load(self, stream: memoryview) -> Header:
        if (last := self._header) and stream[: len(last.text)].tobytes() == last.text:
            return last
        header = Header.of(stream)
        (height, width), samples = largest_frame(self._level, self._encoding), self._level.samples
        if header.height > height or header.width > width or header.components != samples:
            rows, columns = self._level.tile_shape
            raise ValueError(
                f"its JPEG frame is {header.width} x {header.height} x {header.components}, "
                f"where tiles are {columns} x {rows} x {samples}"
            )
        self._header, self._start = header, header.start(self._encoding.ycbcr)
        return header


def _decode_rare(stream: bytes) -> NDArray[Any]:
    pixels = imagecodecs.jpeg8_decode(stream)
    if pixels.itemsize != 1:
        raise ValueError("its samples have more than the 8 bits that the file declares")
    return pixels.reshape(*pixels.shape[:2], -1)


def _lone_interval(header: bytes, data: memoryview) -> memoryview:
    """A stream of one bare tile, which is a restart interval, up to the marker that ends it."""
    ending = _ENDING.search(data)
    return memoryview(header + data[: ending.start() if ending else None])


def _stacked_intervals(header: Header, data: NDArray[np.uint8], tiles: Tiles) -> memoryview | None:
    """Bare tiles one above another, or None if that might not give the pixels of each alone.

    Side by side, or where chroma is halved down the image, libjpeg would blend them at the edges.
    """
    ends, height = np.cumsum(tiles.length), len(tiles) * header.height
    adjoin = np.array_equal(tiles.offset, tiles.offset[0] + ends - tiles.length)
    if header.height != BLOCK_EDGE or height > LONGEST_EDGE or not adjoin or tiles.length.min() < 2:
        return None
    scan = data[tiles.offset[0] :][: ends[-1]].copy()
    markers = scan[ends - 1]
    is_ending = (markers & 0xF8 == RST0) | (markers == END_OF_IMAGE[1])
    if not (is_ending & (scan[ends - 2] == 0xFF)).all():
        return None
    scan[ends - 1] = RST0 + np.arange(len(tiles)) % RESTART_MARKERS
    restarts = struct.pack(">BBHH", 0xFF, DRI, 4, -(-header.width // header.mcu_shape[1]))
    text = bytearray(header.text)
    struct.pack_into(">H", text, header.precision_at + 1, height)
    return memoryview(b"".join((text[:2], restarts, text[2:], scan[:-2].data)))
