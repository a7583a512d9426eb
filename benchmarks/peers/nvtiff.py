"""nvTIFF, through its C interface. It only reads; it does not sum."""

import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from ctypes import addressof, byref, c_int32, c_size_t, c_uint32, c_void_p
from functools import partial
from operator import attrgetter
from pathlib import Path

from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import (
    Box,
    Result,
    best_seconds,
    cold_rate,
    corner_difference,
    largest_difference,
    median_milliseconds,
    require_gpu,
    squares,
)
from benchmarks.peers.libraries import Call, load

_EDGE = 7680
_PATCHES = (256, 2048)
"""In one call."""
_THREAD_COUNTS = (1, 4, 8, 16)
_INTERLEAVED_RGB = 1


class _Region(ctypes.Structure):
    _fields_ = (("ifd", c_size_t), ("x", c_int32), ("y", c_int32), ("w", c_uint32), ("h", c_uint32))


class _Image(ctypes.Structure):
    _fields_ = (("planes", c_void_p), ("pitches", c_void_p), ("count", c_uint32))


class _Decoder:
    """One thread's decoder, stream and output, which holds `count` squares."""

    def __init__(self, call: Call, path: Path, edge: int, count: int) -> None:
        import cupy

        self._call = call
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._file, self._decoder, self._options = c_void_p(), c_void_p(), c_void_p()
        self.out = cupy.empty((count, edge, edge, 3), "u1")
        self._planes = [c_void_p(square.data.ptr) for square in self.out]
        self._pitch = c_size_t(self.out.strides[1])
        images = (_Image(addressof(at), addressof(self._pitch), 1) for at in self._planes)
        self._images = (_Image * count)(*images)
        self._call("StreamOpenFromFile", bytes(path), byref(self._file))
        self._call("DecoderCreateSimple", byref(self._decoder), c_void_p(self._stream.ptr))
        self._call("DecodeParamsCreate", byref(self._options))
        self._call("DecodeParamsSetOutputFormat", self._options, _INTERLEAVED_RGB)

    def read(self, boxes: list[Box]) -> None:
        """As many in each call as the output holds."""
        stream, count = c_void_p(self._stream.ptr), len(self._images)
        for first in range(0, len(boxes), count):
            some = [_Region(0, *box) for box in boxes[first : first + count]]
            regions = (_Region * len(some))(*some)
            self._call("DecodeParamsSetRegions", self._options, regions, len(some))
            self._call("Decode", self._file, self._decoder, self._options, self._images, stream)
            self._stream.synchronize()

    def close(self) -> None:
        self._call("DecodeParamsDestroy", self._options)
        self._call("DecoderDestroy", self._decoder, c_void_p(self._stream.ptr))
        self._call("StreamClose", self._file)


@contextmanager
def _decoders(path: Path, threads: int, edge: int, count: int = 1) -> Iterator[list[_Decoder]]:
    require_gpu()
    load("nvjpeg")
    call = load("nvtiff")
    with ExitStack() as stack:
        made = (closing(_Decoder(call, path, edge, count)) for _ in range(threads))
        yield [*map(stack.enter_context, made)]


def _share(pool: ThreadPoolExecutor, decoders: list[_Decoder], boxes: list[Box]) -> None:
    shares = (boxes[n :: len(decoders)] for n in range(len(decoders)))
    list(pool.map(_Decoder.read, decoders, shares))


def _best_seconds(decoders: list[_Decoder], boxes: list[Box]) -> float:
    with ThreadPoolExecutor(len(decoders)) as pool:
        variants = [partial(_share, pool, decoders[:n], boxes) for n in _THREAD_COUNTS]
        return best_seconds(variants, repeats=3)


def nvtiff(mosaic: Mosaic) -> Result:
    """The best of several thread counts."""
    boxes = squares(mosaic.size, _EDGE)
    with _decoders(mosaic.path, max(_THREAD_COUNTS), _EDGE) as decoders:
        seconds = _best_seconds(decoders, boxes)
        decoders[0].read(boxes[:1])
        difference = corner_difference(mosaic, decoders[0].out[0].get())
    return Result(mosaic.size**2 / seconds / 1e9, difference)


def patches(mosaic: Mosaic, boxes: list[Box]) -> Result:
    """Patches a second, many to a call, on the best of several thread counts."""
    return max((_patches(mosaic, boxes, count) for count in _PATCHES), key=attrgetter("value"))


def _patches(mosaic: Mosaic, boxes: list[Box], count: int) -> Result:
    with _decoders(mosaic.path, max(_THREAD_COUNTS), boxes[0][2], count) as decoders:
        seconds = _best_seconds(decoders, boxes)
        decoders[0].read(boxes[:count])
        difference = largest_difference(mosaic, boxes, decoders[0].out.get())
    return Result(len(boxes) / seconds, difference, f"{count} a call")


def region(mosaic: Mosaic, boxes: list[Box]) -> Result:
    """Milliseconds until one is complete on the device."""
    with _decoders(mosaic.path, 1, boxes[0][2]) as (decoder,):
        milliseconds = median_milliseconds(lambda box: decoder.read([box]), boxes)
        return Result(milliseconds, largest_difference(mosaic, boxes[-1:], decoder.out.get()))


def cold(mosaic: Mosaic) -> Result:
    """GB/s of the file, on the better of two thread counts."""
    boxes, threads = squares(mosaic.size, _EDGE), max(_THREAD_COUNTS)
    with _decoders(mosaic.path, threads, _EDGE) as decoders, ThreadPoolExecutor(threads) as pool:
        _share(pool, decoders, boxes[:1] * threads)
        variants = [partial(_share, pool, decoders[:n], boxes) for n in (threads // 4, threads)]
        return Result(cold_rate(mosaic.path, variants))
