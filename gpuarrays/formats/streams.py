"""Random access to the bytes of one long compressed stream.

The first read decodes all of it, since its checksum is at its end. Deflate leaves checkpoints from
which later reads resume. Other decoders cannot be copied, so their output goes to a temporary file.
"""

import bisect
import bz2
import lzma
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO, Literal, TypeAlias

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import CorruptTileError
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.spool import Extent, Once
from gpuarrays.model import FileKey

Codec: TypeAlias = Literal["deflate", "gzip", "bzip2", "lzw", "zstd", "packbits", "lzma"]

_BEST_RATIO = {
    "deflate": 1032,
    "gzip": 1032,
    "bzip2": 1 << 22,
    "lzma": 1 << 14,
    "lzw": 1 << 12,
    "zstd": 1 << 15,
    "packbits": 64,
}
_ZLIB_OR_GZIP = partial(zlib.decompressobj, 32 + zlib.MAX_WBITS)
_INCREMENTAL: dict[Codec, Callable[[], Any]] = {
    "deflate": _ZLIB_OR_GZIP,
    "gzip": _ZLIB_OR_GZIP,
    "bzip2": bz2.BZ2Decompressor,
    "lzma": partial(lzma.LZMADecompressor, memlimit=1 << 30),
}
_NEXT_MEMBER = (b"\x1f\x8b", b"BZ")
_INPUT, _OUTPUT = 1 << 15, 1 << 20
"""Bytes in one step. A checkpoint holds one input, beside 40 kB of zlib's."""
_CHECKPOINTS_IN_STREAM, _CHECKPOINTS_IN_PROCESS = 1024, 2048

_checkpoints: dict[object, int] = {}
"""How many each living index holds."""


@dataclass
class _Cursor:
    """A place in a stream that is decoded step by step."""

    decoder: Any = None
    """None before each member."""
    consumed: int = 0
    position: int = 0

    def copy(self) -> "_Cursor":
        return replace(self, decoder=self.decoder and self.decoder.copy())


@dataclass(frozen=True, eq=False)
class Stream:
    """`length` bytes at `offset`, which decompress to `size`. Threads and forks may share it.

    Making one reads nothing, and raises `UnreadableError` if the two sizes cannot both be true.
    """

    files: Files
    file: FileKey
    offset: int
    length: int
    codec: Codec
    size: int
    padding: int = field(default=0, kw_only=True)
    """How many further bytes it may decompress to."""
    _decoded: Once[list[_Cursor] | Extent] = field(default_factory=Once, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.offset < 0 or self.size > self._stored * _BEST_RATIO[self.codec]:
            raise UnreadableError(
                f"{self._stored} bytes of {self.codec} data are too few to hold {self.size} bytes"
            )

    def read(self, start: int, count: int) -> NDArray[np.uint8]:
        """A new array. Raises `CorruptTileError` if any part of the stream is damaged."""
        if not 0 <= start <= start + count <= self.size:
            raise IndexError(f"{count} bytes at {start} lie outside a stream of {self.size}")
        if not count:
            return np.empty(0, np.uint8)
        decoded = self._decoded.get(self._decode)
        if isinstance(decoded, Extent):
            return decoded.read(start, count)
        cursor = decoded[bisect.bisect(decoded, start, key=lambda each: each.position) - 1].copy()
        out = np.empty(count, np.uint8)
        with self.files.open(self.file) as source:
            for at, piece in self._pieces(source, cursor):
                part = np.frombuffer(piece, np.uint8)[max(0, start - at) : start + count - at]
                out[max(0, at - start) :][: len(part)] = part
                if cursor.position >= start + count:
                    break
        return out

    @property
    def checkpoint_spacing(self) -> int:
        """In decoded bytes, if that is over a step's."""
        return self.size // _CHECKPOINTS_IN_STREAM

    @property
    def _stored(self) -> int:
        return max(0, min(self.length, self.file.size - self.offset))

    def _decode(self) -> list[_Cursor] | Extent:
        with self.files.open(self.file) as source:
            if self.codec not in _INCREMENTAL:
                return self._spool_at_once(source)
            spacing = max(_OUTPUT, self.checkpoint_spacing)
            needed = (self.size - 1) // spacing
            no_room = needed and needed + sum(_checkpoints.values()) > _CHECKPOINTS_IN_PROCESS
            if _INCREMENTAL[self.codec] is not _ZLIB_OR_GZIP or no_room:
                extent = Extent(self.size + self.padding)
                for at, piece in self._pieces(source, _Cursor()):
                    extent.write(at, piece)
                return extent
            cursor, index = _Cursor(), [_Cursor()]
            if needed:
                _checkpoints[token := object()] = needed
                weakref.finalize(index[0], _checkpoints.pop, token)
            for _ in self._pieces(source, cursor):
                if len(index) * spacing <= cursor.position < self.size:
                    index.append(cursor.copy())
            return index

    def _pieces(self, source: BinaryIO, cursor: _Cursor) -> Iterator[tuple[int, bytes]]:
        """Decoded bytes with their position, from `cursor` on, which moves past each."""
        source.seek(self.offset + cursor.consumed)
        data = b""
        while True:
            starved = getattr(cursor.decoder, "needs_input", True)
            if starved and len(data) < len(_NEXT_MEMBER[0]):
                data += source.read(min(_INPUT, self._stored - cursor.consumed - len(data)))
            if cursor.decoder is None:
                # Writers pad what follows the last member.
                if not data or (cursor.position >= self.size and data[:2] not in _NEXT_MEMBER):
                    return self._check_size(cursor.position)
                cursor.decoder = _INCREMENTAL[self.codec]()
            decoder, at = cursor.decoder, cursor.position
            with self._decoding():
                piece = decoder.decompress(data, min(_OUTPUT, self._too_many - at))
            if starved and not (data or piece or decoder.eof):
                raise CorruptTileError(f"its {self.codec} stream is cut off after {at} bytes")
            rest = decoder.unused_data if decoder.eof else getattr(decoder, "unconsumed_tail", b"")
            cursor.consumed += len(data) - len(rest)
            cursor.decoder, data = None if decoder.eof else decoder, rest
            cursor.position += len(piece)
            if cursor.position > self.size:
                self._check_size(cursor.position)
            yield at, piece

    def _spool_at_once(self, source: BinaryIO) -> Extent:
        """imagecodecs works on whole arrays, so both of them are mapped from the disk."""
        stored, extent = Extent(self._stored), Extent(self._too_many)
        source.seek(self.offset)
        for at in range(0, stored.size, _OUTPUT):
            stored.write(at, source.read(min(_OUTPUT, stored.size - at)))
        data, out = stored.mapped(), extent.mapped()
        with self._decoding():
            size = len(getattr(imagecodecs, f"{self.codec}_decode")(data, out=out))
        self._check_size(size)
        return extent

    @property
    def _too_many(self) -> int:
        return self.size + self.padding + 1

    def _check_size(self, size: int) -> None:
        if size >= self._too_many:
            raise CorruptTileError(f"its {self.codec} stream inflates past {self.size} bytes")
        if size < self.size:
            raise CorruptTileError(f"its {self.codec} stream holds {size} of {self.size} bytes")

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (zlib.error, lzma.LZMAError, OSError, RuntimeError, ValueError) as error:
            if "too small" in str(error).lower().replace("_", " "):
                self._check_size(self._too_many)
            raise CorruptTileError(f"its {self.codec} stream is damaged: {error}") from None
