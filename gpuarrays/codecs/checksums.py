"""Checksums of many stretches of one buffer."""

from pathlib import Path
from typing import Any, Literal

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import CHECKSUM_BYTES
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import Kernel

Name = Literal["crc32c", "crc32", "adler32"]

_SOURCE = Path(__file__).with_suffix(".cu")
_RESIDUE = 0x48674BC7
"""The CRC32C of any bytes that end in their own."""


def suffix(data: Any) -> bytes:
    """The CRC32C of bytes on the host, as Zarr stores it after them."""
    return int(google_crc32c.value(data)).to_bytes(CHECKSUM_BYTES, "little")


def holds(data: Any) -> bool:
    """Whether bytes on the host end in their CRC32C."""
    return len(data) >= CHECKSUM_BYTES and google_crc32c.value(data) == _RESIDUE


def hold(data: Block, offsets: Column, lengths: Column, *, on_device: bool) -> NDArray[np.bool_]:
    """Whether each stretch ends in its CRC32C, and holds more than that."""
    if on_device:
        sound = to_host(finish(of_stretches("crc32c", data, offsets, lengths))) == _RESIDUE
    else:
        sound = np.array([holds(data[at:][:n]) for at, n in zip(offsets, lengths, strict=True)])
    return np.asarray(sound & (lengths > CHECKSUM_BYTES))


def of_stretches(name: Name, data: Block, offsets: Column, lengths: Column) -> Block:
    """On the device. Each has its bytes in the order in which Zarr, gzip or zlib stores them."""
    sums = module_of(data).empty(len(offsets), np.uint32)
    _launch(name, data, offsets, lengths, sums)
    return sums


def put_suffixes(data: Block, offsets: Column, lengths: Column) -> None:
    """On the device, write each stretch's CRC32C right after it."""
    _launch("crc32c", data, offsets, lengths, 0)


def _launch(name: Name, data: Block, offsets: Column, lengths: Column, sums: Block | int) -> None:
    stretches = module_of(data).asarray(np.column_stack((offsets, lengths)))
    Kernel(_SOURCE, name)((len(offsets),), data, stretches, sums)
