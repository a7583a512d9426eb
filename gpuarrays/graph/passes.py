"""Passes: layers that go through a whole array for small results, such as its statistics.

A pass over a source reads it anew, so that no block is held for what comes after.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dask.highlevelgraph import MaterializedLayer


class Pass(MaterializedLayer):
    def __init__(self, tasks: Mapping[Any, Any], end: Any) -> None:
        """The key `end` needs the whole array."""
        super().__init__(tasks)
        self.end = end


def passes_in(collections: Iterable[Any]) -> Sequence[Pass]:
    layers = (layer for each in collections for layer in each.dask.layers.values())
    return [layer for layer in layers if isinstance(layer, Pass)]
