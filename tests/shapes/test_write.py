import json
import re
import threading
import uuid
import weakref
from functools import partial

import dask
import dask.array as da
import geopandas
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import shapely
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, DestinationExistsError, GPUArraysWarning, StorageError
from gpuarrays.shapes import batches, rings
from tests.support import ROOT, clusters
from tests.support.outlines import assert_same, blobs, noise

SUFFIXES = [".parquet", ".geojson"]
SQUARE = shapely.box(0, 0, 1, 1)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_VERTICES", 300)


def features(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    document = json.loads(path.read_bytes(), parse_constant=refuse)
    assert document["type"] == "FeatureCollection"
    return document["features"]


def table_of(**columns):
    count = max(map(len, columns.values()), default=1)
    return geopandas.GeoDataFrame({"geometry": [SQUARE] * count} | columns)


def failing():
    def fail(block):
        raise ZeroDivisionError

    return ga.shapes.outlines(
        da.ones((4, 4), dtype=int).map_blocks(fail, meta=np.empty((0, 0), int))
    )


def measured_cells(labels):
    image = da.from_array(np.random.default_rng(0).random(labels.shape), 50)
    return ga.shapes.outlines(labels).merge(ga.ndimage.measure(labels, image))


def test_geoparquet_of_lazy_outlines(device, tmp_path):
    scattered = np.where(noise(0, (90, 120), 1, 0.95), blobs(0) * 7919 % 31, 0)
    cells = measured_cells(da.from_array(device.xp.asarray(scattered), 40))
    ga.shapes.write(cells, path := tmp_path / "new" / "cells.geoparquet")
    assert_same(geopandas.read_parquet(path), cells.compute())
    assert [*path.parent.iterdir()] == [path]
    metadata = pq.read_metadata(path)
    assert metadata.num_row_groups > 3
    assert json.loads(metadata.metadata[b"geo"]) == {
        "version": "1.1.0",
        "primary_column": "geometry",
        "columns": {"geometry": {"encoding": "WKB", "geometry_types": [], "crs": None}},
    }


def test_geojson_of_lazy_outlines(device, tmp_path):
    cells = measured_cells(da.from_array(device.xp.asarray(blobs(1)), 40))
    ga.shapes.write(cells, path := tmp_path / "cells.geojson")
    table, found = cells.compute(), features(path)
    assert len({uuid.UUID(feature["id"]) for feature in found}) == len(table)
    for feature, row in zip(found, table.to_dict("records"), strict=True):
        assert feature["type"] == "Feature"
        assert shapely.geometry.shape(feature["geometry"]).equals_exact(row.pop("geometry"), 0)
        assert feature["properties"] == {"objectType": "detection", "measurements": row}
    ga.shapes.write(table, again := tmp_path / "again.JSON")
    assert again.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("how", ["inner", "left"])
def test_a_merge_may_drop_repeat_or_lack_rows(tmp_path, how):
    notes = pd.DataFrame({"label": [25, 2, 999, 2], "grade": [1, 2, 3, 4], "name": [*"abcd"]})
    cells = ga.shapes.outlines(da.from_array(blobs(2), 40))
    ga.shapes.write(cells.merge(notes, how), path := tmp_path / "cells.parquet")
    assert_same(geopandas.read_parquet(path), cells.compute().merge(notes, how))


def test_no_rows(tmp_path):
    cells = measured_cells(da.zeros((5, 5), dtype="i4"))
    for table in (cells, cells.compute()):
        ga.shapes.write(table, path := tmp_path / "cells.parquet", overwrite=True)
        assert_same(geopandas.read_parquet(path), cells.compute())
        ga.shapes.write(table, path := tmp_path / "cells.geojson", overwrite=True)
        assert features(path) == []


def test_any_delayed_geodataframe(tmp_path):
    cells = measured_cells(da.from_array(blobs(2), 40))
    ga.shapes.write(large := cells[cells["area"] > 30], path := tmp_path / "cells.parquet")
    assert_same(geopandas.read_parquet(path), large.compute())


def test_measurements_with_outlines_merged_in_and_geometries_alone(tmp_path):
    labels, path = da.from_array(blobs(2), 40), tmp_path / "cells.parquet"
    cells, measured = ga.shapes.outlines(labels), ga.ndimage.measure(labels)
    ga.shapes.write(measured.merge(cells), path)
    expected = cells.merge(measured).compute()
    assert_same(geopandas.read_parquet(path)[expected.columns], expected)
    ga.shapes.write(expected.buffer(2), path, overwrite=True)
    assert [*geopandas.read_parquet(path).geometry] == [*expected.buffer(2)]


@pytest.mark.parametrize("index", [None, "label", "name"])
def test_geoparquet_keeps_everything(tmp_path, index):
    count = 60
    table = table_of(
        label=np.arange(1, count + 1),
        name=[None] * (count - 1) + ["late"],
        classification=pd.Categorical(["Tumor", "Stroma"] * (count // 2)),
        score=np.resize([np.nan, np.inf, 0.1], count),
        geometry=[SQUARE, None, shapely.Point(1, 2, 3)] * (count // 3),
    ).set_crs("EPSG:3857")
    table["centre"] = table.centroid
    table = (table.set_index(index) if index else table[::-1]).rename_geometry("outline")
    before = table.copy()
    ga.shapes.write(table, path := tmp_path / "table.parquet")
    assert_same(found := geopandas.read_parquet(path), before)
    assert_same(table, before)
    assert (found.active_geometry_name, found.index.name) == ("outline", index)


def test_columns_go_where_qupath_reads_them(tmp_path):
    awkward, nucleus = 'é "µm"\\\n', shapely.box(0.25, 0.25, 1 / 3, 0.5)
    table = table_of(
        geometry=[SQUARE, shapely.Point(0.1, 2), shapely.LineString([(0, 0), (1, 1)])],
        nucleusGeometry=geopandas.GeoSeries([nucleus, None, None]),
        objectType=["cell", None, None],
        label=pd.array([2**60 + 1, 2, None], "Int64"),
        name=[awkward, None, None],
        classification=pd.Categorical(["Tumor: Positive", None, None]),
        positive=pd.array([True, False, None], "boolean"),
        note=["seen", None, None],
        when=pd.to_datetime(["2020-01-02", None, None]),
        **{awkward: np.array([0.1, np.nan, np.nan], "f4")},
    )
    ga.shapes.write(table, path := tmp_path / "table.geojson")
    found = features(path)
    assert [shapely.geometry.shape(each["geometry"]) for each in found] == [*table.geometry]
    assert shapely.geometry.shape(found[0]["nucleusGeometry"]) == nucleus
    assert "nucleusGeometry" not in found[1]
    assert [each["properties"] for each in found] == [
        {
            "objectType": "cell",
            "name": awkward,
            "classification": {"name": "Tumor: Positive"},
            "measurements": {"label": 2**60 + 1, "positive": 1, awkward: float(np.float32(0.1))},
            "metadata": {"note": "seen", "when": "2020-01-02 00:00:00"},
        },
        {"objectType": "detection", "measurements": {"label": 2, "positive": 0}},
        {"objectType": "annotation"},
    ]


def test_geojson_keeps_an_index_that_has_a_name(tmp_path):
    table = table_of(label=[1, 2, 3])
    ga.shapes.write(table.set_index("label"), path := tmp_path / "named.geojson")
    assert [each["properties"]["measurements"]["label"] for each in features(path)] == [1, 2, 3]
    ga.shapes.write(table[["geometry"]].iloc[[2, 0, 1]], path := tmp_path / "plain.geojson")
    assert [each["properties"] for each in features(path)] == [{"objectType": "annotation"}] * 3


def test_geojson_keeps_an_index_of_text(tmp_path):
    ga.shapes.write(table_of().set_axis(["first"]), path := tmp_path / "table.geojson")
    assert [*features(path)[0]["properties"]["metadata"].values()] == ["first"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_labels_and_their_columns_come_back(device, tmp_path, suffix):
    labels = np.where(noise(0, (90, 120), 1, 0.9), blobs(4), 0)
    notes = pd.DataFrame({"label": [1, 3], "classification": ["Tumor: Positive", "Stroma"]})
    cells = measured_cells(da.from_array(device.xp.asarray(labels), 40))
    cells = cells.merge(dask.delayed(notes.assign(name=["µ", None], note="seen")), "left")
    ga.shapes.write(cells, path := tmp_path / f"cells{suffix}")
    found, expected = ga.shapes.read(path), cells.compute()
    for name in expected:
        assert found[name].dropna().to_dict() == expected[name].dropna().to_dict()
    painted = ga.shapes.rasterize(found, labels.shape, device=device.device)
    assert_array_equal(device.host(painted), labels)
    ga.shapes.write(found, again := tmp_path / f"again{suffix}")
    assert ga.shapes.read(again).to_wkb().to_csv() == found.to_wkb().to_csv()


def test_what_geojson_leaves_out_is_named(tmp_path):
    table = table_of(ratio=[np.inf, 2]).set_crs("EPSG:3857")
    with pytest.warns(GPUArraysWarning, match="the CRS, the infinite values of 'ratio'"):
        ga.shapes.write(table, path := tmp_path / "table.geojson")
    assert [each["properties"].get("measurements") for each in features(path)] == [
        None,
        {"ratio": 2},
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"label": [1]}), "expected a GeoDataFrame"),
        (da.ones((3, 3)), "expected a GeoDataFrame"),
        (geopandas.GeoDataFrame({"label": [1]}), "no active geometry"),
        (table_of(objectType=["nucleus"]), "objectType must be one of"),
        (failing().merge(pd.DataFrame({"label": [1], "objectType": ["x"]})), "objectType must"),
        (table_of(geometry=[SQUARE, None]), "no geometry"),
        (table_of(geometry=[shapely.Point(np.inf, 0)]), "NaN or infinite"),
        (table_of(centre=geopandas.GeoSeries([SQUARE])), "geometries in .'centre'"),
        (table_of(mixed=[1, "a"]), "cannot be stored.*mixed"),
        (table_of(a=[1], b=[2]).rename(columns={"b": "a"}), "more than one column.*'a'"),
    ],
)
def test_bad_tables_are_refused(tmp_path, table, message):
    with pytest.raises(ArgumentError, match=message):
        ga.shapes.write(table, tmp_path / "table.geojson")
    assert not [*tmp_path.iterdir()]


def test_bad_paths_are_refused_before_anything_is_computed(tmp_path):
    (tmp_path / "file.parquet").touch()
    (tmp_path / "folder.parquet").mkdir()
    for path, options, error, message in [
        (tmp_path / "cells.csv", {}, ArgumentError, "must end in"),
        ("memory://cells.parquet", {}, ArgumentError, "local file"),
        (None, {}, ArgumentError, "local file"),
        (tmp_path / "cells.parquet", {"overwrite": "no"}, ArgumentError, "overwrite must"),
        (tmp_path / "file.parquet", {}, DestinationExistsError, "overwrite=True"),
        (tmp_path / "folder.parquet", {"overwrite": True}, DestinationExistsError, "is a folder"),
        (tmp_path / "file.parquet" / "cells.parquet", {}, StorageError, "cannot write to"),
    ]:
        with pytest.raises(error, match=message):
            ga.shapes.write(failing(), path, **options)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_is_replaced_only_by_a_whole_one(tmp_path, suffix):
    (path := tmp_path / f"cells{suffix}").write_text("old")
    path.chmod(0o600)
    with pytest.raises(ZeroDivisionError):
        ga.shapes.write(failing(), path, overwrite=True)
    assert ([*tmp_path.iterdir()], path.read_text()) == ([path], "old")
    ga.shapes.write(table_of(), path, overwrite=True)
    assert path.read_bytes() != b"old"
    assert ([*tmp_path.iterdir()], path.stat().st_mode & 0o777) == ([path], 0o600)


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    path = tmp_path / "cells.parquet"

    def make():
        path.write_text("theirs")
        return table_of()

    with pytest.raises(DestinationExistsError):
        ga.shapes.write(dask.delayed(make)(), path)
    assert ([*tmp_path.iterdir()], path.read_text()) == ([path], "theirs")


def test_the_input_of_label_is_computed_once(device, tmp_path):
    calls = []

    def note(block):
        calls.append(block.shape)
        return block

    mask = da.from_array(device.xp.asarray(blobs(0) > 0), 30)
    labels, _ = ga.ndimage.label(mask.map_blocks(note, meta=mask._meta))
    ga.shapes.write(measured_cells(labels), tmp_path / "cells.parquet")
    assert len(calls) == mask.npartitions


def test_rings_do_not_gather_in_memory(tmp_path, monkeypatch):
    made, held, trace, lock = [], [], rings.trace, threading.Lock()

    def note(*arguments):
        with lock:
            made.extend(map(weakref.ref, pieces := trace(*arguments)))
            held.append(sum(each() is not None for each in made))
        return pieces

    monkeypatch.setattr(rings, "trace", note)
    with dask.config.set(num_workers=2):
        ga.shapes.write(measured_cells(da.from_array(blobs(0), 15)), tmp_path / "cells.parquet")
    assert len(made) > 40
    assert max(held) < 12


@pytest.mark.slow
def test_workers_in_other_processes(tmp_path):
    cells = measured_cells(ga.ndimage.label(da.from_array(blobs(0) > 0, 40))[0])
    expected = cells.compute()
    with (
        clusters.workers_on_one_gpu("none", tmp_path, 2) as client,
        dask.config.set(scheduler=client),
    ):
        ga.shapes.write(cells, path := tmp_path / "cells.parquet")
        assert_same(cells.compute(), expected)
        with pytest.raises(ZeroDivisionError):
            ga.shapes.write(failing(), tmp_path / "failed.parquet")
    assert_same(geopandas.read_parquet(path), expected)


@pytest.mark.slow
def test_the_manual(device, sample, tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    slide = device.open(sample)
    tifffile.imwrite("scan.svs", ga.to_numpy(slide[0][1000:2000, 1000:2000]).compute())
    monkeypatch.setattr(ga, "open", partial(ga.open, device=device.device))
    text = (ROOT / "docs/shapes.md").read_text().split("## Reading")[0]
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.S)), names := {})
    saved = geopandas.read_parquet("cells.parquet")
    assert len(saved) > len(names["table"]) > 10
    assert_same(saved[saved.area > 100].reset_index(drop=True), names["table"])
