"""Tables whose geometries are made a batch of rows at a time, since they are most of the bytes."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.shapes import wkb
from gpuarrays.shapes.rings import Rings, join

_VERTICES, _VERTICES_PER_ROW = 1 << 20, 16
"""The size of a batch, and what a row's other columns count for."""


@dataclass(frozen=True)
class Batches:
    frame: Any
    """A DataFrame of all the rows. Its columns of geometries only hold their places."""
    crs: dict[str, Any]
    """By the name of each column of geometries. The active one is first."""
    parts: Sequence[tuple[slice, Callable[[], Sequence[Any]]]]
    """Some rows, and a function that gives each of those columns as an Arrow array of WKB."""

    @classmethod
    def of(cls, table: Any) -> Self:
        """Those of a GeoDataFrame."""
        import pandas as pd
        import pyarrow as pa
        import shapely

        others = table.columns[table.dtypes == "geometry"]
        crs = {name: table[name].crs for name in (table.active_geometry_name, *others)}
        frame, columns = pd.DataFrame(table).copy(deep=False), [table[n].to_numpy() for n in crs]
        for name in crs:
            frame[name] = None

        def encode(rows: slice) -> list[Any]:
            encoded = (shapely.to_wkb(column[rows], flavor="iso") for column in columns)
            return [pa.array(column, pa.large_binary()) for column in encoded]

        cuts = _cuts(sum(map(shapely.get_num_coordinates, columns)))
        spans = (slice(*pair) for pair in pairwise(cuts))
        return cls(frame, crs, [(rows, partial(encode, rows)) for rows in spans])


class Pieces:
    """The rings of all the pieces of an image. With a `file`, their points wait in it."""

    def __init__(self, dtype: np.dtype[Any], file: IO[bytes] | None = None) -> None:
        self._dtype, self._file = dtype, file
        self._pieces: list[tuple[NDArray[Any], NDArray[np.int64], Any]] = []
        """The label of each ring, the ends of the rings, and the points or their file offset."""

    def add(self, pieces: Iterable[Rings]) -> None:
        for rings in pieces:
            points: Any = rings.points
            if self._file:
                points = self._file.tell()
                self._file.write(rings.points.data)
                self._file.flush()
            self._pieces.append((rings.label, np.r_[0, np.cumsum(rings.sizes)], points))

    def batches(self, merges: Iterable[tuple[Any, str, str | None]]) -> Batches:
        """A row for each object, merged with tables by the `how` and `on` of each."""
        import pandas as pd

        labels = np.concatenate([np.empty(0, self._dtype), *(each[0] for each in self._pieces)])
        sizes = np.concatenate([np.empty(0), *(np.diff(each[1]) for each in self._pieces)])
        labels, objects = np.unique(labels, return_inverse=True)
        frame = pd.DataFrame({"label": labels, "geometry": np.arange(labels.size)})
        for table, how, on in merges:
            frame = _merged(frame, as_measurements(table), how, on)
        frame = frame.sort_values("geometry", kind="stable", ignore_index=True)
        numbers, frame["geometry"] = frame["geometry"].to_numpy(), None
        # The objects that a merge has left out are read too, so they count.
        copies = np.maximum(np.bincount(numbers, minlength=labels.size), 1)
        cuts = _cuts(2 * np.bincount(objects, sizes) * copies)
        firsts = labels[cuts[:-1]]
        spans = np.array([[*np.searchsorted(own, firsts), own.size] for own, _, _ in self._pieces])
        parts = [
            (
                slice(low, high),
                partial(self._encode, spans[:, n : n + 2], numbers[low:high] - cuts[n]),
            )
            for n, (low, high) in enumerate(pairwise(np.searchsorted(numbers, cuts)))
            if low < high
        ]
        return Batches(frame, {"geometry": None}, parts)

    def _encode(self, spans: NDArray[Any], objects: NDArray[Any]) -> list[Any]:
        pieces = np.flatnonzero(spans[:, 0] < spans[:, 1]).tolist()
        encoded = wkb.encode(join([self._rings(n, *spans[n]) for n in pieces]))
        is_all = np.array_equal(objects, np.arange(len(encoded)))
        return [encoded if is_all else encoded.take(objects)]

    def _rings(self, piece: int, low: int, high: int) -> Rings:
        label, ends, points = self._pieces[piece]
        if self._file:
            offset, points = points, np.empty((ends[high] - ends[low], 2), np.int32)
            os.preadv(self._file.fileno(), [points.data], offset + ends[low] * points[0].nbytes)
        else:
            points = points[ends[low] : ends[high]]
        return Rings(label[low:high], np.diff(ends[low : high + 1]), points)


def _merged(frame: Any, table: Any, how: str, on: str | None) -> Any:
    """pandas would join on every shared column, and lose the objects for which two differ."""
    shared = frame.columns.intersection(table.columns).drop("label")
    if on is None and len(shared):
        pairs = frame[["label", *shared]].merge(table[["label", *shared]], on="label")
        same = [name for name in shared if pairs[f"{name}_x"].equals(pairs[f"{name}_y"])]
        table = table.drop(columns=same)
    return frame.merge(table, how, "label")


def as_measurements(table: Any) -> Any:
    import pandas as pd

    if not isinstance(table, pd.DataFrame):
        raise ArgumentError(f"expected a DataFrame, as measure gives, not {type(table).__name__}")
    if "label" not in table and "label" in table.index.names:
        table = table.reset_index("label")
    if "label" not in table or "geometry" in table:
        raise ArgumentError(
            f"the table needs a column 'label', and none called 'geometry'; it has {[*table]}"
        )
    return table


def _cuts(vertices: NDArray[Any]) -> NDArray[np.intp]:
    """The first row of each batch, and then the count of rows."""
    weights = vertices.astype(np.int64) + _VERTICES_PER_ROW
    batch = (np.cumsum(weights) - weights) // _VERTICES
    return np.append(np.flatnonzero(np.diff(batch, prepend=-1)), batch.size)
