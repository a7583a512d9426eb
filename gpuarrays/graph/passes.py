"""Passes: layers that go through a whole array for small results, such as its statistics.

A pass over a source reads it anew, so that no block is held for what comes after.
"""

from collections.abc import Iterable
from typing import Any

from dask.highlevelgraph import MaterializedLayer


class Pass(MaterializedLayer):
    """Marks such a layer."""


def passes_in(collections: Iterable[Any]) -> dict[str, Pass]:
    """By their names."""
    layers = (item for each in collections for item in each.dask.layers.items())
    return {name: layer for name, layer in layers if isinstance(layer, Pass)}
