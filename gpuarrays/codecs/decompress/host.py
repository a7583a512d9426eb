"""Decompresses one stream on the host, into no more than the room that it is given."""

import gzip
import io
import struct
import zlib
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.faults import outside_cause
from gpuarrays.codecs.batch import DamagedError

SLACK = 8
"""Writers pad streams, and some codecs take that for a byte or two of data."""
_LZW_END = f"{257:b}"
_GZIP_FLAGS, _HAS_HEADER_CRC = 3, 2
_BLOSC_HEADER = struct.Struct("<2x2B3I")
_NOT_COMPRESSED, _NOT_SPLIT, _MOST_SPLITS, _SHORTEST_SPLIT = 2, 16, 16, 128
_FEW_BLOCKS = 64


def one(codec: str, stream: memoryview, out: memoryview) -> int:
    """`out` is `SLACK` longer than the stream should give. Returns how much of it was filled."""
    name = codec.partition("/")[0]
    decode = _DECODERS.get(name) or getattr(imagecodecs, f"{name}_decode")
    try:
        count = len(decode(stream, out=out))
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
        count = len(out)
    if count == len(out):
        raise DamagedError(f"it inflates past its size of {len(out) - SLACK} bytes")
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
    if len(out) - SLACK <= len(plain) == int.from_bytes(stream[-4:], "little"):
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
    flags, item, stated, block, stored = _BLOSC_HEADER.unpack_from(stream)
    if not _BLOSC_HEADER.size <= stored <= len(stream):
        raise ValueError(f"it has {len(stream)} bytes, and says {stored}")
    if stated >= len(out):
        return out
    if stated > _FEW_BLOCKS * block > 0 and not flags & _NOT_COMPRESSED:
        is_split = not flags & _NOT_SPLIT and item <= min(_MOST_SPLITS, block // _SHORTEST_SPLIT)
        _check_apart(
            np.frombuffer(stream, np.uint8, stored), stated // block, item if is_split else 1
        )
    return imagecodecs.blosc_decode(stream[:stored], numthreads=1, out=out[:stated])


def _check_apart(frame: NDArray[np.uint8], blocks: int, splits: int) -> None:
    """If the blocks of a frame shared their bytes, c-blosc would take quadratic time."""
    ends = starts = np.frombuffer(frame, "<u4", blocks, _BLOSC_HEADER.size).astype(np.int64)
    for _ in range(splits):
        ends = ends + 4 + frame.take(ends[:, None] + np.arange(4), mode="clip").view("<u4")[:, 0]
    if (ends - starts).sum() > len(frame):
        raise ValueError("its blocks overlap")


_DECODERS = {"lzw": _lzw, "zlib": _zlib, "gzip": _gzip, "lz4": _lz4, "blosc": _blosc}
