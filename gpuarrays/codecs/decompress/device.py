"""Launches the kernel for a kind of stream."""

from pathlib import Path

import numpy as np

from gpuarrays.model import Block
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import Kernel

_LZW = Kernel(Path(__file__).with_name("lzw.cu"), "decode_lzw")


def why_not_on_device(codec: str, size: int) -> str | None:
    return None if codec == "lzw" else f"{codec} has no GPU decoder"


def decode(
    codec: str, data: Block, offsets: Column, lengths: Column, stack: Block, size: int
) -> Column:
    xp = module_of(data)
    streams, counts = xp.asarray(np.column_stack((offsets, lengths))), xp.empty(len(stack), "i8")
    _LZW((len(stack),), data, streams, stack, stack.shape[1], size, counts)
    return to_host(finish(counts))
