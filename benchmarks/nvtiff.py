"""nvTIFF, through its C interface. It only reads; it does not sum."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int32, c_size_t, c_uint32, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.slides import Mosaic
from benchmarks.timing import Result, UnavailableError, best_seconds, corner_difference, squares

_EDGE = 7680
_THREAD_COUNTS = (1, 4, 8, 16)
_INTERLEAVED_RGB = 1


class _Region(ctypes.Structure):
    _fields_ = (("ifd", c_size_t), ("x", c_int32), ("y", c_int32), ("w", c_uint32), ("h", c_uint32))


class _Image(ctypes.Structure):
    _fields_ = (("planes", c_void_p), ("pitches", c_void_p), ("count", c_uint32))


def _load(name: str) -> ctypes.CDLL:
    for folder in sys.path:
        for path in Path(folder).glob(f"nvidia/*/lib/{name}.so*"):
            return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    raise UnavailableError(f"{name} is not installed")


class _Decoder:
    """One thread's decoder, stream and output."""

    def __init__(self, library: ctypes.CDLL, path: Path) -> None:
        import cupy

        self._library = library
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._file, self._decoder, self._options = c_void_p(), c_void_p(), c_void_p()
        self.out = cupy.empty((_EDGE, _EDGE, 3), "u1")
        self._call("StreamOpenFromFile", bytes(path), byref(self._file))
        self._call("DecoderCreateSimple", byref(self._decoder), c_void_p(self._stream.ptr))
        self._call("DecodeParamsCreate", byref(self._options))
        self._call("DecodeParamsSetOutputFormat", self._options, _INTERLEAVED_RGB)

    def read(self, boxes: list[tuple[int, int, int, int]]) -> None:
        plane, pitch = c_void_p(self.out.data.ptr), c_size_t(self.out.strides[0])
        image = _Image(ctypes.addressof(plane), ctypes.addressof(pitch), 1)
        stream = c_void_p(self._stream.ptr)
        for box in boxes:
            self._call("DecodeParamsSetRegions", self._options, byref(_Region(0, *box)), 1)
            self._call("Decode", self._file, self._decoder, self._options, byref(image), stream)
            self._stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"nvtiff{name}")(*arguments):
            raise RuntimeError(f"nvtiff{name} returned {status}")


def nvtiff(mosaic: Mosaic) -> Result:
    """The best of several thread counts."""
    _load("libnvjpeg")
    library = _load("libnvtiff")
    decoders = [_Decoder(library, mosaic.path) for _ in range(max(_THREAD_COUNTS))]
    boxes = squares(mosaic.size, _EDGE)
    with ThreadPoolExecutor(len(decoders)) as pool:

        def run(threads: int) -> None:
            list(pool.map(lambda n: decoders[n].read(boxes[n::threads]), range(threads)))

        seconds = best_seconds([partial(run, n) for n in _THREAD_COUNTS], repeats=3)
    decoders[0].read(boxes[:1])
    return Result(mosaic.size**2 / seconds / 1e9, corner_difference(mosaic, decoders[0].out.get()))
