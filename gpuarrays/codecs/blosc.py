"""Chunks as Blosc 1 frames, each of one block: its bytes shuffled, and compressed with zlib.

Blosc has no checksum, but zlib's streams do. So even noise is compressed, and never stored bare.
"""

from collections.abc import Sequence

import numpy as np

from gpuarrays.codecs.encode import LEVEL, Packed, encode
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import address_of, module_of
from gpuarrays.runtime.kernel import Kernel
from gpuarrays.runtime.launch_lock import launching
from gpuarrays.runtime.streams import side_stream

SETTINGS = {"id": "blosc", "cname": "zlib", "clevel": LEVEL, "shuffle": 1, "blocksize": 0}
"""As Zarr v2 gives them."""
LARGEST_CHUNK = 680 << 20
"""c-blosc refuses a block that is a little larger."""

_VERSIONS, _SHUFFLED_UNSPLIT_ZLIB = (2, 1), 0x01 | 0x10 | 3 << 5
_HEADER, _BLOCK_START = 24, 20
"""Blosc's own 16 bytes are followed by where the block starts, and there by its stream's length."""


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
    starts = np.cumsum(lengths) - lengths
    if not Kernel.takes(streams.data):
        frames = zip(headers, np.split(streams.data, starts[1:]), stated - lengths, strict=True)
        return Packed.of(
            (b"".join((a.data, b.data, bytes(n))) for a, b, n in frames), checksum=False
        )
    with launching("encode"), side_stream("encode"):
        added = xp.asarray(np.append(headers, np.uint32(0)))
        first = address_of(added) + _HEADER * np.arange(len(lengths))
        stream, zero = address_of(streams.data) + starts, address_of(added) + headers.nbytes
        parts = np.broadcast_arrays(first, _HEADER, stream, lengths, zero, stated - lengths)
        return Packed.from_parts(xp, np.column_stack(parts).reshape(-1, 3, 2), checksum=False)
