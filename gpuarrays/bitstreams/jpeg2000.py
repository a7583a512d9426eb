"""JPEG 2000 streams on the host, where OpenJPEG decodes them."""

from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays.bitstreams.pictures import CODESTREAM_START, check_size
from gpuarrays.model.encoding import Delegated, Jpeg2000
from gpuarrays.model.level import TiledLevel

CODING_STYLE, TILE_PART = b"\xff\x52", b"\xff\x90"

_START, _START_OF_DATA, _END = b"\xff\x4f", b"\xff\x93", b"\xff\xd9"
_FRACTION_BITS = 16
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.34414, 1.772], [1.402, -0.71414, 0]])
_FIXED_POINT = np.rint(_YCBCR_TO_RGB * (1 << _FRACTION_BITS)).astype(np.int32)
"""libjpeg's, as in ``codecs/ycbcr.cuh``."""


def on_host(level: TiledLevel, encoding: Jpeg2000) -> Delegated:
    shape, dtype = (*level.tile_shape, level.samples), level.dtype
    return Delegated(
        encoding.name, lambda data, _: decode(data, shape, dtype, ycbcr=encoding.ycbcr)
    )


def decode(
    stream: bytes, shape: tuple[int, int, int], dtype: np.dtype[Any], *, ycbcr: bool
) -> NDArray[Any]:
    """Rows, columns and samples, of at most about `shape`. Damage is a `ValueError`."""
    check_size(stream, shape)
    try:
        pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(stream))
    except imagecodecs.Jpeg2kError as error:
        raise ValueError(_fault(stream, str(error))) from None
    except NotImplementedError as error:
        raise ValueError(f"its JPEG 2000 components cannot be combined: {error}") from None
    if pixels.itemsize > dtype.itemsize:
        raise ValueError(f"its samples are {pixels.dtype}, and the file declares {dtype}")
    return ycbcr_to_rgb(stream, pixels) if ycbcr else pixels


def ycbcr_to_rgb(stream: bytes, pixels: NDArray[Any]) -> NDArray[Any]:
    """Finish decoding a tile whose container says that it holds Y, Cb and Cr.

    The decoder has already converted it if the stream shows the need: through a JP2 header,
    subsampled chroma or its own colour transform.
    """
    plain = stream.startswith(CODESTREAM_START) and pixels.shape[2:] == (3,)
    if not plain or pixels.dtype != np.uint8:
        return pixels
    subsampled = stream[46:48] != b"\1\1"
    if subsampled or has_transform(stream):
        return pixels
    scaled = (pixels - np.array([0, 128, 128], np.int32)) @ _FIXED_POINT
    rgb: NDArray[Any] = (scaled + (1 << _FRACTION_BITS - 1)) >> _FRACTION_BITS
    return rgb.clip(0, 255).astype(np.uint8)


def markers(stream: bytes) -> Iterator[tuple[bytes, int]]:
    """Those before the first packet of a bare codestream, each with its position."""
    at = len(_START)
    while at < len(stream) and not stream.startswith(_START_OF_DATA, at):
        yield stream[at : at + 2], at
        at += 2 + int.from_bytes(stream[at + 2 : at + 4])


def has_transform(stream: bytes) -> bool:
    """Of the colours."""
    return any(_coding_style(stream)[8:9])


def is_reversible(stream: bytes) -> bool:
    """Whether its wavelet is the one of integers."""
    return any(_coding_style(stream)[13:14])


def _coding_style(stream: bytes) -> bytes:
    """The header of the first tile-part may overrule the main one."""
    at = dict(markers(stream)).get(CODING_STYLE, len(stream))
    return stream[at : at + 14]


def _fault(stream: bytes, message: str) -> str:
    """imagecodecs names only the call that failed."""
    if CODESTREAM_START not in stream:
        return "it holds no JPEG 2000 stream"
    if not stream.rstrip(b"\0").endswith(_END):
        return "its JPEG 2000 stream breaks off"
    part = "header is" if "read_header" in message else "packets are"
    return f"its JPEG 2000 {part} damaged"
