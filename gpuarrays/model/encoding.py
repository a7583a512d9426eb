"""How a level's tiles are stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Raw:
    """Uncompressed samples, row by row."""

    name: ClassVar[str] = "uncompressed"
    swapped: bool = False
    """Whether the file's byte order is the opposite of this machine's."""
    predictor: Literal["none", "integer", "float"] = "none"
    """How each sample is stored as a difference from its left neighbour: TIFF's 1, 2 and 3."""


@dataclass(frozen=True)
class Compressed:
    """Raw tiles, each compressed as a stream of bytes. A deflate stream has zlib's ends."""

    name: Literal["lzw", "deflate", "zstd", "packbits", "lzma"]
    inner: Raw


@dataclass(frozen=True)
class Jpeg:
    """One 8-bit JPEG stream for each tile, grey or of three components."""

    name: ClassVar[str] = "jpeg"
    tables: tuple[bytes, ...]
    """For each plane, a tables-only stream that is loaded before each of its tiles, or nothing."""
    ycbcr: bool = True
    """What the container says the components are. A stream's own markers overrule it."""
    bare: bool = False
    """Whether each tile is only a restart interval: entropy-coded data, then RSTn or EOI.

    `tables` then holds a tile's whole header, from SOI to the end of SOS, with no DRI.
    """


@dataclass(frozen=True)
class Jpeg2000:
    """One JPEG 2000 stream for each tile: integers of 1 or 2 bytes, in one or three components."""

    name: ClassVar[str] = "jpeg2000"
    ycbcr: bool = False
    """Whether the container says that they are Y, Cb and Cr. A stream may say so itself."""

    @staticmethod
    def holds(dtype: np.dtype[Any], samples: int) -> bool:
        return dtype.kind in "iu" and dtype.itemsize <= 2 and samples in (1, 3)


@dataclass(frozen=True)
class Delegated:
    """An encoding that another library decodes, on the host."""

    name: str
    decode: Callable[[bytes, int], NDArray[Any]]
    """Turns a tile's bytes and its number into an array of (rows, columns, samples)."""


@dataclass(frozen=True)
class Wrapped:
    """Zarr's chunks: tiles in another encoding, which may be compressed and then checksummed."""

    inner: Raw | Jpeg
    depth: tuple[int, ...]
    """A chunk's extent along each leading axis. It holds that many planes' tiles, in C order."""
    compression: str | None
    """One of "zstd", "gzip", "zlib" and "lz4", or Blosc and its compressor, as in "blosc/zstd"."""
    checksum: bool
    """Whether a CRC32C follows each chunk."""

    @property
    def name(self) -> str:
        return (self.compression or self.inner.name).partition("/")[0]


Encoding: TypeAlias = Raw | Compressed | Jpeg | Jpeg2000 | Delegated | Wrapped
