"""Decodes plain JPEG streams outside the GIL, through the libtiff in imagecodecs.

libjpeg reports an error by a long jump, which Python cannot catch, and no wheel that we use exports
TurboJPEG. libtiff wraps libjpeg in one call, which writes only a frame that fits its buffer.
"""

import ctypes
import functools
import importlib
import logging
import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import per_process
from gpuarrays.bitstreams.jpeg import APP0, DHT, DQT, DRI, SOS, START_OF_IMAGE, Header, segments

_SEQUENTIAL, _COMMENT = (0xC0, 0xC1), 0xFE
_HARMLESS = frozenset((DRI, _COMMENT, *range(APP0, APP0 + 16)))
_DC, _AC = 0x00, 0x10
_GREY, _RGB, _YCBCR = 1, 2, 6
_COLOUR_MODE, _CONVERT_TO_RGB = 65538, 1
_SOUND, _FAULTY = -1, -2
"""A handle needs no file once it is open, so its descriptor serves to record a complaint."""

_logger = logging.getLogger("gpuarrays")


class Frame(NamedTuple):
    """What libtiff has to be told about a stream beforehand."""

    height: int
    width: int
    samples: int
    photometric: int
    sampling: int
    """Of the first component, as JPEG packs it."""


def why_off() -> str | None:
    """Why libtiff cannot be used in this process, or None if it can.

    Without it the pixels are the same, but tiles are decoded one by one, which is slower.
    """
    return library if isinstance(library := _library(), str) else None


@functools.lru_cache(maxsize=64)
def frame_of(header: Header, tables: bytes, ycbcr: bool) -> Frame | None:
    """None unless libtiff is there, and would read such streams just as libjpeg alone does.

    `tables` are segments that precede the header's own, and `ycbcr` is the container's word.
    """
    if why_off() or header.bits != 8 or header.components not in (1, 3):
        return None
    if not _stands_alone(START_OF_IMAGE + tables + header.text[len(START_OF_IMAGE) :]):
        return None
    first, *others = header.text[header.precision_at + 7 :: 3][: header.components]
    ycbcr = bool(others) and (ycbcr if header.ycbcr is None else header.ycbcr)
    if first not in ((0x11, 0x21, 0x22) if ycbcr else (0x11,)) or set(others) - {0x11}:
        return None
    photometric = _YCBCR if ycbcr else _RGB if others else _GREY
    return Frame(header.height, header.width, header.components, photometric, first)


def decode(frame: Frame, streams: Sequence[bytes], stack: NDArray[np.uint8]) -> bool:
    """Decode streams into the first slots. Returns whether there was neither error nor warning."""
    assert stack.shape[1:] == frame[:3]
    assert len(streams) <= len(stack)
    idle = _idle_handles(frame)
    try:
        handle = idle.pop()
    except IndexError:
        if not (tiff := _open(frame)):
            return False
        handle = _Handle(tiff)
    sound = handle.decode(streams, stack)
    idle.append(handle)
    return sound


def _stands_alone(text: bytes) -> bool:
    """Whether a header leads to one sequential scan, and defines every table that this uses.

    libjpeg keeps tables from one stream to the next, so another tile's would fill any gap.
    """
    frame, defined = b"", set[tuple[int, int]]()
    for marker, start, stop in segments(text):
        payload = text[start:stop]
        if marker in (DQT, DHT):
            defined.update((marker, table) for table in _tables_in(marker, payload))
        elif marker in _SEQUENTIAL and not frame:
            frame = payload
        elif marker == SOS and len(frame) > 6 and len(frame) == 6 + 3 * frame[5]:
            used = {(DQT, table) for table in frame[8::3]}
            for pair in payload[2:-3:2]:
                used |= {(DHT, _DC | pair >> 4), (DHT, _AC | pair & 15)}
            return payload[:1] == frame[5:6] and used <= defined
        elif marker not in _HARMLESS:
            break
    return False


def _tables_in(marker: int, payload: bytes) -> Iterator[int]:
    at = 0
    while at < len(payload):
        if marker == DQT:
            yield payload[at] & 15
            at += 129 if payload[at] >> 4 else 65
        else:
            yield payload[at]
            at += 17 + sum(payload[at + 1 : at + 17])


class _Handle:
    """Owns an open TIFF, which one thread at a time may use."""

    def __init__(self, tiff: int) -> None:
        self._tiff, self._library = tiff, _library()
        weakref.finalize(self, self._library.TIFFCleanup, tiff).atexit = False
        self._library.TIFFSetField(tiff, _COLOUR_MODE, _CONVERT_TO_RGB)

    def decode(self, streams: Sequence[bytes], stack: NDArray[np.uint8]) -> bool:
        # This refuses an array that is not contiguous, or cannot be written.
        start = ctypes.addressof(ctypes.c_char.from_buffer(stack.data))
        tiff, size = self._tiff, stack[0].size
        self._library.TIFFSetFileno(tiff, _SOUND)
        read = self._library.TIFFReadFromUserBuffer
        for n, stream in enumerate(streams):
            read(tiff, 0, stream, len(stream), start + n * size, size)
        return bool(self._library.TIFFFileno(tiff) == _SOUND)


@per_process(maxsize=16)
def _idle_handles(frame: Frame) -> list[_Handle]:
    """As many as have been in use at once, however many threads come and go."""
    return []


def _open(frame: Frame) -> int | None:
    """A TIFF of one strip, which stands for every stream of the frame."""
    library = _library()
    options = library.TIFFOpenOptionsAlloc()
    # Handlers have to be C. They are called with the handle and then the word given here.
    library.TIFFOpenOptionsSetErrorHandlerExtR(options, library.TIFFSetFileno, _FAULTY)
    library.TIFFOpenOptionsSetWarningHandlerExtR(options, library.TIFFSetFileno, _FAULTY)
    try:
        with os.fdopen(os.memfd_create("frame"), "wb", buffering=0) as file:
            os.pwrite(file.fileno(), _empty_tiff(frame), 0)
            tiff: int | None = library.TIFFFdOpenExt(file.fileno(), b"frame", b"rm", options)
    except OSError:  # Descriptors have run out, or a sandbox forbids files in memory.
        return None
    finally:
        library.TIFFOpenOptionsFree(options)
    return tiff


def _empty_tiff(frame: Frame) -> bytes:
    shorts: dict[int, Sequence[int]] = {
        256: [frame.width],
        257: [frame.height],
        258: [8],  # BitsPerSample
        259: [7],  # Compression
        262: [frame.photometric],
        273: [0],  # StripOffsets
        277: [frame.samples],
        279: [0],  # StripByteCounts
        530: divmod(frame.sampling, 16),
    }
    entries = [struct.pack("<HHI2H", tag, 3, len(v), *(*v, 0)[:2]) for tag, v in shorts.items()]
    return b"".join((b"II*\0", struct.pack("<IH", 8, len(entries)), *entries, bytes(4)))


_SIGNATURES = {
    "TIFFOpenOptionsAlloc": (c_void_p,),
    "TIFFOpenOptionsSetErrorHandlerExtR": (None, c_void_p, c_void_p, c_void_p),
    "TIFFOpenOptionsSetWarningHandlerExtR": (None, c_void_p, c_void_p, c_void_p),
    "TIFFOpenOptionsFree": (None, c_void_p),
    "TIFFFdOpenExt": (c_void_p, c_int, c_char_p, c_char_p, c_void_p),
    "TIFFSetField": (c_int, c_void_p, c_int),
    "TIFFSetFileno": (c_int, c_void_p, c_int),
    "TIFFFileno": (c_int, c_void_p),
    "TIFFCleanup": (None, c_void_p),
    "TIFFReadFromUserBuffer": (c_int, c_void_p, c_size_t, c_char_p, c_size_t, c_void_p, c_size_t),
}
"""The result, and then the arguments."""


@per_process()
def _library() -> Any:
    """libtiff's functions, or the reason why they cannot be used, which is logged once."""
    if isinstance(library := _load(), str):
        _logger.warning("JPEG tiles are decoded more slowly on the CPU, because %s", library)
    return library


@functools.cache
def _load() -> Any:
    """The answer depends on what was loaded before, so a forked child keeps its parent's."""
    if not hasattr(os, "memfd_create"):
        return "this system has no memfd_create"
    try:
        path = importlib.import_module("imagecodecs._tiff").__file__
        library: Any = ctypes.PyDLL(path)  # Only the call that decodes gives up the GIL.
        library.TIFFReadFromUserBuffer = ctypes.CDLL(path).TIFFReadFromUserBuffer
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (AttributeError, ImportError, OSError) as error:
        return f"imagecodecs does not export libtiff 4.5 or later ({error})"
    # Ours would then have been linked to parts of the other, whose structures differ.
    shared = getattr(ctypes.CDLL(None), "TIFFCleanup", library.TIFFCleanup)
    if len({ctypes.cast(each, c_void_p).value for each in (shared, library.TIFFCleanup)}) > 1:
        return "a library that was loaded earlier, such as libvips, has brought another libtiff"
    return library
