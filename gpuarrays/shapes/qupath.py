"""Reads GeoJSON, with the properties that QuPath has written since its version 0.2."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.optional import loaded
from gpuarrays.formats.base import UnreadableError
from gpuarrays.graph.polygons import FARTHEST
from gpuarrays.shapes.drawn import COLOURS, line_of, polygon_of

NUCLEUS, ID = "nucleusGeometry", "objectID"
_PLANE = "\0plane"
"""A row holds its plane under this name until it is known which axes need a column."""
FIRST_PLANE = {"z": 0, "t": 0, "c": -1}
_OLD_TYPES = {
    **{f"Path{name.title()}Object": name for name in ("annotation", "detection", "cell", "tile")},
    **{"PathRootObject": "root", "TMACoreObject": "tmaCore", "tma_core": "tmaCore"},
}
_NOT_PLAIN = {"objectType", "object_type", "name", "classification", "measurements", "metadata"}
_TYPES = (
    *("Point", "LineString", "Polygon", "GeometryCollection"),
    *("MultiPoint", "MultiLineString", "MultiPolygon"),
)


class _Geometry(NamedTuple):
    shape: Any
    plane: Any = None
    fault: str = ""
    """It waits until the feature's number is known."""


def rows_of(text: str) -> list[dict[str, Any]]:
    try:
        # Each geometry is made as it is parsed, since lists of floats take far more memory.
        document = json.loads(text, object_hook=_parsed, strict=False)
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"its JSON is not valid ({error})") from None
    if isinstance(document, dict) and "features" in document:
        document = _expect(document["features"], list, "features")
    rows: list[dict[str, Any]] = []
    for number, feature in enumerate(document if isinstance(document, list) else [document], 1):
        try:
            rows += _rows_of_feature(feature)
        except (UnreadableError, RecursionError) as error:
            raise UnreadableError(f"feature {number}: {error}") from None
    for axis, first in FIRST_PLANE.items():
        if any(row[_PLANE].get(axis, first) != first for row in rows):
            for row in rows:
                if axis in row:
                    _add(row, axis, row[axis])
                row[axis] = row[_PLANE].get(axis, first)
    return [{name: value for name, value in row.items() if name != _PLANE} for row in rows]


def _parsed(members: dict[str, Any]) -> Any:
    if members.get("type") not in _TYPES or not {"coordinates", "geometries"} & members.keys():
        return members
    kind, plane = members["type"], members.get("plane")
    try:
        if kind == "GeometryCollection":
            parts = [_geometry(each).shape for each in members["geometries"]]
            return _Geometry(loaded("shapely").GeometryCollection(parts), plane)
        return _Geometry(_shape(kind, members["coordinates"]), plane)
    except UnreadableError as error:
        return _Geometry(None, fault=str(error))
    except (ValueError, TypeError, KeyError, OverflowError):
        return _Geometry(None, fault=f"the coordinates of its {kind} are not finite x and y")


def _shape(kind: str, coordinates: Any) -> Any:
    shapely = loaded("shapely")
    if not _expect(coordinates, list, f"the coordinates of its {kind}"):
        return getattr(shapely, kind)()
    if kind.startswith("Multi"):
        parts = [_shape(kind.removeprefix("Multi"), each) for each in coordinates if each != []]
        is_alike = all(each.geom_type in kind for each in parts)
        return getattr(shapely, kind if is_alike else "GeometryCollection")(parts)
    if kind == "Polygon":
        return polygon_of([*map(_points, coordinates)])
    return line_of(_points([coordinates] if kind == "Point" else coordinates))


def _points(coordinates: Any) -> NDArray[Any]:
    points = np.array(coordinates, float) if coordinates != [] else np.empty((0, 2))
    if points.ndim != 2 or points.shape[1] < 2 or not abs(points).max(initial=0) < FARTHEST:
        raise ValueError
    return points[:, :2]


def _geometry(value: Any) -> _Geometry:
    if value is None or value == {}:
        return _Geometry(None)
    if not isinstance(value, _Geometry):
        raise UnreadableError(f"its geometry is not one of GeoJSON's: {value!r:.60}")
    if value.fault:
        raise UnreadableError(value.fault)
    return value


def _rows_of_feature(feature: Any) -> Iterator[dict[str, Any]]:
    """Its own, and then those of any children."""
    feature = {"geometry": feature} if isinstance(feature, _Geometry) else feature
    if not isinstance(feature, dict) or "geometry" not in feature:
        raise UnreadableError(f"it is not a GeoJSON feature with a geometry: {feature!r:.60}")
    given = {**_expect(feature.get("properties") or {}, dict, "its properties")}
    lists = [name for name in ("childObjects", "children") if isinstance(given.get(name), list)]
    geometry, children = _geometry(feature["geometry"]), given.pop(lists[0]) if lists else []
    kind = given.get("objectType") or given.get("object_type")
    kind = str(kind or _OLD_TYPES.get(str(feature.get("id")), "annotation"))
    row = {
        "geometry": geometry.shape,
        "classification": _class_name(given.get("classification")),
        "name": None if given.get("name") is None else str(given["name"]),
        "objectType": _OLD_TYPES.get(kind, kind),
        _PLANE: _expect(geometry.plane or {}, dict, "its plane"),
    }
    if NUCLEUS in feature:
        row[NUCLEUS] = _geometry(feature[NUCLEUS]).shape
    if feature.get("id") is not None and str(feature["id"]) not in _OLD_TYPES:
        row[ID] = str(feature["id"])
    for name, owner in zip(COLOURS, (given, given.get("classification")), strict=True):
        if isinstance(owner, dict) and (colour := _take_colour(owner)):
            row[name] = colour
    for name, value in _measurements(given.get("measurements") or {}):
        # In a column of integers it would be taken for a plane.
        _add(row, name, float(value) if name in FIRST_PLANE else value)
    others = [(name, value) for name, value in given.items() if name not in _NOT_PLAIN]
    for name, value in (*others, *_expect(given.get("metadata") or {}, dict, "metadata").items()):
        if isinstance(value, list | dict):
            _add(row, name, json.dumps(value, ensure_ascii=False, default=str))
        elif value is not None:
            _add(row, name, str(value.shape) if isinstance(value, _Geometry) else value)
    if row["objectType"] != "root":
        yield row
    for child in children:
        yield from _rows_of_feature(child)


def _take_colour(owner: dict[str, Any]) -> str | None:
    """It is red, green and blue, or in older files one integer. Anything else stays a property."""
    for name in ("color", "colorRGB"):
        match owner.get(name):
            case [int(red), int(green), int(blue), *_]:
                packed = red << 16 | green << 8 | blue
            case int(packed):
                pass
            case _:
                continue
        del owner[name]
        return f"#{packed & 0xFFFFFF:06x}"
    return None


def _class_name(value: Any) -> str | None:
    """A derived class is written as a list of names, or in older files as "Tumor: Positive"."""
    if isinstance(value, dict):
        value = value.get("names", value.get("name"))
    if isinstance(value, list):
        value = ": ".join(map(str, value))
    return None if value in (None, "") else str(value)


def _measurements(given: Any) -> Iterator[tuple[str, Any]]:
    """Before version 0.4 they were a list. Some versions write NaN as a string."""
    for each in given.items() if isinstance(given, dict) else _expect(given, list, "measurements"):
        try:
            name, value = each if isinstance(each, tuple) else (each["name"], each.get("value"))
            is_whole = isinstance(value, int) and abs(value) < 1 << 64
            yield str(name), value if is_whole else float("nan" if value is None else value)
        except (ValueError, TypeError, KeyError, OverflowError):
            raise UnreadableError(f"a measurement is not a named number: {each!r:.60}") from None


def _add(row: dict[str, Any], name: str, value: Any) -> None:
    """A name that is taken gets an underscore."""
    while name in row or name == NUCLEUS:
        name += "_"
    row[name] = value


def _expect(value: Any, kind: type, name: str) -> Any:
    if not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object"
        raise UnreadableError(f"{name} should be {wanted}, not {value!r:.60}")
    return value
