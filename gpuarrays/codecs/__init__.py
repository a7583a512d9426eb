"""From the bytes of tiles to pixels.

A decoder takes a batch, writes what it can into place, and returns a `Refusal` for each other tile.
"""

from functools import partial
from typing import Any

from numpy.typing import NDArray

from gpuarrays.codecs import raw
from gpuarrays.codecs.batch import DamagedError, Decoder, Refusal, one_by_one
from gpuarrays.codecs.jpeg import device as jpeg_device
from gpuarrays.codecs.jpeg import host as jpeg_host
from gpuarrays.model import Delegated, Jpeg, Level, Raw

__all__ = ["Refusal", "device_decoder", "host_decoder"]


def device_decoder(level: Level) -> Decoder | None:
    """The GPU decoder of a level, if its encoding has one."""
    match level.encoding:
        case Raw():
            return partial(raw.decode_on_device, level, level.encoding)
        case Jpeg():
            return partial(jpeg_device.decode, level, level.encoding)
        case Delegated():
            return None


def host_decoder(level: Level) -> Decoder:
    """The host decoder of a level. Every tile that it refuses is damaged."""
    match level.encoding:
        case Raw():
            return partial(one_by_one, partial(raw.decode_tile, level, level.encoding))
        case Jpeg():
            return partial(jpeg_host.decode, level, level.encoding)
        case Delegated():
            return partial(one_by_one, partial(_delegate, level.encoding))


def _delegate(encoding: Delegated, data: memoryview, number: int) -> NDArray[Any]:
    stored = bytes(data)
    try:
        if encoding.whole_jpeg:
            jpeg_host.check(encoding.whole_jpeg(stored, number))
        return encoding.decode(stored, number)
    except MemoryError:
        raise
    except Exception as error:  # Each codec library has exception classes of its own.
        raise DamagedError(str(error)) from error
