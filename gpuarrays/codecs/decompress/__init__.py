"""Decompresses a batch of lossless streams, each into a row of one array."""

from dataclasses import dataclass

import numpy as np

from gpuarrays.codecs.batch import DamagedError
from gpuarrays.codecs.decompress import device
from gpuarrays.codecs.decompress.device import why_not_on_device
from gpuarrays.codecs.decompress.host import SLACK, one
from gpuarrays.model import Block
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import module_of

__all__ = ["SLACK", "Decompressed", "batch", "one", "why_not_on_device"]

_ALIGNMENT = 16


@dataclass(frozen=True)
class Decompressed:
    data: Block
    offsets: Column
    lengths: Column
    faults: dict[int, str]
    """Why some of the streams, by their positions, gave nothing."""


def batch(
    codec: str, data: Block, offsets: Column, lengths: Column, size: int, *, on_device: bool
) -> Decompressed:
    """No stream should give more than `size` bytes. What fails on the host is damaged."""
    stride = -(-(size + SLACK) // _ALIGNMENT) * _ALIGNMENT
    stack = module_of(data).empty((len(offsets), stride), np.uint8)
    counts, faults = np.zeros_like(offsets), {}
    if not on_device:
        for row, (at, length) in enumerate(zip(offsets.tolist(), lengths.tolist(), strict=True)):
            try:
                counts[row] = one(codec, data.data[at : at + length], stack[row].data, size)
            except DamagedError as error:
                faults[row] = str(error)
    elif len(offsets):
        counts = device.decode(codec, data, offsets, lengths, stack, size)
        failed = np.flatnonzero(counts < 0).tolist()
        faults = dict.fromkeys(failed, f"the GPU does not decode its {codec} stream")
    return Decompressed(stack.ravel(), np.arange(len(stack)) * stride, counts, faults)
