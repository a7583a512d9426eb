"""What the headers of zstd frames say (RFC 8878, section 3.1.1.1)."""

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model.tiles import Column

LONGEST_HEADER = 18
UNSTATED = -1
_DESCRIPTOR = 4


def stated_sizes(headers: NDArray[np.uint8]) -> Column:
    """How many bytes each row's frame decompresses to, or `UNSTATED`."""
    descriptor = headers[:, _DESCRIPTOR].astype(np.int64)
    single_segment = descriptor >> 5 & 1
    start = _DESCRIPTOR + 2 - single_segment + np.array([0, 1, 2, 4])[descriptor & 3]
    width = np.where(descriptor >> 6, 1 << (descriptor >> 6), single_segment)
    field = np.take_along_axis(headers, start[:, None] + np.arange(8), axis=1)
    field[np.arange(8) >= width[:, None]] = 0
    sizes = np.minimum(field.view("<u8").ravel(), np.iinfo(np.int64).max).astype(np.int64)
    return np.where(width, sizes + 256 * (width == 2), UNSTATED)
