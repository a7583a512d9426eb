"""JPEG on the host, through libjpeg-turbo."""

import itertools
from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays.codecs.batch import DamagedError, Refusal, one_by_one
from gpuarrays.codecs.jpeg import intervals
from gpuarrays.codecs.jpeg.headers import largest_frame
from gpuarrays.model import Jpeg, TiledLevel, Tiles, TileTable
from gpuarrays.model.jpeg import (
    END_OF_IMAGE,
    START_OF_IMAGE,
    Header,
    decode_strictly,
    table_segments,
)

_STACK_BYTES = 16 << 20
"""Decoded tiles wait here to be copied. Fewer copies count for more than a warm cache."""


def decode(
    level: TiledLevel, encoding: Jpeg, data: NDArray[np.uint8], tiles: Tiles, out: NDArray[Any]
) -> list[Refusal]:
    """Decode neighbouring tiles in a tight loop, and copy them into place together.

    Threads scale only while each holds the GIL for a few microseconds a tile. Tiles that are
    cropped, odd or damaged take the careful route instead.
    """
    decoder = _Decoder(level, encoding)
    most = max(1, _STACK_BYTES // level.tile_bytes)
    stack = np.empty((min(most, len(tiles)), *level.tile_shape, level.samples), np.uint8)
    width = level.tile_shape[1]
    left_over = np.ones(len(tiles), bool)
    for run in _runs_of_neighbours(tiles, width, out.shape[2], most):
        neighbours = tiles[run]
        if decoder.fill(stack, data, neighbours):
            first = next(iter(neighbours))
            (plane, rows, _), (tile_rows, _) = first.overlap(out.shape)
            pixels = stack[: len(neighbours), tile_rows].swapaxes(0, 1)
            target = out[plane, rows, first.left : first.left + len(neighbours) * width]
            target.reshape(pixels.shape)[...] = pixels
            left_over[run] = False
    return one_by_one(decoder.decode, data, tiles[left_over], out)


def decode_alone(encoding: Jpeg, stream: bytes, shape: tuple[int, int, int]) -> NDArray[Any]:
    """One tile of at most about this shape, as (rows, columns, samples)."""
    table = TileTable((), np.zeros((1, 1, 1), np.int64), np.full((1, 1, 1), len(stream)))
    level = TiledLevel("tile", "yxc", shape, np.dtype("u1"), 0, shape[:2], table, encoding)
    return _Decoder(level, encoding).decode(memoryview(stream), 0)


def _runs_of_neighbours(tiles: Tiles, width: int, out_width: int, most: int) -> Iterator[slice]:
    """Runs of at most `most` tiles that lie side by side in the output, at their full width."""
    whole = (tiles.left >= 0) & (tiles.left + width <= out_width)
    follows = (np.diff(tiles.number) == 1) & (np.diff(tiles.left) == width) & whole[1:] & whole[:-1]
    edges = [0, *(np.flatnonzero(~follows) + 1).tolist(), len(tiles)]
    for start, stop in itertools.pairwise(edges):
        if whole[start]:
            yield from (slice(at, min(at + most, stop)) for at in range(start, stop, most))


class _Decoder:
    """For one thread. It keeps the last header, which the next tile usually repeats."""

    def __init__(self, level: TiledLevel, encoding: Jpeg) -> None:
        self._level = level
        self._encoding = encoding
        self._colours = "RGB" if level.samples == 3 else "GRAY"
        self._header: Header | None = None
        self._start = b""

    def fill(self, stack: NDArray[np.uint8], data: NDArray[np.uint8], tiles: Tiles) -> bool:
        """Decode one plane's tiles into `stack`. Returns whether all were sound and full size."""
        from simplejpeg import decode_jpeg

        tables, view = self._tables(int(tiles.number[0])), data.data
        spans = zip(tiles.offset.tolist(), (tiles.offset + tiles.length).tolist(), strict=True)
        try:
            if self._encoding.bare and (stream := self._stacked(data, tiles, tables)):
                decode_jpeg(stream, self._colours, buffer=stack, strict=True)
                return True
            streams = [self._stream(view[start:stop], tables) for start, stop in spans]
            jobs = list(zip(streams, stack, strict=False))
            decoded = [decode_jpeg(s, self._colours, buffer=slot, strict=True) for s, slot in jobs]
        except ValueError:
            return False
        return all(pixels.shape == stack.shape[1:] for pixels in decoded)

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

    def _stacked(self, data: NDArray[np.uint8], tiles: Tiles, text: bytes) -> bytes | None:
        """Small intervals take less time to decode than libjpeg takes to start."""
        header = self._load(memoryview(text))
        fills_tile = (header.height, header.width) == self._level.tile_shape
        if not (fills_tile and (stream := intervals.stacked(header, data, tiles))):
            return None
        return b"".join((self._start, stream[len(START_OF_IMAGE) :], END_OF_IMAGE))

    def _stream(self, data: memoryview, tables: bytes) -> bytes:
        if self._encoding.bare:
            data, tables = intervals.alone(tables, data), b""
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
