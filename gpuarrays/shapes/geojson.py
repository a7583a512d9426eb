"""Writes GeoJSON in QuPath's layout, with a feature on each line."""

import hashlib
import json
import re
import uuid
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO, Any

import numpy as np

from gpuarrays.errors import ArgumentError, GPUArraysWarning
from gpuarrays.shapes.drawn import COLOURS
from gpuarrays.shapes.qupath import FIRST_PLANE, ID, NUCLEUS

_OBJECT_TYPES = ("annotation", "detection", "cell", "tile", "tmaCore")
_PROPERTIES = ("objectType", "name", "classification", ID)
_COLOUR = re.compile("#[0-9a-fA-F]{6}")


def check(table: Any) -> None:
    """Refuse a DataFrame that QuPath could not take, or whose geometries have no place."""
    if "objectType" in table:
        for kind in table["objectType"].dropna().unique():
            if kind not in _OBJECT_TYPES:
                raise ArgumentError(f"objectType must be one of {_OBJECT_TYPES}, not {kind!r}")
    if not hasattr(type(table), "active_geometry_name"):
        return
    placed = {table.active_geometry_name, NUCLEUS}
    if others := {*table.columns[table.dtypes == "geometry"]} - placed:
        raise ArgumentError(
            f"GeoJSON has no place for the geometries in {sorted(others)}; drop them, call one "
            f"{NUCLEUS!r}, or write GeoParquet"
        )
    if table.geometry.isna().any():
        raise ArgumentError("QuPath refuses a row with no geometry; drop it, or write GeoParquet")


def write(file: IO[bytes], schema: Any, crs: dict[str, Any], each: Callable[..., Any]) -> None:
    """`each` maps a function over the batches, which are Arrow tables."""
    left_out = {"the CRS"} if any(crs.values()) else set()
    file.write(b'{"type":"FeatureCollection","features":[')
    for n, lines in enumerate(each(partial(_features, [*crs], left_out))):
        file.write(lines if n else lines[1:])
    file.write(b"\n]}\n")
    if left_out:
        message = f"GeoJSON has no place for {', '.join(sorted(left_out))}; GeoParquet has"
        warnings.warn(message, GPUArraysWarning, stacklevel=3)


def _features(geometries: list[str], left_out: set[str], batch: Any, first_row: int) -> bytes:
    """Each begins with a comma. Columns are arrays of JSON texts, with nulls for no value."""
    import pyarrow as pa
    import pyarrow.compute as pc

    shapes = {name: _geometries(batch[name]) for name in geometries}
    named, plane, measurements, metadata = (dict[str, Any]() for _ in range(4))
    for name, column in zip(batch.column_names, batch.columns, strict=True):
        kind = column.type
        is_row_number = name.startswith("__index_level_") and pa.types.is_integer(kind)
        if name in shapes or is_row_number:
            continue
        if name in FIRST_PLANE and pa.types.is_integer(kind):
            plane[name] = column.cast(pa.large_string())
            continue
        if name == "isLocked" and pa.types.is_boolean(kind):
            named[name] = column.cast(pa.large_string())
            continue
        if name in COLOURS and not pa.types.is_primitive(kind):
            named[name] = _colours(column)
            if name == "classificationColor":  # QuPath refuses a class that has no name.
                has_class = "classification" in batch.column_names
                is_used = batch["classification"].is_valid() if has_class else False
                named[name] = pc.if_else(is_used, named[name], None)
            metadata[name] = pc.if_else(named[name].is_valid(), None, _texts(column))
            continue
        if name in _PROPERTIES or not pa.types.is_primitive(kind) or pa.types.is_temporal(kind):
            (named if name in _PROPERTIES else metadata)[name] = _texts(column)
            continue
        if not pa.types.is_integer(kind):
            column = column.cast(pa.float64())
            if pc.any(pc.is_inf(column)).as_py():
                left_out.add(f"the infinite values of {name!r}")
            column = pc.if_else(pc.is_finite(column), column, None)
        measurements[name] = column.cast(pa.large_string())

    has_label = batch["label"].is_valid() if "label" in batch.column_names else [False] * len(batch)
    kinds = _texts(pa.chunked_array([pc.if_else(has_label, "detection", "annotation")]))
    properties = {
        "objectType": pc.coalesce(named.get("objectType", kinds), kinds),
        "name": named.get("name"),
        "color": named.get("color"),
        "classification": _object(
            {"name": named.get("classification"), "color": named.get("classificationColor")}
        ),
        "isLocked": named.get("isLocked"),
        "measurements": _object(measurements),
        "metadata": _object(metadata),
    }
    if plane:
        firsts = {axis: str(first) for axis, first in FIRST_PLANE.items()}
        every = firsts | {axis: pc.fill_null(plane[axis], firsts[axis]) for axis in plane}
        ending = _joined(
            [',"plane":{"c":', every["c"], ',"z":', every["z"], ',"t":', every["t"], "}}"]
        )
        shapes = {
            n: _joined([pc.utf8_slice_codeunits(t, 0, -1), ending]) for n, t in shapes.items()
        }
    geometry = shapes.pop(geometries[0])
    members = _object({"geometry": geometry, **shapes, "properties": _object(properties)})
    lines, ids = [], named[ID].to_pylist() if ID in named else [None] * len(batch)
    for row, text in enumerate(members.cast(pa.large_binary()).to_pylist(), first_row):
        # The same table gives the same file, and different objects get different names.
        name = uuid.UUID(bytes=hashlib.sha256(b"%d%s" % (row, text)).digest()[:16], version=4)
        identifier = (ids[row - first_row] or f'"{name}"').encode()
        lines.append(b',\n{"type":"Feature","id":%s,%s' % (identifier, text[1:]))
    return b"".join(lines)


def _geometries(column: Any) -> Any:
    import pyarrow as pa
    import shapely

    geometries = shapely.from_wkb(column.to_numpy())
    if not np.isfinite(shapely.get_coordinates(geometries)).all():
        raise ArgumentError("GeoJSON has no place for coordinates that are NaN or infinite")
    return pa.array(shapely.to_geojson(geometries), pa.large_string())


def _texts(column: Any) -> Any:
    import pyarrow as pa

    texts = (None if value is None else json.dumps(str(value)) for value in column.to_pylist())
    return pa.array(texts, pa.large_string())


def _colours(column: Any) -> Any:
    """Lists of red, green and blue, for the values that are colours."""
    import pyarrow as pa

    found = (_COLOUR.fullmatch(str(value)) for value in column.to_pylist())
    return pa.array(
        (each and str([*bytes.fromhex(each[0][1:])]) for each in found), pa.large_string()
    )


def _object(members: dict[str, Any]) -> Any:
    """JSON objects of the members that each row has. A row with none gets null."""
    import pyarrow.compute as pc

    given = {name: texts for name, texts in members.items() if texts is not None}
    if not given:
        return None
    text = _joined(pc.fill_null(_joined([f",{json.dumps(n)}:", t]), "") for n, t in given.items())
    text = pc.if_else(pc.equal(text, ""), None, text)
    return _joined(["{", pc.utf8_slice_codeunits(text, 1), "}"])


def _joined(texts: Iterable[Any]) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    large = (pa.scalar(t, pa.large_string()) if isinstance(t, str) else t for t in [*texts, ""])
    return pc.binary_join_element_wise(*large)
