"""How much work a part of a lazy array takes, judged from its graph."""

import math
from graphlib import TopologicalSorter

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import Layer

_BYTES_PER_HIDDEN_VALUE = 24
"""Our tasks read a source for themselves and leave its layers unused, so the graph does not say
what they do. This is about what a colour conversion takes."""


def graph_cost(array: da.Array) -> int:
    """The bytes of all the blocks that computing the array would make or read.

    Each layer counts for the share of its tasks that is needed.
    """
    graph, total = array.dask, 0.0
    wanted, everything = set(flatten(array.__dask_keys__())), graph.get_all_external_keys()
    for name in reversed([*TopologicalSorter(graph.dependencies).static_order()]):
        layer = graph.layers[name]
        if not (needs := layer.cull(wanted, everything)[1]):
            continue
        inputs = set().union(*needs.values())
        wanted |= inputs
        unused = graph.dependencies[name] - {k[0] if isinstance(k, tuple) else k for k in inputs}
        hidden = sum(_values(graph.layers[other])[0] for other in unused)
        size = math.prod(_values(layer)) + hidden * _BYTES_PER_HIDDEN_VALUE
        total += size * len(needs) / len(layer)
    return round(total)


def _values(layer: Layer) -> tuple[int, int]:
    """How many its array holds, and the bytes of each."""
    notes = layer.collection_annotations or {}
    count = math.prod(notes.get("shape", (0,)))
    return 0 if math.isnan(count) else int(count), np.dtype(notes.get("dtype")).itemsize
