"""Encodes rings as well-known binary, with no Python object for each polygon."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.shapes.rings import Rings

_LITTLE_ENDIAN, _POLYGON, _MULTIPOLYGON = 1, 3, 6
_GEOMETRY = np.dtype([("order", "u1"), ("kind", "<u4"), ("count", "<u4")])
_HEADER = np.dtype([("multi", _GEOMETRY), ("polygon", _GEOMETRY), ("vertices", "<u4")])
"""All that can go before the vertices of a ring. Most rings have only the end of it."""


def encode(rings: Rings) -> Any:
    """An Arrow array with a polygon or a multipolygon for each object, given `join`'s result."""
    import pyarrow.compute as pc

    count, shells = rings.label.size, np.flatnonzero(rings.is_shell)
    firsts = np.unique(rings.label, return_index=True)[1]
    parts = np.diff(np.searchsorted(shells, firsts), append=shells.size)
    headers, skipped = np.zeros(count, _HEADER), np.full(count, 2 * _GEOMETRY.itemsize)
    headers["vertices"] = 2 * rings.sizes + 1
    for name, kind, at, counts in (
        ("polygon", _POLYGON, shells, np.diff(shells, append=count)),
        ("multi", _MULTIPOLYGON, firsts[parts > 1], parts[parts > 1]),
    ):
        headers[name]["order"], headers[name]["kind"] = _LITTLE_ENDIAN, kind
        headers[name]["count"][at] = counts
        skipped[at] -= _GEOMETRY.itemsize
    is_used = np.arange(_HEADER.itemsize) >= skipped[:, None]

    edges = np.empty((len(rings.points), 4), "<f8")
    edges[:, 0], edges[:, 2] = rings.points[:, 0], rings.next_x
    edges[:, 1] = edges[:, 3] = rings.points[:, 1]
    columns = (
        (headers.view("u1")[is_used.ravel()], _HEADER.itemsize - skipped),
        (edges, edges[0].nbytes * rings.sizes),
        (edges[rings.starts, :2].copy(), np.full(count, edges[0, :2].nbytes)),
        (b"", np.zeros(count, int)),  # The separator
    )
    joined = pc.binary_join_element_wise(*(_binary(*column) for column in columns))
    return _binary(
        joined.buffers()[2], np.add.reduceat(pc.binary_length(joined).to_numpy(), firsts)
    )


def _binary(data: Any, sizes: NDArray[Any]) -> Any:
    import pyarrow as pa

    buffers = [None, pa.py_buffer(np.r_[0, np.cumsum(sizes)]), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), sizes.size, buffers)
