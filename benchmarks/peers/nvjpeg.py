"""nvJPEG's encoder, through its C interface. It takes one tile a call."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from ctypes import byref, c_size_t, c_void_p
from functools import partial
from typing import Any

from numpy.typing import NDArray

from benchmarks.harness.timing import best_seconds, require_gpu
from benchmarks.peers.libraries import Call, load

_THREADS_AND_STREAMS = ((1, 8), (2, 8), (4, 4), (8, 2), (16, 1), (16, 4))
"""The streams are those of each thread."""
_RETRIEVALS = ("EncodeRetrieveBitstreamDevice", "EncodeRetrieveBitstream")
_SUBSAMPLED_420, _INTERLEAVED_RGB = 2, 5


class _Image(ctypes.Structure):
    _fields_ = (("planes", c_void_p * 4), ("pitches", c_size_t * 4))


class _Encoder:
    """A state, a stream and an output on each device, which have one tile in flight."""

    def __init__(
        self, call: Call, handle: c_void_p, edge: int, quality: int, optimise: bool
    ) -> None:
        import cupy
        import cupyx

        self._call, self._handle, self._edge = call, handle, edge
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._queue = c_void_p(self.stream.ptr)
        self._on_host = cupyx.empty_pinned(3 * edge**2, "u1")
        self._on_device = cupy.empty(3 * edge**2, "u1")
        addresses = map(c_void_p, (self._on_device.data.ptr, self._on_host.ctypes.data))
        self._outputs = dict(zip(_RETRIEVALS, addresses, strict=True))
        self._state, self._options = c_void_p(), c_void_p()
        call("EncoderStateCreate", handle, byref(self._state), self._queue)
        call("EncoderParamsCreate", handle, byref(self._options), self._queue)
        call("EncoderParamsSetQuality", self._options, quality, self._queue)
        call("EncoderParamsSetOptimizedHuffman", self._options, int(optimise), self._queue)
        call("EncoderParamsSetSamplingFactors", self._options, _SUBSAMPLED_420, self._queue)

    def start(self, tile: _Image) -> None:
        source = byref(tile), _INTERLEAVED_RGB, self._edge, self._edge
        self._call("EncodeImage", self._handle, self._state, self._options, *source, self._queue)

    def retrieve(self, function: str) -> int:
        self.stream.synchronize()
        length, out = c_size_t(self._on_host.size), self._outputs[function]
        self._call(function, self._handle, self._state, out, byref(length), self._queue)
        return length.value

    def bytes_of(self, tile: _Image) -> bytes:
        self.start(tile)
        length = self.retrieve(_RETRIEVALS[-1])
        self.stream.synchronize()
        return bytes(self._on_host[:length])

    def close(self) -> None:
        self._call("EncoderParamsDestroy", self._options)
        self._call("EncoderStateDestroy", self._state)


def _encode(retrieval: str, encoders: list[_Encoder], tiles: list[_Image]) -> None:
    """Each encoder's last tile is retrieved only when its turn comes again."""
    for n in range(len(tiles) + len(encoders)):
        encoder = encoders[n % len(encoders)]
        if n >= len(encoders):
            encoder.retrieve(retrieval)
        if n < len(tiles):
            encoder.start(tiles[n])
    for encoder in encoders:
        encoder.stream.synchronize()


def encode(
    pixels: NDArray[Any], edge: int, quality: int, *, optimise: bool
) -> tuple[float, list[bytes]]:
    """The seconds of the best choice of threads, streams and where the tiles go, and the tiles."""
    require_gpu()
    import cupy

    call, handle, image = load("nvjpeg"), c_void_p(), cupy.asarray(pixels)
    cupy.cuda.Device().synchronize()
    corners = itertools.product(range(0, len(image), edge), repeat=2)
    tiles = [_Image((image[y:, x:].data.ptr,), image.strides[:1]) for y, x in corners]
    most_threads, each = _THREADS_AND_STREAMS[-1]
    with ExitStack() as stack:
        call("CreateSimple", byref(handle))
        stack.callback(call, "Destroy", handle)
        make = partial(_Encoder, call, handle, edge, quality, optimise)
        encoders = [stack.enter_context(closing(make())) for _ in range(most_threads * each)]
        pool = stack.enter_context(ThreadPoolExecutor(most_threads))

        def run(retrieval: str, threads: int, streams: int) -> None:
            own = (encoders[n * streams :][:streams] for n in range(threads))
            shares = (tiles[n::threads] for n in range(threads))
            list(pool.map(partial(_encode, retrieval), own, shares))

        ways = [partial(run, way, *pair) for way in _RETRIEVALS for pair in _THREADS_AND_STREAMS]
        return best_seconds(ways, repeats=3), [*map(encoders[0].bytes_of, tiles)]
