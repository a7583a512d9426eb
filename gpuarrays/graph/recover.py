"""Finds the source behind a dask array.

This is the only module that looks inside dask's layers. `source_of` is an optimisation: where
it finds nothing, callers work on the array's blocks and get the same values. `files_behind` is a
safeguard, and sees only slides that are still layers of the graph.
"""

from collections.abc import Mapping

import dask.array as da
from dask.array.core import getter
from dask.blockwise import Blockwise

from gpuarrays.graph.source import Source


def source_of(array: da.Array) -> Source | None:
    """The source whose `to_dask` made exactly this array."""
    source = _source_in(_layers(array).get(array.name))
    return source if source and source.shape == array.shape else None


def files_behind(array: da.Array) -> set[str]:
    """The paths of the slides that computing the array would read."""
    sources = map(_source_in, _layers(array).values())
    return {source.origin.file.path for source in sources if source}


def _layers(array: da.Array) -> Mapping[str, object]:
    return getattr(array.dask, "layers", {})


def _source_in(layer: object) -> Source | None:
    if isinstance(layer, Blockwise) and getattr(layer.task, "func", None) is getter:
        candidate = layer.indices[0][0]
        return candidate if isinstance(candidate, Source) else None
    return None
