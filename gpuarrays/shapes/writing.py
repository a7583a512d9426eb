"""`write`: a table of shapes to a file."""

import os
import shutil
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from dask.delayed import Delayed
from dask.system import CPU_COUNT

from gpuarrays._util.optional import require
from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError, DestinationExistsError
from gpuarrays.shapes import geojson, geoparquet
from gpuarrays.shapes.batches import Batches
from gpuarrays.shapes.tracing import Outlines
from gpuarrays.storage.systems import explained

_FORMATS = {
    ".geojson": geojson,
    ".json": geojson,
    ".parquet": geoparquet,
    ".geoparquet": geoparquet,
}
_THREADS = min(CPU_COUNT, 8)
"""Each holds a batch."""


def write(table: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write shapes and their columns, as GeoJSON for QuPath or as GeoParquet.

    Geometries are encoded in batches, so memory holds little more than the other columns. The file
    is written by this process, so the workers of a cluster need not see it. It gets its name only
    once it is whole.

    GeoParquet keeps every column as it is. In GeoJSON, the columns that `read` gives for QuPath's
    own properties go back to their places, and integers in ``z``, ``t`` or ``c`` are the plane.
    Other columns of numbers or booleans are measurements, and the rest are metadata, as text. A row
    with no ``objectType`` is a detection if it has a ``label``, and else an annotation. A missing
    value or NaN is left out, and so is infinity, with a warning.

    Parameters
    ----------
    table
        A GeoDataFrame, or the lazy result of `outlines` and of its ``merge``. Any other
        `dask.delayed` GeoDataFrame is the result of one task, and so is computed whole.
    path
        A local file that ends in ``.geojson``, ``.json``, ``.parquet`` or ``.geoparquet``. Lazy
        outlines wait in a temporary file beside it, at 4 bytes a vertex.
    overwrite
        Whether to replace a file that exists.

    Raises
    ------
    gpuarrays.errors.DestinationExistsError
        If the file exists, and `overwrite` is not set.

    Examples
    --------
    >>> labels, count = ga.ndimage.label(haematoxylin > 0.05)
    >>> cells = ga.shapes.outlines(labels).merge(ga.ndimage.measure(labels, haematoxylin))
    >>> ga.shapes.write(cells, "cells.parquet")
    """
    for module in ("geopandas", "pyarrow"):
        require(module, "gpuarrays[shapes]")
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise ArgumentError(f"path must name a local file, not {path!r}")
    if not (form := _FORMATS.get(Path(path).suffix.lower())):
        raise ArgumentError(f"{path} must end in one of {', '.join(_FORMATS)}")
    choice("overwrite", overwrite, (False, True))
    check = geojson.check if form is geojson else lambda table: None
    if isinstance(table, Outlines):
        for merged, _, _ in table._merges:
            if not isinstance(merged, Delayed):
                check(merged)
    elif not isinstance(table, Delayed):
        check(table := _as_table(table))
    place = Path(path).expanduser().resolve()
    with _staged(place, overwrite) as file, tempfile.TemporaryFile(dir=place.parent) as spool:
        if isinstance(table, Outlines):
            batches = table._batches(spool)
            check(batches.frame)
        else:
            if isinstance(table, Delayed):
                check(table := _as_table(table.compute()))
            batches = Batches.of(table)
        columns = _as_arrow(batches)
        with explained(place, "write to"):
            form.write(file, columns.schema, batches.crs, partial(_each, batches, columns))


def _as_table(table: Any) -> Any:
    import geopandas
    import pandas as pd

    if isinstance(table, geopandas.GeoSeries):
        table = table.to_frame("geometry")
    elif type(table) is pd.DataFrame and str(table.dtypes.get("geometry")) == "geometry":
        table = geopandas.GeoDataFrame(table)  # As measurements.merge(outlines) gives
    if getattr(type(table), "active_geometry_name", None) is None:
        raise ArgumentError(
            f"expected a GeoDataFrame, or what outlines gives, not {type(table).__name__}"
        )
    if repeated := [*table.columns[table.columns.duplicated()]]:
        raise ArgumentError(f"the table has more than one column called {repeated[0]!r}")
    if table.active_geometry_name not in table:
        raise ArgumentError("the table has no active geometry; call set_geometry on it")
    return table


def _as_arrow(batches: Batches) -> Any:
    """All the rows, with no geometries yet. One conversion gives every batch the same types."""
    import pyarrow as pa

    frame = batches.frame.rename(columns=str)
    try:
        columns = pa.Table.from_pandas(frame, preserve_index=any(frame.index.names) or None)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise ArgumentError(f"the table's columns cannot be stored: {error}") from None
    return _with(columns, dict.fromkeys(batches.crs, pa.nulls(len(frame), pa.large_binary())))


def _with(table: Any, columns: dict[str, Any]) -> Any:
    for name, column in columns.items():
        table = table.set_column(table.column_names.index(name), name, column)
    return table


def _each(batches: Batches, columns: Any, function: Callable[[Any, int], Any]) -> Iterator[Any]:
    """Map over each batch and its first row's number, in order and a few batches ahead."""

    def call(rows: slice, encode: Callable[[], Any]) -> Any:
        geometries = dict(zip(batches.crs, encode(), strict=True))
        return function(_with(columns[rows], geometries), rows.start)

    running: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for part in batches.parts:
            running.append(pool.submit(call, *part))
            if len(running) > _THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextmanager
def _staged(place: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """A file beside `place`, which takes that name if the body ends well."""

    def require_free() -> None:
        if place.is_dir():
            raise DestinationExistsError(f"{place} is a folder")
        if place.exists() and not overwrite:
            raise DestinationExistsError(f"{place} exists; pass overwrite=True to replace it")

    staged = place.with_name(f"{place.name}.{uuid.uuid4().hex[:8]}.partial")
    with explained(place, "write to"):
        require_free()
        place.parent.mkdir(parents=True, exist_ok=True)
        file = staged.open("xb")
    try:
        with file:
            with suppress(OSError):
                shutil.copymode(place, staged)
            yield file
            with explained(place, "write to"):
                file.flush()
                os.fsync(file.fileno())
                require_free()
                staged.replace(place)
    finally:
        staged.unlink(missing_ok=True)
