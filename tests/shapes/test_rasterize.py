"""Rasterised shapes have the pixels whose centres shapely finds inside them."""

import pickle
import re
from pathlib import Path

import dask
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, GPUArraysWarning
from gpuarrays.graph.find_source import chain_of
from tests.support import files

shapely = pytest.importorskip("shapely")
geopandas = pytest.importorskip("geopandas")


def by_shapely(geometries, shape, downsample=(1, 1)):
    y, x = (np.indices(shape) + 0.5) * np.reshape(downsample, (2, 1, 1))
    labels = np.zeros(shape, np.int32)
    for number, geometry in enumerate(geometries, 1):
        labels[shapely.contains_xy(geometry, x, y)] = number
    return labels


def blobs(seed, count):
    """They overlap, stick out, have holes and several parts, and some have many vertices."""
    random = np.random.default_rng(seed)

    def disc(centre, radius):
        return shapely.Point(centre).buffer(radius, quad_segs=int(random.choice([2, 9, 200])))

    for _ in range(count):
        centre, radius = random.uniform(-20, [230, 560]), random.uniform(0.2, 90)
        yield disc(centre, radius) ^ disc(centre + random.normal(0, 9, 2), radius / 2)


def painted(*args, **options):
    return ga.shapes.rasterize(*args, device="cpu", **options).compute()


@pytest.mark.parametrize(("count", "chunks"), [(1, None), (3, (300, 77)), (40, (100, 150))])
def test_pixels_are_inside_if_their_centres_are(reader, count, chunks):
    shapes = [*blobs(count, count), None, shapely.Polygon()]
    found = ga.shapes.rasterize(shapes, (530, 211), chunks=chunks, device=reader.device)
    assert found.dtype == np.int32
    assert_array_equal(reader.host(found), by_shapely(shapes, (530, 211)))


def test_rows_with_many_crossings_are_scanned_in_parts(reader, monkeypatch):
    monkeypatch.setattr("gpuarrays.graph.polygons._MOST_CROSSINGS", 100)
    shapes = [*blobs(5, 20)]
    found = ga.shapes.rasterize(shapes, (300, 200), device=reader.device)
    assert_array_equal(reader.host(found), by_shapely(shapes, (300, 200)))


@pytest.mark.parametrize("downsample", [4, (2.5, 3.01)])
def test_a_coarser_level(downsample):
    shapes = geopandas.GeoSeries(blobs(0, 20))
    expected = by_shapely(shapes, (130, 50), np.broadcast_to(downsample, 2))
    assert_array_equal(painted(shapes, (130, 50), downsample=downsample), expected)


def test_shapes_that_share_edges_through_centres_cover_each_pixel_once():
    corners = [(0.5, 0.5), (20.5, 0.5), (0.5, 20.5), (20.5, 20.5)]
    points = [*corners, *np.random.default_rng(0).integers(0, 21, (30, 2)) + 0.5]
    triangles = shapely.delaunay_triangles(shapely.MultiPoint(points)).geoms
    cover = sum(painted(each, (22, 22)) for each in triangles)
    assert_array_equal(cover, np.pad(np.ones((20, 20)), (0, 2)))


def test_values(reader):
    columns = {"label": [7, 2**40, 3], "kind": ["b", "a", "b"], "score": [0.5, 1.5, -2]}
    boxes = [shapely.box(n, 0, n + 1, 1) for n in range(3)]
    table = geopandas.GeoDataFrame(columns, geometry=boxes).set_axis([5, 0, 9])

    def row(shapes, **options):
        return reader.host(ga.shapes.rasterize(shapes, (1, 4), device=reader.device, **options))[0]

    assert row(table).tolist() == [7, 2**40, 3, 0]
    assert row(table.assign(label=[4.0, 5.0, 6.0])).dtype == np.int32
    assert row(table.assign(label=table.kind)).tolist() == [1, 2, 3, 0]
    assert row(table, values="kind").tolist() == [2, 1, 2, 0]
    ordered = table.kind.astype("category").cat.set_categories(["c", "b", "a"])
    assert row(table, values=ordered).tolist() == [2, 3, 2, 0]
    assert row(table, values="score").tolist() == [0.5, 1.5, -2, 0]
    assert_array_equal(row(table, values=True), [True, True, True, False], strict=True)
    assert not row(table[:0]).any()
    with pytest.warns(GPUArraysWarning, match="1 of the shapes have no value"):
        assert row(table, values=["x", None, "y"]).tolist() == [1, 0, 2, 0]


def test_points_and_lines_are_left_out_with_a_warning():
    mixed = shapely.GeometryCollection([shapely.Point(3, 3), shapely.box(0, 0, 2, 1)])
    with pytest.warns(GPUArraysWarning, match="1 LineString and 1 Point"):
        found = painted([shapely.LineString([(0, 0), (4, 4)]), mixed], (4, 4))
    assert_array_equal(found, np.pad([[2, 2]], ((0, 3), (0, 2))))


def test_it_fuses_and_the_shapes_are_in_one_task():
    shapes = [*blobs(0, 200)]
    labels = ga.shapes.rasterize(shapes, (530, 211), chunks=128, device="cpu")
    grown = ga.ndimage.maximum_filter(labels > 100, 5)
    assert chain_of(grown)
    (optimised,) = dask.optimize(grown)
    sizes = sorted(len(pickle.dumps(task)) for task in dict(optimised.dask).values())
    assert sizes[-1] > 100 * sizes[-2]
    assert_array_equal(grown, ga.ndimage.maximum_filter(by_shapely(shapes, (530, 211)) > 100, 5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (4, 4, 3)}, "height, width"),
        ({"shape": (4, -1)}, "shape must be"),
        ({"shapes": "notes.geojson"}, "must be a GeoDataFrame"),
        ({"shapes": [shapely.box(0, 0, 1, 1), 3]}, "must be a GeoDataFrame"),
        ({"shapes": shapely.box(0, 0, np.inf, 1)}, "coordinate"),
        ({"values": "kind"}, "no column 'kind'"),
        ({"values": [1, 2]}, "for 1 shapes"),
        ({"downsample": 0}, "above 0"),
        ({"chunks": (1, 2, 3)}, "chunks="),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        painted(**{"shapes": shapely.box(0, 0, 1, 1), "shape": (4, 4)} | arguments)


def test_the_manual(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes = geopandas.GeoDataFrame({"label": np.arange(9) + 5}, geometry=[*blobs(0, 9)])
    ga.shapes.write(shapes, "cells.parquet")
    pixels = np.zeros((512, 256, 3), "u1")
    files.pyramid(Path("scan.svs"), [pixels, pixels[::2, ::2]], 0.5)
    text = (Path(__file__).parents[2] / "docs/shapes.md").read_text().split("## Reading")[1]
    names = {"ga": ga, "slide": device.open("scan.svs")}
    with dask.config.set({"gpuarrays.fallback.device": "allow"}):
        exec("".join(re.findall(r"```python\n(.*?)```", text, re.S)), names)
    expected = np.r_[0, names["large"].label][
        by_shapely(names["large"].geometry, (256, 128), (2, 2))
    ]
    assert_array_equal(ga.to_numpy(names["coarse"]), expected)


def test_labels_may_be_the_index():
    labels = np.array([[7, 0, 3]])
    table = ga.shapes.outlines(labels).set_index("label")
    assert ga.shapes.rasterize(table, (1, 3), device="cpu").compute().tolist() == labels.tolist()
