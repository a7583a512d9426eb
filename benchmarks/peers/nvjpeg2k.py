"""nvJPEG2000, through its C interface and through nvImageCodec.

Neither reads a slide, so they get its tiles in memory. They do not assemble them, nor sum them.
"""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from ctypes import addressof, byref, c_int, c_size_t, c_uint32, c_void_p
from functools import partial
from typing import Any

import tifffile

from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import Box, Result, best_seconds, largest_difference, require_gpu
from benchmarks.peers.libraries import Call, load

_THREADS_AND_STREAMS = ((1, 16), (4, 8), (16, 2), (16, 8))
"""The streams are those of each thread."""
_THREAD_COUNTS = (4, 16, 64)
_UINT8, _INTERLEAVED = 0, 1


class _Image(ctypes.Structure):
    _fields_ = (("planes", c_void_p), ("pitches", c_void_p), ("type", c_int), ("count", c_uint32))


def _tiles(mosaic: Mosaic) -> tuple[list[bytes], Box]:
    """Those that cover the mosaic, and the place of the first."""
    with tifffile.TiffFile(mosaic.path) as tiff, mosaic.path.open("rb") as file:
        page, streams = tiff.pages.first, []
        for y, x in itertools.product(range(-(-mosaic.size // page.tilewidth)), repeat=2):
            file.seek(page.dataoffsets[number := y * page.chunked[1] + x])
            streams.append(file.read(page.databytecounts[number]))
        return streams, (0, 0, page.tilewidth, page.tilewidth)


class _Decoder:
    """A state, a stream and an output, which have one tile in flight."""

    def __init__(self, call: Call, handle: c_void_p, edge: int) -> None:
        import cupy

        self._call, self._handle = call, handle
        self.stream, self.out = (
            cupy.cuda.Stream(non_blocking=True),
            cupy.empty((edge, edge, 3), "u1"),
        )
        self._plane, self._pitch = c_void_p(self.out.data.ptr), c_size_t(self.out.strides[0])
        self._image = _Image(addressof(self._plane), addressof(self._pitch), _UINT8, 3)
        self._state, self._parsed, self._options = c_void_p(), c_void_p(), c_void_p()
        self._call("DecodeStateCreate", handle, byref(self._state))
        self._call("StreamCreate", byref(self._parsed))
        self._call("DecodeParamsCreate", byref(self._options))
        self._call("DecodeParamsSetOutputFormat", self._options, _INTERLEAVED)

    def start(self, tile: bytes) -> None:
        self.stream.synchronize()
        self._call("StreamParse", self._handle, tile, c_size_t(len(tile)), 0, 0, self._parsed)
        target = byref(self._image), c_void_p(self.stream.ptr)
        self._call("DecodeImage", self._handle, self._state, self._parsed, self._options, *target)

    def close(self) -> None:
        self._call("DecodeParamsDestroy", self._options)
        self._call("StreamDestroy", self._parsed)
        self._call("DecodeStateDestroy", self._state)


def _decode(decoders: list[_Decoder], tiles: list[bytes]) -> None:
    for decoder, tile in zip(itertools.cycle(decoders), tiles, strict=False):
        decoder.start(tile)
    for decoder in decoders:
        decoder.stream.synchronize()


def direct(mosaic: Mosaic) -> Result:
    """The best of several counts of threads and of streams."""
    require_gpu()
    call, handle, (tiles, box) = load("nvjpeg2k"), c_void_p(), _tiles(mosaic)
    most_threads, each = _THREADS_AND_STREAMS[-1]
    with ExitStack() as stack:
        call("CreateSimple", byref(handle))
        stack.callback(call, "Destroy", handle)
        made = (closing(_Decoder(call, handle, box[2])) for _ in range(most_threads * each))
        decoders = [*map(stack.enter_context, made)]
        pool = stack.enter_context(ThreadPoolExecutor(most_threads))

        def run(threads: int, streams: int) -> None:
            own = (decoders[n * streams :][:streams] for n in range(threads))
            list(pool.map(_decode, own, (tiles[n::threads] for n in range(threads))))

        seconds = best_seconds([partial(run, *pair) for pair in _THREADS_AND_STREAMS], repeats=3)
        _decode(decoders, tiles[:1])
        difference = largest_difference(mosaic, [box], [decoders[0].out.get()])
    return Result(len(tiles) * box[2] ** 2 / seconds / 1e9, difference)


def nvimagecodec(mosaic: Mosaic) -> Result:
    """All tiles in one call, on the best of several thread counts."""
    require_gpu()
    import cupy
    from nvidia import nvimgcodec

    tiles, box = _tiles(mosaic)
    decoders = [nvimgcodec.Decoder(max_num_cpu_threads=count) for count in _THREAD_COUNTS]

    def run(decoder: Any) -> Any:
        images = decoder.decode(tiles)
        cupy.cuda.Device().synchronize()
        return images

    firsts = [cupy.asarray(run(decoder)[0]).get() for decoder in decoders]
    seconds = best_seconds([partial(run, decoder) for decoder in decoders], repeats=3)
    return Result(
        len(tiles) * box[2] ** 2 / seconds / 1e9, largest_difference(mosaic, [box], firsts)
    )
