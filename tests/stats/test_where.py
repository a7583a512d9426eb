"""With ``where``, statistics equal NumPy's and scikit-image's on the selected pixels."""

import dask.array as da
import numpy as np
import pytest
import skimage.filters
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from tests.support.arrays import check, forms, from_file, nearest

RANDOM = np.random.default_rng(0)
COARSE = RANDOM.random((16, 12)) < 0.4
COARSE[:7] = False
FINE = nearest(COARSE, (64, 47))


def image(dtype, shape=(64, 47, 3)):
    values = (np.random.default_rng(1).normal(size=shape) * 30 + 120).clip(1, 250).astype(dtype)
    values[~FINE] = np.nan if values.dtype.kind == "f" else 0
    return values


@pytest.mark.parametrize("dtype", ["u1", "i4", "f4"])
def test_every_statistic(reader, tmp_path, dtype):
    values = image(dtype)
    chosen, options = values[FINE], {"axis": (0, 1), "where": COARSE}
    exact, edges = chosen.astype(float), np.histogram_bin_edges(chosen, 20)
    real = "f4" if dtype == "f4" else "f8"
    for array in forms(reader, tmp_path, values, (20, 32, 2)):

        def agrees(found, expected, array=array):
            check(reader, found, np.asarray(expected), array, rtol=1e-6)

        agrees(ga.stats.mean(array, **options), exact.mean(0).astype(real))
        agrees(ga.stats.std(array, where=COARSE, ddof=1), exact.std(ddof=1).astype(real))
        agrees(ga.stats.percentile(array, [0, 37], **options), np.percentile(chosen, [0, 37], 0))
        counts, found = ga.stats.histogram(array, 20, **options)
        agrees(counts, [np.histogram(each, edges)[0] for each in chosen.T])
        agrees(found, edges)
        thresholds = [skimage.filters.threshold_otsu(each) for each in chosen.T]
        agrees(ga.stats.threshold_otsu(array, **options), np.array(thresholds, dtype))


@pytest.mark.parametrize("shape", [(5, 40, 30), (40, 30), (30,), (5, 1, 1), (40, 1), ()])
@pytest.mark.parametrize("axis", [None, (1, 2), 0])
@pytest.mark.parametrize("chunks", [None, (2, 25, 16)])
@pytest.mark.filterwarnings("ignore:(Mean of empty|Degrees of|All-NaN):RuntimeWarning")
def test_masks_broadcast_as_in_numpy(reader, shape, axis, chunks):
    values = np.random.default_rng(2).normal(size=(5, 40, 30))
    mask = np.random.default_rng(3).random(shape) < 0.7
    holed, array = np.where(mask, values, np.nan), reader.xp.asarray(np.where(mask, values, np.inf))
    array = da.from_array(array, chunks) if chunks else array
    for name, *q in [("mean",), ("std",), ("percentile", [10, 50])]:
        found = getattr(ga.stats, name)(array, *q, axis, where=mask, keepdims=axis == 0)
        expected = getattr(np, f"nan{name}")(holed, *q, axis, keepdims=axis == 0)
        check(reader, found, expected, array, atol=1e-12)


def test_a_mask_that_is_computed_from_the_image_shares_its_read(reader, tmp_path, reads):
    values = image("u1")
    array = from_file(reader, tmp_path, values, (32, 47, 3))
    found = ga.stats.mean(array / 2, where=array[..., 0] > 120)
    assert_allclose(reader.host(found), values[values[..., 0] > 120].mean() / 2)
    assert sum(region.size for _, region in reads) == values.size


def test_labels_of_another_level_make_an_eager_image_lazy(device):
    values = image("f8")
    labels, _ = ga.ndimage.label(da.from_array(device.xp.asarray(COARSE), 5))
    found = ga.stats.percentile(device.xp.asarray(values), 30, where=labels)
    assert_allclose(device.host(found.compute()), np.percentile(values[FINE], 30))


def test_a_small_spread_round_a_large_mean_beside_huge_values(reader):
    values = np.where(FINE, 1e9 + image("f8")[..., 0] / 100, -1e300)
    found = ga.stats.std(reader.xp.asarray(values), where=FINE)
    assert found == pytest.approx(values[FINE].std(), rel=1e-9)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_only_what_shapes_cover_is_read(reader, tmp_path, reads, order):
    box = pytest.importorskip("shapely").box(35, 50, 44, 60)
    values = np.random.default_rng(0).integers(0, 255, (64, 47, 3), "u1")
    array = from_file(reader, tmp_path, values, (32, 32, 3)).transpose(order)
    assert_allclose(reader.host(ga.stats.mean(array, where=[box])), values[50:60, 35:44].mean())
    assert [region.key[:2] for _, region in reads] == [np.s_[48:64, 32:47]]


def test_shapes_need_to_know_y_and_x():
    box = pytest.importorskip("shapely").box(1, 2, 5, 4)
    values = image("u1", (64, 47, 8))[::-1]
    assert_allclose(ga.stats.mean(values, (0, 1), where=box), values[2:4, 1:5].mean((0, 1)))
    with pytest.raises(ArgumentError, match="which axes"):
        ga.stats.mean(values, where=box)
    named = pytest.importorskip("xarray").DataArray(values, dims=("x", "y", "c"))
    assert_allclose(ga.stats.mean(named, where=box), values[1:5, 2:4].mean((0, 1)))


def test_a_dataarray_on_another_grid():
    xarray, values = pytest.importorskip("xarray"), image("f8")
    fine = {"y": np.arange(64) + 0.5, "x": np.arange(47) + 0.5}
    coarse = {"y": np.arange(16) * 4 + 2.0, "x": np.arange(12) * 4 + 2.0}
    named = xarray.DataArray(values, fine, ("y", "x", "c"))
    mask = xarray.DataArray(COARSE, coarse, ("y", "x"))
    for where in (mask.T, COARSE, xarray.DataArray(FINE, fine, ("y", "x"))):
        assert_allclose(ga.stats.mean(named, where=where), values[FINE].mean(0))
    with pytest.raises(ArgumentError, match="different coordinates"):
        ga.stats.mean(named, where=mask[:8, :6])


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_an_empty_selection(reader, dtype):
    array, none = da.from_array(reader.xp.asarray(image(dtype)), 32), np.zeros_like(COARSE)
    for name, *q in [("mean",), ("std",), ("percentile", 50)]:
        assert np.isnan(reader.host(getattr(ga.stats, name)(array, *q, (0, 1), where=none))).all()
    found = map(reader.host, ga.stats.histogram(array, where=none))
    for ours, numpys in zip(found, np.histogram(np.empty(0, dtype)), strict=True):
        assert_array_equal(ours, numpys)
    with pytest.raises(ArgumentError, match="selects none"):
        ga.stats.threshold_otsu(array, where=none).compute()
    with pytest.raises(ArgumentError, match="selects no value"):
        ga.stats.percentile(array.map_blocks(np.isnan), 50, method="lower", where=none).compute()


@pytest.mark.parametrize("where", [FINE.T, COARSE.T, FINE[1:], np.ones((2, 64, 47, 3)), "tumour"])
def test_a_mask_that_cannot_match(where):
    with pytest.raises(ArgumentError, match="where"):
        ga.stats.mean(image("u1"), where=where)


def test_the_share_of_a_mask_that_a_threshold_passes(reader, tmp_path):
    values = image("u1")
    array = from_file(reader, tmp_path, values, (32, 47, 3))
    found = ga.stats.mean(array[..., 0] > 120, where=COARSE)
    assert_allclose(reader.host(found), (values[FINE, 0] > 120).mean())


def test_a_client_without_a_gpu_reduces_short_channels(device, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuarrays.runtime.arrays.why_no_gpu", lambda: "this is a laptop")
    values = image("u1")
    found = ga.stats.std(from_file(device, tmp_path, values, (32, 47, 3)), 2, where=COARSE)
    assert_allclose(device.host(found), np.where(FINE, values.std(2), np.nan))
