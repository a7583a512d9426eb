"""Cuts out of copied tiles what is not needed to decode them, since it may name a patient."""

import numpy as np
from numpy.typing import NDArray

from gpuarrays.bitstreams.jpeg import APP0, APP14, END_OF_IMAGE, SOS
from gpuarrays.model.tiles import Column

COMMENT_2000 = 0x64
_TEXT = (COMMENT_2000, *(marker for marker in range(APP0 + 1, 0xFF) if marker != APP14))
"""APP0 and APP14 say what the colours are. JPEG and JPEG 2000 share none of these markers."""
_PIXELS = (SOS, 0x90, 0x93)
"""A scan, a tile-part or its packets."""


def without_text(data: NDArray[np.uint8], spans: Column) -> Column:
    """From (tiles, 2) of JPEG or JPEG 2000 that start at a marker, (tiles, pieces to keep, 2).

    It follows all the headers at once, since each tile may have tables and comments of its own.
    """
    starts, at, ends = spans[:, 0].copy(), spans[:, 0].copy(), spans.sum(axis=1)
    rows, pieces = np.arange(len(spans)), []
    while len(rows := rows[at[rows] + 4 <= ends[rows]]):
        prefix, marker, high, low = data[at[rows] + np.arange(4)[:, None]].astype(np.int64)
        after = at[rows] + np.where(marker == 0xFF, 1, 2 + (high << 8 | low))
        goes_on = (prefix == 0xFF) & ~np.isin(marker, _PIXELS) & (after <= ends[rows])
        is_text = goes_on & np.isin(marker, _TEXT)
        kept, cut = np.zeros_like(spans), rows[is_text]
        kept[cut] = np.c_[starts[cut], at[cut] - starts[cut]]
        pieces += [kept] * bool(kept[:, 1].any())
        starts[cut], rows = after[is_text], rows[goes_on]
        at[rows] = after[goes_on]
    return np.stack([*pieces, np.c_[starts, _ends(data, at, ends) - starts]], axis=1)


def _ends(data: NDArray[np.uint8], starts: Column, ends: Column) -> Column:
    """Without whatever follows the last marker, which is the same in both."""
    rows, ends = np.flatnonzero(ends - starts > 3), ends.copy()
    ends[rows] -= (data[ends[rows, None] - (3, 2)] == [*END_OF_IMAGE]).all(axis=1)  # DICOM's pad
    for row in rows[(data[ends[rows, None] - (2, 1)] != [*END_OF_IMAGE]).any(axis=1)]:
        if (last := data[starts[row] : ends[row]].tobytes().rfind(END_OF_IMAGE)) >= 0:
            ends[row] = starts[row] + last + len(END_OF_IMAGE)
    return ends
