"""Finds the source behind a dask array.

This is the only module that looks inside dask's layers. It is an optimisation: where it finds
nothing, callers work on the array's blocks and get the same values.
"""

import dask.array as da
from dask.array.core import getter
from dask.blockwise import Blockwise

from gpuarrays.graph.source import Source


def source_of(array: da.Array) -> Source | None:
    """The source whose `to_dask` made exactly this array."""
    layer = getattr(array.dask, "layers", {}).get(array.name)
    if isinstance(layer, Blockwise) and getattr(layer.task, "func", None) is getter:
        candidate = layer.indices[0][0]
        if isinstance(candidate, Source) and candidate.shape == array.shape:
            return candidate
    return None
