"""Chunks as Blosc 1 frames, each of one block: its bytes shuffled, and compressed with zlib.

Blosc has no checksum, but zlib's streams do. So even noise is compressed, and never stored bare.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpuarrays.codecs.encode import LEVEL, Packed, encode
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.kernel import Kernel
from gpuarrays.runtime.launch_lock import launching
from gpuarrays.runtime.streams import side_stream

SETTINGS = {"id": "blosc", "cname": "zlib", "clevel": LEVEL, "shuffle": 1, "blocksize": 0}
"""As Zarr v2 gives them."""
LARGEST_CHUNK = 680 << 20
"""c-blosc refuses a block that is a little larger."""

_FRAME = Kernel(Path(__file__).with_suffix(".cu"), "frame_streams")
_VERSIONS, _SHUFFLED_UNSPLIT_ZLIB = (2, 1), 0x01 | 0x10 | 3 << 5
_HEADER, _BLOCK_START = 24, 20
"""Blosc's own 16 bytes are followed by where the block starts, and there by its stream's length."""
_BYTES_PER_BLOCK = 32 << 10


def encode_blosc(block: Block, chunk: Sequence[int]) -> Packed:
    """As `encode`, and on the same device."""
    xp, item = module_of(block), block.itemsize
    little = block.astype(block.dtype.newbyteorder("<"), copy=False)
    # With the bytes of a value as its first axis, a chunk is cut out already shuffled.
    planes = xp.moveaxis(little[..., None].view(np.uint8), -1, 0)
    streams = encode(planes, (item, *chunk), "zlib", checksum=False)

    size, lengths = int(np.prod(chunk)) * item, streams.lengths
    stated = lengths + (lengths == size)  # One of just that length would be taken for the pixels.
    totals = _HEADER + stated
    kind = int.from_bytes(bytes((*_VERSIONS, _SHUFFLED_UNSPLIT_ZLIB, item)), "little")
    words = np.broadcast_arrays(kind, size, size, totals, _BLOCK_START, stated)
    headers = np.column_stack(words).astype("<u4")
    moves = np.column_stack((np.cumsum(lengths) - lengths, lengths, np.cumsum(totals) - totals))
    if Kernel.takes(streams.data):
        with launching("encode"), side_stream("encode"):
            out = xp.zeros(int(totals.sum()), np.uint8)
            frames = xp.asarray(np.column_stack((moves, headers.view(np.int64))))
            _FRAME((len(moves), -(-size // _BYTES_PER_BLOCK)), streams.data, frames, out)
        return Packed(out, totals)
    out = np.zeros(totals.sum(), np.uint8)
    for header, (start, length, to) in zip(headers.view(np.uint8), moves, strict=True):
        out[to : to + _HEADER] = header
        out[to + _HEADER : to + _HEADER + length] = streams.data[start : start + length]
    return Packed(out, totals)
