"""Decompresses one stream on the host, into no more than the room that it is given."""

import gzip
import io
import struct
import zlib
from typing import Any

import imagecodecs

from gpuarrays._util.faults import outside_cause
from gpuarrays.codecs.batch import DamagedError

SLACK = 8
"""Writers pad streams, and some codecs take that for a byte or two of data."""
_LZW_END = f"{257:b}"
_GZIP_FLAGS, _HAS_HEADER_CRC = 3, 2
_BLOSC_SIZES = struct.Struct("<4xI4xI")
"""Of what a frame holds, and of the frame."""


def one(codec: str, stream: memoryview, out: memoryview, size: int) -> int:
    """Into `size` and `SLACK` bytes. Returns how many of them it filled."""
    name = codec.partition("/")[0]
    decode = _DECODERS.get(name) or getattr(imagecodecs, f"{name}_decode")
    try:
        count = len(decode(stream, out=out[: size + SLACK]))
    except (
        RuntimeError,
        ValueError,
        EOFError,
        gzip.BadGzipFile,
        struct.error,
        zlib.error,
    ) as error:
        if cause := outside_cause(error):
            raise cause from None
        if not any(sign in str(error).upper() for sign in ("SMALL", "INSUFFICIENT")):
            raise DamagedError(f"{name} cannot decompress it ({error})") from None
        count = size + SLACK
    if count == size + SLACK:
        raise DamagedError(f"it inflates past its size of {size} bytes")
    return count


def _lzw(stream: Any, out: memoryview) -> Any:
    """As libtiff does, it reads streams whose end code is missing or has the wrong width."""
    if not f"{int.from_bytes(stream[-3:]):b}".rstrip("0").endswith(_LZW_END):
        # imagecodecs can drop the last bits of a stream.
        stream = bytes(stream) + b"\0"
    try:
        return imagecodecs.lzw_decode(stream, out=out)
    except imagecodecs.LzwError:
        return imagecodecs.lzw_decode(stream, out=out[:-SLACK])


def _zlib(stream: Any, out: memoryview) -> Any:
    """By libdeflate, which is faster than zlib."""
    return imagecodecs.deflate_decode(stream, out=out)


def _gzip(stream: Any, out: memoryview) -> Any:
    """libdeflate skips the checksum of a header, and reads no more than one member."""
    plain = imagecodecs.gzip_decode(stream, out=out)
    if stream[_GZIP_FLAGS] & _HAS_HEADER_CRC:
        zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(stream, 1)
    if len(plain) + SLACK >= len(out):
        return plain
    return out[: gzip.GzipFile(fileobj=io.BytesIO(stream)).readinto(out)]


def _lz4(stream: Any, out: memoryview) -> Any:
    """One block after its size, as numcodecs writes it."""
    (stated,) = struct.unpack_from("<I", stream)
    if stated >= len(out):
        return out
    if len(plain := imagecodecs.lz4_decode(stream[4:], out=out[:stated])) != stated:
        raise ValueError(f"it holds {len(plain)} bytes, and says {stated}")
    return plain


def _blosc(stream: Any, out: memoryview) -> Any:
    """c-blosc is not told the length of a frame, and believes its header."""
    stated, stored = _BLOSC_SIZES.unpack_from(stream)
    if not _BLOSC_SIZES.size <= stored <= len(stream):
        raise ValueError(f"it has {len(stream)} bytes, and says {stored}")
    if stated >= len(out):
        return out
    return imagecodecs.blosc_decode(stream[:stored], numthreads=1, out=out[:stated])


_DECODERS = {"lzw": _lzw, "zlib": _zlib, "gzip": _gzip, "lz4": _lz4, "blosc": _blosc}
