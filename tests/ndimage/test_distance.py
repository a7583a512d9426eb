"""The distance transform equals SciPy's on the whole array, however it is chunked."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Region
from gpuarrays.ndimage.metric import Metric
from gpuarrays.ndimage.nearest import Nearest
from tests.support.arrays import axes_of, cases, forms, from_file, one_or_each, tasks_in

edt = ga.ndimage.distance_transform_edt


def reference(mask, sampling=1, axes=None):
    axes = range(mask.ndim) if axes is None else axes
    expected = np.full(mask.shape, np.inf)
    own, out = (np.moveaxis(one, axes, range(-len(axes), 0)) for one in (mask, expected))
    for index in np.ndindex(own.shape[: -len(axes)]):
        if not own[index].all():
            out[index] = scipy.ndimage.distance_transform_edt(own[index], sampling)
    return expected


@given(case=cases(["?", "u1", "f4"]), data=st.data())
def test_any_chunks_axes_sampling_and_cap(reader, tmp_path, case, data):
    share = data.draw(st.sampled_from([0.003, 0.03, 0.5]))
    mask = (np.random.default_rng(case.seed).random(case.shape) > share).astype(case.dtype)
    axes = data.draw(axes_of(case.ndim))
    sampling = data.draw(one_or_each(st.sampled_from([1, 2, 0.3, np.pi]), len(axes)))
    cap = data.draw(st.sampled_from([None, None, 0, 1, 2.5, 7]))
    expected = np.minimum(reference(mask, sampling, axes), np.inf if cap is None else cap)
    on_host = None
    for array in forms(reader, tmp_path, mask, case.chunks):
        found = edt(array, sampling, axes=axes, max_distance=cap)
        assert getattr(found, "chunks", None) == getattr(array, "chunks", None)
        assert_allclose(found := reader.host(found), expected, rtol=1e-11)
        assert_array_equal(found, on_host := found if on_host is None else on_host)


@pytest.mark.parametrize("cap", [None, 30, 100, 700])
@pytest.mark.parametrize("output", ["f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "chunks", "sites"),
    [
        ((300, 1100), (128, 300), 6),
        ((2500, 37), (700, 20), 40),
        ((40, 50, 60), (16, 20, 25), 3),
        ((70_000,), (9000,), 3),
    ],
)
def test_long_distances_have_scipys_bits(reader, shape, chunks, sites, cap, output):
    mask = np.ones(shape, bool)
    mask.flat[np.random.default_rng(0).integers(mask.size, size=sites)] = False
    expected = np.minimum(reference(mask), cap or np.inf).astype(output)
    for array in (own := reader.xp.asarray(mask)), da.from_array(own, chunks):
        found = reader.host(edt(array, max_distance=cap, output=output))
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("sampling", [(1, 1), (0.2498, 0.2501), (np.pi, 1)])
def test_curved_edges_across_many_blocks(reader, sampling):
    y, x = np.ogrid[:700, :900]
    disc = np.hypot(y - 300, x - 500) < 280 + 20 * np.sin(x / 17) * np.cos(y / 11)
    for mask in disc, ~disc:
        whole = reader.host(edt(own := reader.xp.asarray(mask), sampling))
        assert_allclose(whole, reference(mask, sampling), rtol=1e-9)
        assert_array_equal(reader.host(edt(da.from_array(own, (130, 210)), sampling)), whole)


def test_with_no_background_the_distance_is_infinite(reader):
    for array in (own := reader.xp.ones((5, 6))), da.from_array(own, 2):
        assert (reader.host(edt(array)) == np.inf).all()
        assert (reader.host(edt(array, max_distance=100)) == 100).all()
        assert reader.host(edt(array[:0])).shape == (0, 6)


def test_a_cap_keeps_the_chain_fused_unless_it_dwarfs_the_blocks(device, tmp_path, reads):
    mask = np.ones((2100, 2100), "u1")
    mask[3, 4] = 0
    array = from_file(device, tmp_path, mask, (700, 700))
    assert tasks_in(edt(array, max_distance=30)) == array.npartitions
    for cap in 2000, None:
        reads.clear()
        expected = np.minimum(np.sqrt((np.arange(2100) - 4) ** 2 + 2096**2), cap or np.inf)
        assert_array_equal(device.host(edt(array, max_distance=cap)[-1]), expected)
        assert sorted(region.shape for _, region in reads) == [(700, 700)] * 9


def test_thin_blocks_are_joined_between_the_passes(device, monkeypatch):
    monkeypatch.setattr("gpuarrays.ndimage.profiles._SMALL", 0)
    mask = np.random.default_rng(0).random((35, 70, 40)) > 1e-4
    found = edt(array := da.from_array(device.xp.asarray(mask), (1, 70, 40)), (2, 1, 1))
    assert found.chunks == array.chunks
    assert_array_equal(device.host(found), reference(mask, (2, 1, 1)))


@pytest.mark.parametrize("cap", [30, np.inf])
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i8"])
def test_a_search_stays_within_the_memory_that_it_declares(device, request, cap, dtype):
    shape = (2, 1200, 1300)
    values = (np.random.default_rng(0).random(shape) < 0.01) == (dtype[0] != "f")
    values = device.xp.asarray(values if dtype[0] == "f" else values.astype(dtype))
    nearest = Nearest(Metric.of(shape, (1, 2), "sampling", 1, cap), np.dtype(dtype))
    peak = request.getfixturevalue("peak_memory")
    nearest(values, Region.whole(shape))
    scratch = 10e6 * (device.device == "cpu")  # For one slab of lines, whatever the array's size.
    assert peak() <= nearest.bytes_per_value * values.size + scratch


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"return_indices": True}, "expand_labels"),
        ({"return_distances": False}, "only distances"),
        ({"distances": np.empty((4, 4))}, "existing array"),
        ({"sampling": 0}, "above 0"),
        ({"sampling": (1, np.nan)}, "finite"),
        ({"sampling": (1, 2, 3)}, "3 values for 2 axes"),
        ({"sampling": (1e-9, 1e9)}, "too many digits"),
        ({"max_distance": -1}, "at least 0"),
        ({"output": "u1"}, "float64 or float32"),
        ({"axes": ()}, "at least one axis"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ArgumentError, match=message):
        edt(da.ones((4, 4)), **options)
