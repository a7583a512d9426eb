"""Statistics equal NumPy's and scikit-image's on the whole array, however it is chunked."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import skimage.filters
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from tests.support import files
from tests.support.arrays import Case, axes_of, cases, check, forms

DTYPES = ["u1", "i1", "u2", "i2", "i4", "u8", "f2", "f4", "f8"]


def few_channels(data, case):
    """An ``axis`` that leaves no more than one axis."""
    kept = data.draw(st.none() | st.integers(0, case.ndim - 1))
    return None if kept is None else tuple(n for n in range(case.ndim) if n != kept)


def each_channel(function, values, axis):
    if axis is None:
        return np.asarray(function(values.ravel()))
    (kept,) = set(range(values.ndim)) - set(axis)
    return np.array([function(one.ravel()) for one in np.moveaxis(values, kept, 0)])


@pytest.mark.slow
@given(case=cases([*DTYPES, "?", "c8"], ndims=[1, 2, 3, 4]), data=st.data())
def test_mean_and_std(reader, tmp_path, case, data):
    options = {"axis": data.draw(st.none() | axes_of(case.ndim)), "keepdims": case.seed % 2 == 0}
    values = case.values
    exact = values.astype(np.result_type(values, float))
    for array in forms(reader, tmp_path, values, case.chunks):
        for name in ("mean", "std"):
            dtype = getattr(np, name)(values.ravel()[:1]).dtype
            expected = getattr(np, name)(exact, **options).astype(dtype)
            near = 100 * np.finfo(dtype).eps * (1 if values.dtype.kind != "c" else 100)
            found = getattr(ga.stats, name)(array, **options)
            check(reader, found, expected, array, atol=near, rtol=near)


def test_a_small_spread_round_a_large_mean(reader):
    values = 1e9 + Case((300, 200), (), "f8").values / 100
    array = da.from_array(reader.xp.asarray(values), (7, 200))
    assert float(ga.stats.std(array, ddof=1)) == pytest.approx(values.std(ddof=1), rel=1e-6)


@pytest.mark.slow
@given(case=cases(DTYPES), data=st.data())
def test_histogram(reader, tmp_path, case, data):
    axis, values = few_channels(data, case), case.values
    uneven = [-50.5, 0, 0, 3, 100, 127]
    options = data.draw(
        st.sampled_from([{}, {"bins": 37}, {"bins": 128, "range": (-1, 127)}, {"bins": uneven}])
    )
    if values.dtype == "f2":
        values, options = values.clip(-99, 99), {"bins": 8, "range": (-64, 64)}
    edges = np.histogram_bin_edges(values, **options)
    counts = each_channel(lambda channel: np.histogram(channel, edges)[0], values, axis)
    for array in forms(reader, tmp_path, values, case.chunks):
        found = ga.stats.histogram(array, **options, axis=axis)
        check(reader, found[0], counts, array)
        check(reader, found[1], edges, array)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_a_large_block_with_more_bins_than_fit_in_shared_memory(reader, dtype):
    values = Case((400, 300), (), dtype).values
    values[:200] = 77
    array = reader.xp.asarray(values)
    counts, edges = np.histogram(values, 5000, density=True)
    check(reader, ga.stats.histogram(array, 5000, density=True)[0], counts, array, rtol=1e-12)
    assert_array_equal(reader.host(ga.stats.histogram(array, 5000)[1]), edges)
    assert ga.stats.mean(array) == pytest.approx(values.mean(dtype=float))


@given(case=cases(DTYPES), data=st.data())
def test_percentiles_are_exact(reader, tmp_path, case, data):
    q = data.draw(st.sampled_from([50, 0, 100, 99.5, [1, 50, 50, 75], [[10], [90]]]))
    method = data.draw(st.sampled_from(["linear", "lower", "higher", "nearest", "midpoint"]))
    options = {"axis": few_channels(data, case), "method": method, "keepdims": case.seed % 2 == 0}
    values = case.values
    dtype = np.percentile(np.zeros(2, case.dtype), q, method=method).dtype
    expected = np.percentile(values.astype(float), q, **options).astype(dtype)
    near = 2 * np.finfo(dtype).eps if dtype.kind == "f" else 0
    for array in forms(reader, tmp_path, values, case.chunks):
        found = ga.stats.percentile(array, q, **options)
        check(reader, found, expected, array, rtol=near, atol=1e-9 * bool(near))


def test_values_that_differ_only_in_their_last_digit(reader):
    values = (2**62 + Case((30, 30), (), "u1").values.astype("i8")) * np.array([1, -1] * 15)
    found = ga.stats.percentile(
        da.from_array(reader.xp.asarray(values), 8), [20, 80], method="lower"
    )
    assert_array_equal(reader.host(found), np.percentile(values, [20, 80], method="lower"))


@pytest.mark.parametrize("short", [50, 0], ids=["sorted", "counted"])
@pytest.mark.parametrize(("dtype", "channels", "q"), [("f8", 3, range(101)), ("u2", 200, [5])])
def test_many_rows_keep_the_tables_small(reader, monkeypatch, short, dtype, channels, q):
    monkeypatch.setattr("gpuarrays.stats.percentiles._SHORT", short)
    values = Case((50, channels), (), dtype).values
    array = da.from_array(reader.xp.asarray(values), (20, -1))
    tracemalloc.start()
    check(reader, ga.stats.percentile(array, q, 0), np.percentile(values, q, 0), array, atol=1e-9)
    counts, edges = map(reader.host, ga.stats.histogram(array, axis=0))
    assert_array_equal(counts, [np.histogram(column, edges)[0] for column in values.T])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_many_means_are_added_up_in_double_precision(device):
    array = device.xp.full((3000, 1100), 0.1, "f2")
    assert_array_equal(
        device.host(ga.stats.mean(array, [0])), np.full(1100, 0.1, "f2"), strict=True
    )


def test_the_same_statistic_has_the_same_key():
    names = set()
    for n in range(20):
        np.full((), n + 0.5)  # Leaves other bytes on the heap.
        names.add(ga.stats.mean(da.ones(4)).name)
    assert len(names) == 1


def test_a_result_for_every_pixel_of_a_stack(device, tmp_path):
    case = Case((5, 40, 50), (2, 16, 32), "u2")
    for array in forms(device, tmp_path, case.values, case.chunks):
        for name, arguments in (("mean", []), ("std", []), ("percentile", [[25, 50]])):
            expected = getattr(np, name)(case.values, *arguments, axis=0)
            found = getattr(ga.stats, name)(array, *arguments, axis=0)
            check(device, found, expected, array, rtol=1e-12)
        with pytest.raises(ArgumentError, match="axes to reduce"):
            ga.stats.histogram(array, axis=0)


@given(case=cases(["u1", "i2", "i4", "f4", "f8"]), data=st.data())
def test_otsu(reader, tmp_path, case, data):
    """scikit-image adds up in single precision, so near ties can go either way."""
    axis, values = few_channels(data, case), case.values

    def merit(channel, threshold):
        lower = channel <= threshold
        if lower.all():
            return 0
        gap = channel[lower].mean(dtype=float) - channel[~lower].mean(dtype=float)
        return lower.sum() * (~lower).sum() * gap**2

    expected = each_channel(lambda one: skimage.filters.threshold_otsu(one, 64), values, axis)
    channels = np.atleast_2d(each_channel(np.copy, values, axis))
    for array in forms(reader, tmp_path, values, case.chunks):
        found = reader.host(ga.stats.threshold_otsu(array, 64, axis=axis))
        assert (found.shape, found.dtype) == (expected.shape, values.dtype)
        for channel, ours, theirs in zip(channels, found.ravel(), expected.ravel(), strict=True):
            assert ours == theirs or merit(channel, ours) == pytest.approx(merit(channel, theirs))


@pytest.mark.parametrize("dtype", ["u1", "i4", "f4"])
def test_otsu_within_a_range(reader, dtype):
    values = Case((40, 40), (), "u1").values.astype(dtype)
    expected = skimage.filters.threshold_otsu(values[(values >= 10) & (values <= 99)])
    assert ga.stats.threshold_otsu(reader.xp.asarray(values), range=(10, 99)) == expected


def test_nan_spoils_its_own_channel_only(reader):
    values = Case((20, 20, 3), (), "f4").values
    values[0, 0, 0], values[11, 12, 1] = np.inf, -np.nan
    array = da.from_array(reader.xp.asarray(values), 8)
    for name, arguments in (("mean", []), ("std", []), ("percentile", [40])):
        with np.errstate(invalid="ignore"):
            expected = getattr(np, name)(values, *arguments, axis=(0, 1))
        check(
            reader, getattr(ga.stats, name)(array, *arguments, (0, 1)), expected, array, rtol=1e-5
        )
    counts, _ = ga.stats.histogram(array, range=(-50, 50))
    assert_array_equal(reader.host(counts), np.histogram(values, range=(-50, 50))[0])
    for result in (ga.stats.histogram(array)[0], ga.stats.threshold_otsu(array)):
        with pytest.raises(ArgumentError, match="give a range"):
            result.compute()


def test_statistics_of_8_bits_read_each_block_once_between_them(device, tmp_path, reads):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif")
    level = device.open(path, chunks=64)[0]
    assert device.host(ga.stats.histogram(level, range(257))[1]).tolist() == [*range(257)]
    assert not reads
    axis = {"axis": (0, 1)}
    by_counts = [ga.stats.histogram(level, **axis), ga.stats.threshold_otsu(level, **axis)]
    by_counts.append(ga.stats.percentile(level, [5, 95], **axis))
    for results in (by_counts, [ga.stats.mean(level, **axis), ga.stats.std(level, **axis)]):
        reads.clear()
        dask.compute(results)
        assert len(reads) == level.npartitions


def test_an_eager_histogram_counts_once(monkeypatch):
    made, count = [], ga.stats.counts._count_digits
    monkeypatch.setattr(ga.stats.counts, "_count_digits", lambda *a: made.append(a) or count(*a))
    values = Case((9, 9), (), "u1").values
    assert_array_equal(ga.stats.histogram(values)[0], np.histogram(values)[0])
    assert len(made) == 1


def test_results_combine_with_the_array_while_lazy(device, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    level = device.open(path, chunks=64)[0]
    centred, mean = level - ga.stats.mean(level, axis=(0, 1)), ga.stats.mean(level)
    assert_allclose(device.host(centred), pixels - pixels.mean(axis=(0, 1)), atol=1e-9)
    for threshold in (mean, mean.compute()):
        assert isinstance((level > threshold)._meta, device.xp.ndarray)
        assert_array_equal(device.host(level > threshold), pixels > pixels.mean())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mean", {"axis": 2}),
        ("std", {"ddof": -1}),
        ("histogram", {"bins": 0}),
        ("histogram", {"bins": "auto"}),
        ("histogram", {"bins": [3, 1]}),
        ("histogram", {"range": (5, 1)}),
        ("percentile", {"q": 101}),
        ("percentile", {"q": "median"}),
        ("percentile", {"q": [np.nan]}),
        ("percentile", {"method": "weibull", "q": 5}),
        ("threshold_otsu", {"nbins": 1}),
        ("threshold_otsu", {"range": 3}),
    ],
    ids=str,
)
def test_wrong_arguments_raise_when_the_graph_is_built(name, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        getattr(ga.stats, name)(da.zeros((4, 4)), **options)


def test_an_empty_array_has_no_statistics():
    with pytest.raises(ArgumentError, match="no values"):
        ga.stats.mean(da.zeros((0, 4)))
