"""Decompresses a batch of streams, each into a row of one array."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.faults import outside_cause
from gpuarrays.codecs import checksums, nvcomp
from gpuarrays.codecs.batch import DamagedError
from gpuarrays.codecs.encode import repack
from gpuarrays.model import Block
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import Kernel

_LZW = Kernel(Path(__file__).with_name("lzw.cu"), "decode_lzw")
SLACK = 8
"""Writers pad streams, and some codecs take that for a byte or two of data."""
_LZW_END = f"{257:b}"
_ZLIB_HEADER, _ZLIB_TRAILER = 2, 4
_ZSTD_HEADER = 18
_UNSTATED = -1
_ZSTD_DESCRIPTOR = 4


@dataclass(frozen=True)
class Inflated:
    data: Block
    offsets: Column
    lengths: Column
    faults: dict[int, str]
    """Why some of the streams, by their positions, gave nothing."""


def why_not_on_device(codec: str, size: int, *, trusted: bool) -> str | None:
    if codec == "lzw":
        return None
    if codec not in ("zstd", "deflate"):
        return f"{codec} has no GPU decoder"
    if not trusted:
        return "nvCOMP is unsafe on damaged data, and needs a checksum or trusted=True"
    return nvcomp.why_not(size)


def batch(
    codec: str, data: Block, offsets: Column, lengths: Column, size: int, *, on_device: bool
) -> Inflated:
    """No stream should give more than `size` bytes. What fails on the host is damaged."""
    stack = module_of(data).empty((len(offsets), nvcomp.aligned(size + SLACK)), np.uint8)
    counts, faults = np.zeros_like(offsets), {}
    if not on_device:
        for row, (at, length) in enumerate(zip(offsets.tolist(), lengths.tolist(), strict=True)):
            try:
                counts[row] = one(codec, data.data[at : at + length], stack[row].data, size)
            except DamagedError as error:
                faults[row] = str(error)
    elif len(offsets):
        counts = _ON_DEVICE[codec](data, offsets, lengths, stack, size)
        failed = np.flatnonzero(counts < 0).tolist()
        faults = dict.fromkeys(failed, f"the GPU does not decode its {codec} stream")
    return Inflated(stack.ravel(), np.arange(len(stack)) * stack.shape[1], counts, faults)


def one(codec: str, stream: memoryview, out: memoryview, size: int) -> int:
    """On the host, into `size` and `SLACK` bytes. Returns how many of them it filled."""
    decode = _lzw_on_host if codec == "lzw" else getattr(imagecodecs, f"{codec}_decode")
    try:
        count = len(decode(stream, out=out[: size + SLACK]))
    except (RuntimeError, ValueError) as error:
        if cause := outside_cause(error):
            raise cause from None
        if not any(sign in str(error).upper() for sign in ("SMALL", "INSUFFICIENT")):
            raise DamagedError(f"{codec} cannot decompress it ({error})") from None
        count = size + SLACK
    if count == size + SLACK:
        raise DamagedError(f"it inflates past its size of {size} bytes")
    return count


def _lzw_on_host(stream: Any, out: memoryview) -> Any:
    """As libtiff does, it reads streams whose end code is missing or has the wrong width."""
    if not f"{int.from_bytes(stream[-3:]):b}".rstrip("0").endswith(_LZW_END):
        # imagecodecs can drop the last bits of a stream.
        stream = bytes(stream) + b"\0"
    try:
        return imagecodecs.lzw_decode(stream, out=out)
    except imagecodecs.LzwError:
        return imagecodecs.lzw_decode(stream, out=out[:-SLACK])


def _lzw(data: Block, offsets: Column, lengths: Column, stack: Block, size: int) -> Column:
    xp = module_of(data)
    streams, counts = xp.asarray(np.column_stack((offsets, lengths))), xp.empty(len(stack), "i8")
    _LZW((len(stack),), data, streams, stack, stack.shape[1], size, counts)
    return to_host(finish(counts))


def _zstd(data: Block, offsets: Column, lengths: Column, stack: Block, size: int) -> Column:
    if not _frames_fit(data, offsets, lengths, size):
        return np.full_like(lengths, -1)
    return nvcomp.decompress("Zstd", data, offsets, lengths, stack, size)


def _frames_fit(data: Block, offsets: Column, lengths: Column, size: int) -> bool:
    """A sound frame that outgrows its buffer can crash nvCOMP, and no checksum rules that out.

    Of the frames that do not state their size, one is tried on the host and stands for all.
    A chunk of several frames is judged by its first.
    """
    room = np.full_like(lengths, _ZSTD_HEADER)
    headers, _ = repack(data, offsets, np.minimum(lengths, room), room)
    sizes = _stated_sizes(to_host(finish(headers)).reshape(len(room), -1))
    for row in np.flatnonzero(sizes == _UNSTATED)[:1]:
        frame = to_host(data[int(offsets[row]) :][: int(lengths[row])])
        try:
            sizes[row] = one("zstd", frame.data, np.empty(size + SLACK, np.uint8).data, size)
        except DamagedError:
            return False
    return bool(sizes.max() <= size)


def _deflate(data: Block, offsets: Column, lengths: Column, stack: Block, size: int) -> Column:
    """nvCOMP wants the bare stream, aligned. zlib's checksum then shows if the result is right."""
    if lengths.min() <= _ZLIB_HEADER + _ZLIB_TRAILER:
        return np.full_like(lengths, -1)
    xp, bare = module_of(data), lengths - _ZLIB_HEADER - _ZLIB_TRAILER
    room = nvcomp.aligned(bare + _ZLIB_TRAILER)
    packed, starts = repack(data, offsets + _ZLIB_HEADER, bare + _ZLIB_TRAILER, room)
    counts = nvcomp.decompress("Deflate", packed, starts, bare, stack, size)
    found = checksums.adler32(stack, np.arange(len(stack)) * stack.shape[1], counts.clip(0))
    stored = packed[xp.asarray((starts + bare)[:, None] + np.arange(_ZLIB_TRAILER))]
    return np.where(to_host(finish(found == stored.view(np.uint32).ravel())), counts, -1)


_ON_DEVICE = {"lzw": _lzw, "zstd": _zstd, "deflate": _deflate}


def _stated_sizes(headers: NDArray[np.uint8]) -> Column:
    """How many bytes each row's zstd frame holds, or `_UNSTATED` (RFC 8878, section 3.1.1.1)."""
    descriptor = headers[:, _ZSTD_DESCRIPTOR].astype(np.int64)
    single_segment = descriptor >> 5 & 1
    start = _ZSTD_DESCRIPTOR + 2 - single_segment + np.array([0, 1, 2, 4])[descriptor & 3]
    width = np.where(descriptor >> 6, 1 << (descriptor >> 6), single_segment)
    field = np.take_along_axis(headers, start[:, None] + np.arange(8), axis=1)
    field[np.arange(8) >= width[:, None]] = 0
    sizes = np.minimum(field.view("<u8").ravel(), np.iinfo(np.int64).max).astype(np.int64)
    return np.where(width, sizes + 256 * (width == 2), _UNSTATED)
