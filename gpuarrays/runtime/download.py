"""Large copies to the host, through a small pinned buffer.

A copy straight into pageable memory holds up the CUDA calls of every other thread while it lasts,
and pinning whole blocks would keep gigabytes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block
from gpuarrays.runtime.arrays import device_of, module_of

_PIECE_BYTES = 16 << 20


def pieces(data: Block) -> Iterator[bytes | memoryview]:
    """An array of bytes, on the host. Each piece is valid until the next is asked for."""
    if device_of(data) == "cpu":
        yield data.data
        return
    import cupyx

    pinned = cupyx.empty_pinned(_PIECE_BYTES, np.uint8)
    for start in range(0, len(data), len(pinned)):
        piece = data[start : start + len(pinned)]
        yield piece.get(out=pinned[: len(piece)]).data


def whole(array: Block) -> NDArray[Any]:
    """An array of uint8, on the host and in C order."""
    array = module_of(array).ascontiguousarray(array)
    if device_of(array) == "cpu":
        return np.asarray(array)
    out, start = np.empty(array.size, np.uint8), 0
    for piece in pieces(array.ravel()):
        out[start : (start := start + len(piece))] = np.frombuffer(piece, np.uint8)
    return out.reshape(array.shape)
