"""Annotations are read as their programs mean them, and bad files are named with the place."""

import gzip
import json

import numpy as np
import pytest

import gpuarrays as ga
from gpuarrays.errors import FormatError, GPUArraysWarning, MissingFileError

shapely = pytest.importorskip("shapely")
geopandas = pytest.importorskip("geopandas")

COLUMNS = ["geometry", "classification", "name", "objectType"]
SQUARE = [(0, 0), (10, 0), (10, 10), (0, 10)]
BOW_TIE = [(0, 0), (10, 10), (10, 0), (0, 10)]
LOOP = [(0, 0), (10, 0), (10, 10), (2, 10), (2, 2), (8, 2), (8, 12), (0, 12)]
"""It goes twice round its middle, and round 116 square pixels in all."""


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path = tmp_path / "notes.any"
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        table = ga.shapes.read(path)
        assert isinstance(table, geopandas.GeoDataFrame)
        assert table.crs is None
        return table

    return read


def cells(column):
    return column.astype(object).where(column.notna(), None).tolist()


def polygon(*rings, **members):
    return {"type": "Polygon", "coordinates": rings, **members}


def feature(geometry=None, members=(), **properties):
    geometry = geometry or polygon(SQUARE)
    return {"type": "Feature", "geometry": geometry, "properties": properties, **dict(members)}


def asap(*annotations):
    def one(kind, points, group="None"):
        listed = [f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(points)]
        inside = f"<Coordinates>{''.join(listed[1::2] + listed[::2])}</Coordinates>"
        return f'<Annotation Name="a" Type="{kind}" PartOfGroup="{group}">{inside}</Annotation>'

    body = "\n".join(one(*each) for each in annotations)
    head = '<?xml version="1.0"?>\n<ASAP_Annotations><Annotations>\n'
    return f"{head}{body}\n</Annotations><AnnotationGroups/></ASAP_Annotations>"


def aperio(**layers):
    def region(kind, points, negative=0):
        inside = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
        head = f'<Region Type="{kind}" Text="r{kind}" NegativeROA="{negative}">'
        return f"{head}<Attributes/><Vertices>{inside}</Vertices></Region>"

    def layer(name, regions):
        inside = "".join(region(*each) for each in regions)
        head = f'<Annotation Id="7" Name="{name.strip("_")}">'
        return f"{head}<Regions><RegionAttributeHeaders/>{inside}</Regions></Annotation>"

    return f"<Annotations>{''.join(layer(*each) for each in layers.items())}</Annotations>"


@pytest.mark.parametrize(
    "document",
    [
        {"type": "FeatureCollection", "features": [feature()]},
        [feature()],
        feature(),
        polygon(SQUARE),
    ],
)
def test_the_outer_forms_of_geojson(read, document):
    table = read(document)
    assert [*table.columns] == COLUMNS
    assert cells(table.iloc[0]) == [shapely.Polygon(SQUARE), None, None, "annotation"]


@pytest.mark.parametrize("content", ["[]", '{"features": []}', asap(), aperio(empty=[])])
def test_no_annotations(read, content):
    table = read(content)
    assert ([*table.columns], len(table)) == (COLUMNS, 0)


def test_old_and_new_properties_of_qupath(read):
    old = feature(
        members={"id": "PathCellObject", "nucleusGeometry": polygon(np.divide(SQUARE, 2).tolist())},
        classification={"name": "Tumor: Positive", "colorRGB": -3670016},
        measurements=[{"name": "Area µm^2", "value": 2.5}, {"name": "name", "value": "NaN"}],
    )
    new = feature(
        polygon(SQUARE, plane={"c": -1, "z": 3, "t": 0}),
        objectType="detection",
        name="second",
        classification={"names": ["Tumor", "Positive"], "color": [1, 2, 3]},
        measurements={"Area µm^2": float("nan")},
        metadata={"by": "me"},
        isLocked=True,
        childObjects=[feature(object_type="tile", classification="Stroma")],
    )
    table = read([old, new])
    assert {name: cells(table[name]) for name in table.columns[1:]} == {
        "classification": ["Tumor: Positive", "Tumor: Positive", "Stroma"],
        "name": [None, "second", None],
        "objectType": ["cell", "detection", "tile"],
        "nucleusGeometry": [shapely.Polygon(np.divide(SQUARE, 2)), None, None],
        "classificationColor": ["#c80000", "#010203", None],
        "isLocked": [None, True, None],
        "Area µm^2": [2.5, None, None],
        "name_": [None] * 3,
        "z": [0, 3, 0],
        "by": [None, "me", None],
    }
    assert table.nucleusGeometry.area[0] == 25


def test_what_qupath_wrote_is_written_back(read, tmp_path):
    plane = {"c": -1, "z": 3, "t": 1}
    ring = [[0, 0], [9, 0], [9, 9], [0, 0]]
    shape = {"type": "Polygon", "coordinates": [ring], "plane": plane}
    cell = feature(
        shape,
        {"id": "0b6f5b2e-1a11-4c0e-9a55-3d2f6f1d0001", "nucleusGeometry": shape},
        objectType="cell",
        name="007",
        color=[1, 2, 255],
        classification={"name": "1", "color": [200, 0, 0]},
        isLocked=True,
        measurements={"c": 2},
        metadata={"case": "001"},
    )
    first = shape | {"plane": plane | {"z": 0, "t": 0}}
    plain = feature(first, {"id": "b"}, objectType="annotation", metadata={"color": "red"})
    ga.shapes.write(read([cell, plain]), path := tmp_path / "a.parquet")
    ga.shapes.write(ga.shapes.read(path), path := tmp_path / "a.geojson")
    assert json.loads(path.read_text())["features"] == [cell, plain]


def test_properties_of_other_programs(read):
    table = read([feature(z=1.5, tags=["é", 1]), feature(polygon(SQUARE, plane={"z": 2}))])
    found = {name: cells(table[name]) for name in table.columns[4:]}
    assert found == {"z": [0, 2], "z_": [1.5, None], "tags": ['["é", 1]', None]}


def test_colours_in_xml(read, tmp_path):
    groups = '<AnnotationGroups><Group Name="g" Color="#64FE2E"/></AnnotationGroups>'
    text = asap(("Dot", [(1, 2)], "g")).replace("<AnnotationGroups/>", groups)
    table = read(text.replace('Name="a"', 'Name="a" Color="#F4FA58"'))
    assert (table.color[0], table.classificationColor[0]) == ("#f4fa58", "#64fe2e")
    table = read(aperio(a=[(0, SQUARE)]).replace('Id="7"', 'LineColor="33023"'))
    assert table.classificationColor[0] == "#ff8000"
    ga.shapes.write(table.drop(columns="classification"), path := tmp_path / "a.geojson")
    assert "classification" not in json.loads(path.read_text())["features"][0]["properties"]


def test_every_type_of_geometry(read):
    holed = shapely.box(0, 0, 9, 9) - shapely.box(1, 1, 2, 2)
    simple = [shapely.Point(1, 2), shapely.LineString(SQUARE), holed]
    several = [holed | shapely.box(20, 0, 21, 1), shapely.MultiPoint(SQUARE), holed.boundary]
    shapes = [*simple, *several, shapely.GeometryCollection(simple), shapely.Polygon()]
    assert [*read([feature(each.__geo_interface__) for each in shapes]).geometry] == shapes


@pytest.mark.parametrize(("points", "area"), [(BOW_TIE, 50), (LOOP, 116), (SQUARE[:2], 0)])
def test_untidy_outlines_keep_all_that_they_go_round(read, points, area):
    for content in (polygon(points), asap(("Polygon", points)), aperio(a=[(0, points)])):
        (shape,) = read(content).geometry
        assert (shape.is_valid, shape.area, shape.is_empty) == (True, area, False)


def test_asap(read):
    table = read(
        asap(
            ("Polygon", [("0,5", 0), ("10,5", 0), ("1,05e1", "4.0"), ("0,5", 4)], "tumour"),
            ("Spline", SQUARE, "_2"),
            ("Rectangle", SQUARE),
            ("Dot", [(3, 4)]),
            ("PointSet", SQUARE),
            ("Measurement", SQUARE[:2]),
        )
    )
    square, others = shapely.Polygon(SQUARE), [shapely.Point(3, 4), shapely.MultiPoint(SQUARE)]
    expected = [
        shapely.box(0.5, 0, 10.5, 4),
        square,
        square,
        *others,
        shapely.LineString(SQUARE[:2]),
    ]
    assert shapely.equals(table.geometry, expected).all()
    assert cells(table.classification) == ["tumour", "_2", *[None] * 4]


def test_aperio(read):
    hole, island = (np.array(SQUARE) * size + at for size, at in [(0.6, 2), (0.2, 4)])
    tumour = [(0, hole, 1), (1, SQUARE), (0, island), (4, [(0, 5), (10, 5)])]
    table = read(aperio(Tumour=tumour, _=[(2, [(20, 10), (0, 0)]), (5, [(3, 4)])]))
    assert table.area.tolist() == pytest.approx([64, 4, 0, 50 * np.pi, 0], rel=1e-3)
    assert (table.length[2], table.geometry[3].bounds) == (10, (0, 0, 20, 10))
    assert cells(table.classification) == ["Tumour"] * 3 + ["Layer 7"] * 2
    assert cells(table["name"]) == ["r1", "r0", "r4", "r2", "r5"]
    with pytest.warns(GPUArraysWarning, match="negative regions of 'b' cut nothing"):
        assert read(aperio(a=[(0, SQUARE)], b=[(0, hole, 1)])).area.tolist() == [100]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    geojson = json.dumps(feature(classification="Nécrose"), ensure_ascii=False)
    for content in (geojson, asap(("Dot", [(1, 2)], "Nécrose")), aperio(Nécrose=[(0, SQUARE)])):
        assert cells(read(f"\r\n{content}", encoding).classification) == ["Nécrose"]


def test_geoparquet(read, tmp_path):
    table = geopandas.GeoDataFrame({"label": [4], "shape": [shapely.Polygon(SQUARE)]})
    table.set_geometry("shape", crs="OGC:CRS84").to_parquet(path := tmp_path / "a.parquet")
    found = read(data := path.read_bytes())
    assert {*found.columns} == {*COLUMNS, "label"}
    assert (found.label[0], found.geometry[0]) == (4, shapely.Polygon(SQUARE))
    table.drop(columns="shape").to_parquet(path)
    for damaged in (data[:-20], data[:4] + bytes(200) + data[204:], path.read_bytes()):
        with pytest.raises(FormatError, match=r"notes\.any: it is not valid GeoParquet"):
            read(damaged)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not GeoJSON"),
        (b"II*\0\x08\0\0\0", "not GeoJSON"),
        (gzip.compress(b"[]", mtime=0), "compressed"),
        ('[\n{"type": "Feature",', "line 2"),
        ("[" * 100_000, "JSON is not valid"),
        ({"images": []}, "feature 1: it is not a GeoJSON feature"),
        ({"features": 3}, "features should be a list"),
        ([feature(), feature(polygon([(0, 0), (1,), (2, 2)]))], "feature 2: the coordinates"),
        ([feature(polygon([(0, 0), (1, np.nan), (2, 2)]))], "feature 1: the coordinates"),
        ([feature(polygon(*SQUARE))], "feature 1: the coordinates"),
        ([feature({"type": "Circle", "coordinates": [1, 2]})], "feature 1: its geometry.*Circle"),
        ([feature(measurements={"area": "large"})], "feature 1: a measurement.*large"),
        (asap(("Dot", [(1, 2)]), ("Polygon", [(1, 2), (3, "x")])), "annotation 2.*Y of point 2"),
        (asap(("Star", SQUARE)), "annotation 1.*unknown type 'Star'"),
        (asap(("Dot", [(1, 2)])).replace("</Coordinates>", ""), "line 3"),
        (aperio(a=[(0, SQUARE), (0, [("inf", 1)])]), "region 2 of layer 1.*X of point 1"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><Annotations/>', "DOCTYPE"),
        ("<OME/>", "<OME>"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files(read, content, message):
    with pytest.raises(FormatError, match=rf"notes\.any: .*{message}"):
        read(content)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(MissingFileError, match=r"none\.xml"):
        ga.shapes.read(tmp_path / "none.xml")
    with pytest.raises(FormatError, match="folder"):
        ga.shapes.read(tmp_path)


@pytest.mark.parametrize("name", ["cells.geojson", "cells.parquet"])
def test_written_outlines_come_back_as_the_same_labels(tmp_path, name):
    labels = np.random.default_rng(0).integers(0, 4, (40, 30)) * 5
    table = ga.shapes.outlines(labels).assign(classification=["a", None, "b: c"], note="x", v=0.1)
    ga.shapes.write(table, tmp_path / name)
    found = ga.shapes.read(tmp_path / name)
    assert {c: cells(found[c]) for c in table} == {c: cells(table[c]) for c in table}
    assert found.label.dtype.kind == "i"
    painted = ga.shapes.rasterize(found, labels.shape, device="cpu")
    np.testing.assert_array_equal(painted, labels)
