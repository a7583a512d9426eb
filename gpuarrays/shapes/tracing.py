"""`outlines`: the polygons of the objects in a label image."""

from collections.abc import Sequence
from functools import partial
from typing import IO, Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed

from gpuarrays._util.optional import require
from gpuarrays._util.process import map_on_all_cores
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import as_array
from gpuarrays.graph.build import graph_of
from gpuarrays.graph.chunks import without_empty
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.passes import Pass
from gpuarrays.graph.windows import window_of
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import as_computable, computable
from gpuarrays.shapes import rings
from gpuarrays.shapes.batches import Batches, Pieces, as_measurements
from gpuarrays.workers import schedule

_LONGEST_EDGE = 2**31 - 1


@dataarrays.outlined
def outlines(labels: Any) -> Any:
    """The outline of each object, however many blocks the object spans.

    Outlines follow the edges of pixels, have a vertex only where they turn, and cover the centres
    of just their objects' pixels. All are valid polygons, and depend on neither chunks nor device.
    Pixels that share an edge belong to one polygon, so an object whose parts lie apart, or meet
    only at corners, is a multipolygon.

    Parameters
    ----------
    labels
        Integers along y and x, with 0 for the background. They need not be consecutive. A boolean
        mask is one object with the label 1; `gpuarrays.ndimage.label` numbers its parts.

    Returns
    -------
    geopandas.GeoDataFrame, or a `dask.delayed` one if the labels are lazy
        The columns ``label`` and ``geometry``, sorted by label. Coordinates are the array's own
        pixels, with no CRS. `write` takes the lazy table without holding it whole, also after
        an inner or a left ``merge`` with a lazy or computed DataFrame that has a ``label`` column.

    Examples
    --------
    >>> labels, count = ga.ndimage.label(haematoxylin > 0.05)
    >>> cells = ga.shapes.outlines(labels).merge(ga.ndimage.measure(labels, haematoxylin))
    >>> largest = cells.compute().nlargest(5, "area")
    """
    labels = as_array(labels)
    if labels.dtype.kind not in "biu":
        raise ArgumentError(f"labels must be integers or booleans, not {labels.dtype}")
    if labels.ndim != 2 or max(labels.shape) > _LONGEST_EDGE:
        raise ArgumentError(
            f"labels must be 2-D, along y and x, with edges of up to {_LONGEST_EDGE:,} pixels, "
            f"not of shape {labels.shape}; pick one plane or channel"
        )
    for module in ("geopandas", "pyarrow"):
        require(module, "gpuarrays[shapes]")
    dtype = computable(labels.dtype)
    if not isinstance(labels, da.Array):
        return _table(dtype, (), [_trace(Region.whole(labels.shape), labels)])

    name, chunks = f"trace-{tokenize(labels)}", without_empty(labels.chunks)
    inputs, tasks = Inputs(name, [labels], chunks), dict[Any, Any]()
    inputs.share_reads(chunks)
    for n, region in enumerate(Region.grid(chunks).values()):
        size = rings.working_bytes(region, dtype.itemsize)
        tasks[name, n] = inputs.task(partial(_trace, region), [window_of(region)], size)
    blocks = list(tasks)
    tasks[name] = (list, blocks)
    return Outlines(Delayed(name, inputs.graph(tasks, layer=Pass)), blocks, dtype, ())


class Outlines(Delayed):
    """A delayed GeoDataFrame that remembers what it is made of, so that `write` can stream it."""

    __slots__ = ("_blocks", "_dtype", "_merges", "_traced")

    def __init__(
        self,
        traced: Delayed,
        blocks: Sequence[Any],
        dtype: np.dtype[Any],
        merges: Sequence[tuple[Any, str, str | None]],
    ) -> None:
        self._traced, self._blocks, self._dtype, self._merges = traced, blocks, dtype, merges
        name = f"outlines-{tokenize(traced, merges)}"
        tables = [table.key if isinstance(table, Delayed) else table for table, _, _ in merges]
        task = (partial(_table, dtype, [merge[1:] for merge in merges]), traced.key, *tables)
        graph = graph_of(name, {name: task}, traced, *self._lazy_tables)
        super().__init__(name, graph)  # type: ignore[no-untyped-call]

    @property
    def _lazy_tables(self) -> list[Delayed]:
        return [table for table, _, _ in self._merges if isinstance(table, Delayed)]

    def merge(self, right: Any, how: str = "inner", on: Any = None, **options: Any) -> Any:
        """As `pandas.DataFrame.merge`, but lazy.

        `write` streams an inner or a left merge on ``label``. Any other is computed whole.
        """
        if options or how not in ("inner", "left") or on not in (None, "label", ["label"]):
            return Delayed(self.key, self.dask).merge(right, how, on, **options)
        if not isinstance(right, Delayed):
            right = as_measurements(right).copy()
        return Outlines(self._traced, self._blocks, self._dtype, (*self._merges, (right, how, on)))

    def _batches(self, file: IO[bytes]) -> Batches:
        """Compute the rings and the tables in one graph. The rings go to `file` as they arrive."""
        pieces, tables = Pieces(self._dtype, file), {each.key: None for each in self._lazy_tables}

        def take(key: Any, value: Any) -> None:
            if key in tables:
                tables[key] = value
            else:
                pieces.add(value)

        schedule.stream(self, [*self._blocks, *tables], take)
        return pieces.batches(
            (tables[table.key] if isinstance(table, Delayed) else table, how, on)
            for table, how, on in self._merges
        )


def _trace(region: Region, labels: Block) -> list[rings.Rings]:
    return rings.trace(region, as_computable(labels))


def _table(
    dtype: np.dtype[Any], options: Sequence[Any], blocks: Sequence[Any], *tables: Any
) -> Any:
    import geopandas

    pieces = Pieces(dtype)
    for block in blocks:
        pieces.add(block)
    batches = pieces.batches((table, *rest) for table, rest in zip(tables, options, strict=True))
    parts = map_on_all_cores(_geometries, (encode for _, encode in batches.parts))
    geometry = geopandas.array.from_shapely(np.concatenate([np.empty(0, object), *parts]))
    return geopandas.GeoDataFrame(batches.frame.assign(geometry=geometry))


def _geometries(encode: Any) -> Any:
    import shapely

    return shapely.from_wkb(encode()[0].to_numpy(zero_copy_only=False))
