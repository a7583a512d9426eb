import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import shapely

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Region
from gpuarrays.shapes import batches, rings
from tests.support.outlines import assert_outlines, assert_same, blobs, noise

PICTURES = {
    "pixels that meet at a corner": ["10", "01"],
    "the other corner": ["01", "10"],
    "a hole that touches its shell": ["110", "101", "111"],
    "holes that touch each other": ["1111", "1011", "1101", "1111"],
    "a diamond of parts": ["010", "101", "010"],
    "an island with a hole, in a hole": [
        "111111101",
        "100000100",
        "101110111",
        "101010101",
        "101110111",
        "100000101",
        "111111111",
    ],
    "an island that touches its hole": ["11111", "11001", "10101", "10001", "11111"],
    "objects inside each other": ["11111", "12221", "12321", "12221", "11111"],
    "a chequerboard of two": ["1212", "2121", "1212"],
    "one row": ["1102201"],
    "everything": ["111", "111"],
}


def lazy(device, labels, chunks):
    return da.from_array(device.xp.asarray(labels), chunks)


def test_the_first_pixel_is_the_unit_square_and_x_runs_across(device):
    table = ga.shapes.outlines(device.xp.asarray([[4, 0, 0], [0, 7, 7]]))
    assert [*table.columns] == ["label", "geometry"]
    assert table.label.tolist() == [4, 7]
    assert table.geometry.to_wkt().tolist() == [
        "POLYGON ((0 0, 1 0, 1 1, 0 1, 0 0))",
        "POLYGON ((1 1, 3 1, 3 2, 1 2, 1 1))",
    ]


@pytest.mark.parametrize("name", PICTURES)
def test_awkward_shapes(device, name):
    picture = np.array([[*map(int, row)] for row in PICTURES[name]])
    for labels in (picture, picture.T, picture[::-1], picture[:, ::-1]):
        assert_outlines(whole := ga.shapes.outlines(device.xp.asarray(labels)), labels)
        assert_same(ga.shapes.outlines(lazy(device, labels, (1, 2))).compute(), whole)


@pytest.mark.parametrize("filled", [0.3, 0.6, 0.8, 1])
@pytest.mark.parametrize("kinds", [1, 2, 40])
def test_noise_depends_on_neither_chunks_nor_device(device, kinds, filled):
    labels = noise(kinds, kinds=kinds, filled=filled)
    assert_outlines(whole := ga.shapes.outlines(labels), labels)
    for chunks in (-1, (7, 9), ((1, 0, 22), (30, 1))):
        assert_same(ga.shapes.outlines(lazy(device, labels, chunks)).compute(), whole)


def test_small_pieces_and_batches_change_nothing(device, monkeypatch):
    labels = np.where(noise(0, (90, 120), 1, 0.9), blobs(0) * 7919 % 13, 0)
    assert_outlines(whole := ga.shapes.outlines(labels), labels)
    monkeypatch.setattr(rings, "_LARGEST_PIECE", 2000)
    monkeypatch.setattr(rings, "_FEWEST_TURNS", 200)
    monkeypatch.setattr(batches, "_VERTICES", 500)
    assert len(rings.trace(Region.whole(labels.shape), labels)) > 8
    assert_same(ga.shapes.outlines(device.xp.asarray(labels)), whole)


@pytest.mark.parametrize("dtype", ["i1", "u1", "u2", "i4", "u4", "i8", "u8"])
def test_labels_keep_their_dtype_and_may_have_any_value(device, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    labels = np.array([0, high, high - 1, low or 5], dtype)[noise(1, (9, 12))]
    table = ga.shapes.outlines(lazy(device, labels, 5)).compute()
    assert table.label.dtype == dtype
    assert_outlines(table, labels)


def test_the_other_byte_order():
    assert_same(ga.shapes.outlines(noise(0).astype(">i4")), ga.shapes.outlines(noise(0)))


def test_a_mask_is_one_object(device):
    mask = blobs(1) > 0
    assert_outlines(ga.shapes.outlines(lazy(device, mask, 50)).compute(), mask.astype("u1"))


@pytest.mark.parametrize("shape", [(4, 5), (0, 5), (0, 0)])
def test_no_objects(device, shape):
    labels = np.zeros(shape, "i4")
    whole = ga.shapes.outlines(device.xp.asarray(labels))
    assert (len(whole), whole.label.dtype, whole.geometry.dtype) == (0, "i4", "geometry")
    assert_same(ga.shapes.outlines(lazy(device, labels, 3)).compute(), whole)


def test_a_dataarray_is_read_by_the_names_of_its_axes():
    xr, labels = pytest.importorskip("xarray"), noise(2)
    for array in (xr.DataArray(labels, dims=["y", "x"]), xr.DataArray(labels.T, dims=["x", "y"])):
        assert_same(ga.shapes.outlines(array.chunk(16)).compute(), ga.shapes.outlines(labels))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.zeros((2, 3, 4), int), r"2-D.*\(2, 3, 4\)"),
        (da.zeros(5, dtype=int), "2-D"),
        (da.zeros((1, 2**31), dtype=int, chunks=-1), "edges of up to"),
        (np.zeros((3, 4)), "integers or booleans, not float64"),
        ("labels.tif", "expected one dask"),
    ],
)
def test_other_arrays_are_refused(labels, message):
    with pytest.raises(ArgumentError, match=message):
        ga.shapes.outlines(labels)


def test_measurements_merge_lazily_as_they_do_once_computed(device):
    labels, _ = ga.ndimage.label(lazy(device, blobs(3) > 0, 40))
    cells, measured = ga.shapes.outlines(labels), ga.ndimage.measure(labels)
    whole, table, merged = dask.compute(cells, measured, cells.merge(measured))
    assert_same(merged, whole.merge(table))
    assert merged["area"].tolist() == shapely.area(merged.geometry).tolist()
    notes = pd.DataFrame({"label": [5, 2, 999, 2], "area": [1, 2, 3, 4], "name": [*"abcd"]})
    for options in (
        {"on": "label"},
        {"how": "left", "on": "label"},
        {"how": "outer"},
        {"on": "label", "suffixes": ("", "_noted")},
        {"left_on": "label", "right_on": "area"},
    ):
        found = cells.merge(measured).merge(notes, **options).compute()
        pd.testing.assert_frame_equal(found, merged.merge(notes, **options))
    assert_same(cells.merge(table.set_index("label"), on="label").compute(), merged)


def test_the_measurements_of_two_images_keep_every_object():
    labels = da.from_array(blobs(3), 40)
    first, second = (ga.ndimage.measure(labels, labels * n) for n in (1, 2))
    table = ga.shapes.outlines(labels).merge(first).merge(second).compute()
    assert table["area"].tolist() == first.compute()["area"].tolist()
    assert table["intensity_mean_y"].tolist() == (2 * table["intensity_mean_x"]).tolist()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (pd.DataFrame({"area": [1]}), {}, "needs a column 'label'"),
        ({"label": [1]}, {}, "expected a DataFrame"),
    ],
)
def test_tables_without_labels_are_refused(table, options, message):
    with pytest.raises(ArgumentError, match=message):
        ga.shapes.outlines(da.ones((4, 4), dtype=int)).merge(table, **options)


def crowded(xp, share):
    """Four outlines turn at every point of its first rows, and each pixel meets another."""
    y, x = np.indices((1000, 1000))
    return xp.asarray(((y + x) % 2 + 1) * (y < 1000 * share))


@pytest.mark.parametrize("share", [0.001, 0.06, 0.24])
def test_host_memory_is_as_declared(share):
    labels = crowded(np, share)
    region = Region.whole(labels.shape)
    tracemalloc.start()
    try:
        pieces = rings.trace(region, labels)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - sum(each.__sizeof__() for each in pieces) < rings.working_bytes(region, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0.001, 0.06, 0.24])
def test_device_memory_is_as_declared(share, peak_device_memory):
    import cupy

    labels = crowded(cupy, share)
    rings.trace(region := Region.whole(labels.shape), labels)
    assert peak_device_memory() < labels.nbytes + rings.working_bytes(region, 8)
