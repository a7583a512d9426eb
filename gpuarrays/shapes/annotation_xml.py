"""Reads the XML of ASAP, and that of Aperio's ImageScope, whose layout HALO shares."""

from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from gpuarrays._util.optional import loaded
from gpuarrays.errors import GPUArraysWarning
from gpuarrays.formats import text, xml
from gpuarrays.formats.base import UnreadableError
from gpuarrays.graph.polygons import FARTHEST
from gpuarrays.shapes.drawn import COLOURS, line_of, polygon_of, repaired
from gpuarrays.workers.warn import warn

_KINDS = {
    # ASAP draws a spline as a curve, but its own masks join the points by straight lines.
    **dict.fromkeys(("polygon", "spline", "none", "0"), "polygon"),
    **dict.fromkeys(("rectangle", "1"), "rectangle"),
    **dict.fromkeys(("ellipse", "2"), "ellipse"),
    **dict.fromkeys(("measurement", "ruler", "3", "4"), "line"),
    **dict.fromkeys(("dot", "pointset", "pin", "5"), "points"),
}
"""Aperio numbers its types. 3 is an arrow, 4 a ruler and 5 a counter's mark."""
_ANGLES = np.linspace(0, 2 * np.pi, 256, endpoint=False)


def rows_of(written: str) -> list[dict[str, Any]]:
    root = xml.parse(written)
    if root.tag == "ASAP_Annotations" or root.find("Annotation/Coordinates") is not None:
        return [*_from_asap(root)]
    if root.tag != "Annotations":
        raise UnreadableError(f"its XML is of <{root.tag}>, which is neither ASAP's nor Aperio's")
    layers = enumerate(root.iterfind("Annotation"), 1)
    return [row for number, layer in layers for row in _from_layer(layer, number)]


def _from_asap(root: Element) -> Iterator[dict[str, Any]]:
    groups = {group.get("Name"): group.get("Color") for group in root.iter("Group")}
    for number, each in enumerate(root.iter("Annotation"), 1):
        name, group = each.get("Name"), each.get("PartOfGroup")
        place, vertices = f"annotation {number} ({name!r:.40})", each.findall("*/Coordinate")
        if any("Order" in vertex.attrib for vertex in vertices):
            order = np.argsort(_numbers(vertices, "Order", place), kind="stable")
            vertices = [vertices[n] for n in order]
        shape, colours = _shape(each, vertices, place), (each.get("Color"), groups.get(group))
        yield _row(shape, None if group == "None" else group, name, colours)


def _from_layer(layer: Element, number: int) -> Iterator[dict[str, Any]]:
    """ImageScope shows a layer that has no name by its description, or else by its number."""
    title = layer.get("Name") or _note_on(layer) or f"Layer {layer.get('Id', number)}"
    regions, packed = layer.findall("Regions/Region"), text.number(layer.get("LineColor"))
    # Windows keeps red in the lowest byte.
    colour = None if packed is None else f"#{(int(packed) & 0xFFFFFF).to_bytes(3, 'little').hex()}"
    shapes = np.empty(len(regions), object)
    for n, region in enumerate(regions):
        place = f"region {n + 1} of layer {number} ({title!r:.40})"
        shapes[n] = _shape(region, region.findall("Vertices/*"), place)
    flags = (region.get("NegativeROA", "").strip().lower() for region in regions)
    shapes, is_hole = repaired(shapes), np.array([flag in ("1", "true") for flag in flags], bool)
    kept = [region for region, hole in zip(regions, is_hole, strict=True) if not hole]
    for region, shape in zip(kept, _cut(shapes[~is_hole], shapes[is_hole], title), strict=True):
        yield _row(shape, title, region.get("Text") or _note_on(region), (None, colour))


def _note_on(element: Element) -> str | None:
    """The first attribute's value. Some people type a layer's class as its name instead."""
    if (note := element.find("Attributes/Attribute")) is None:
        return None
    is_class = element.tag == "Annotation" and note.get("Name") != "Description"
    return note.get("Value") or (note.get("Name") if is_class else None)


def _cut(shapes: Any, holes: Any, layer: str) -> Any:
    """A negative region is cut from the areas that it meets, but for islands that lie within it."""
    shapely = loaded("shapely")
    hole, area = shapely.STRtree(shapes).query(holes, "intersects")
    cuts = (shapely.area(shapes[area]) > 0) & ~shapely.covers(holes[hole], shapes[area])
    hole, area = hole[cuts], area[cuts]
    for n in np.unique(area):
        shapes[n] = shapes[n] - shapely.union_all(holes[hole[area == n]])
    if unused := np.count_nonzero(~shapely.is_empty(np.delete(holes, hole))):
        message = f"{unused:,} of the negative regions of {layer!r} cut nothing in that layer"
        warn(GPUArraysWarning(f"{message}, and are left out"))
    return shapes


def _shape(element: Element, vertices: Sequence[Element], place: str) -> Any:
    shapely, written = loaded("shapely"), element.get("Type", "polygon").strip()
    # Some scripts that export from QuPath give every region the type 0, and add this.
    written = "PointSet" if element.get("GeoShape") == "Points" else written
    if not (kind := _KINDS.get(written.lower())):
        raise UnreadableError(f"{place} has the unknown type {written!r:.40}")
    points = np.column_stack([_numbers(vertices, name, place) for name in "XY"])
    if not len(points):
        return shapely.Polygon()
    if kind == "points" and (len(points) > 1 or written == "PointSet"):
        return shapely.multipoints(points)
    if kind in ("points", "line"):
        return line_of(points)
    low, high = points.min(axis=0), points.max(axis=0)
    if kind == "rectangle" and len(points) == 2:
        return shapely.box(*low, *high)
    if kind == "ellipse" and len(points) == 2:  # They are corners of the box round it.
        points = (low + high + (high - low) * np.c_[np.cos(_ANGLES), np.sin(_ANGLES)]) / 2
    return polygon_of([points])


def _numbers(vertices: Sequence[Element], name: str, place: str) -> list[Any]:
    numbers = [text.number(vertex.get(name)) for vertex in vertices]
    for n in (n for n, each in enumerate(numbers) if each is None or abs(each) >= FARTHEST):
        found = f"{vertices[n].get(name)!r:.40}" if name in vertices[n].attrib else "missing"
        raise UnreadableError(f"{place}: the {name} of point {n + 1} is {found}")
    return numbers


def _row(
    shape: Any, group: str | None, name: str | None, colours: Sequence[str | None]
) -> dict[str, Any]:
    texts = {"classification": group or None, "name": name or None, "objectType": "annotation"}
    texts |= {key: colour.lower() for key, colour in zip(COLOURS, colours, strict=True) if colour}
    return {"geometry": shape, **texts}
