"""From the bytes of tiles to pixels.

A decoder takes a batch, writes what it can into place, and returns a `Refusal` for each other tile.
"""

from functools import partial
from typing import Any

from numpy.typing import NDArray

from gpuarrays.bitstreams.jpeg2000 import on_host as jpeg2000_on_host
from gpuarrays.codecs import compressed, decompress, raw
from gpuarrays.codecs.batch import DamagedError, Decoder, Refusal, one_by_one
from gpuarrays.codecs.jpeg import device as jpeg_device
from gpuarrays.codecs.jpeg import host as jpeg_host
from gpuarrays.codecs.jpeg2000 import device as jpeg2000_device
from gpuarrays.model import (
    Compressed,
    Delegated,
    Encoding,
    Jpeg,
    Jpeg2000,
    Raw,
    TiledLevel,
    Wrapped,
)
from gpuarrays.model.zarr import JPEG_CODEC

__all__ = ["Refusal", "device_decoder", "host_decoder", "register_with_zarr", "why_not_on_device"]


def why_not_on_device(level: TiledLevel) -> str | None:
    """Why the GPU cannot decode a level, or None if it can."""
    if isinstance(level.encoding, Delegated):
        only_some = level.codec in (Jpeg.name, Jpeg2000.name)
        return "this kind of " * only_some + f"{level.codec} has no GPU decoder"
    if isinstance(level.encoding, Compressed):
        return decompress.why_not_on_device(level.codec, level.tile_bytes)
    if isinstance(level.encoding, Jpeg2000):
        return jpeg2000_device.why_not_on_device(level)
    if isinstance(level.encoding, Wrapped) and (compression := level.encoding.compression):
        return decompress.why_not_on_device(compression, level.depth * level.tile_bytes)
    return None


def device_decoder(level: TiledLevel, encoding: Encoding) -> Decoder:
    match encoding:
        case Raw():
            return partial(raw.decode_on_device, level, encoding)
        case Compressed():
            return partial(compressed.decode_on_device, level, encoding)
        case Jpeg():
            return partial(jpeg_device.decode, level, encoding)
        case Jpeg2000():
            return partial(jpeg2000_device.decode, level, encoding)
        case Wrapped():
            inner = device_decoder(level, encoding.inner)
            return partial(compressed.decode_chunks, level, encoding, inner, on_device=True)
    raise AssertionError(f"{encoding.name} has no GPU decoder")


def host_decoder(level: TiledLevel, encoding: Encoding) -> Decoder:
    """Every tile that it refuses is damaged."""
    match encoding:
        case Raw():
            return partial(one_by_one, partial(raw.decode_tile, level, encoding))
        case Compressed():
            return partial(compressed.decode_on_host, level, encoding)
        case Jpeg():
            return partial(jpeg_host.decode, level, encoding)
        case Jpeg2000():
            return host_decoder(level, jpeg2000_on_host(level, encoding))
        case Wrapped(inner=Raw()):
            return partial(compressed.raw_chunks_on_host, level, encoding)
        case Wrapped():
            inner = host_decoder(level, encoding.inner)
            return partial(compressed.decode_chunks, level, encoding, inner, on_device=False)
        case Delegated():
            return partial(one_by_one, partial(_delegate, encoding))


def register_with_zarr() -> None:
    """What the entry point does, for where the package is on the path but not installed."""
    from zarr.registry import register_codec

    from gpuarrays.codecs.jpeg.zarr import JpegCodec

    register_codec(JPEG_CODEC, JpegCodec)


def _delegate(encoding: Delegated, data: memoryview, number: int) -> NDArray[Any]:
    try:
        return encoding.decode(bytes(data), number)
    except Exception as error:  # Each codec library has exception classes of its own.
        raise DamagedError(str(error)) from error
