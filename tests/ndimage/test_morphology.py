"""Rank filters and morphology equal SciPy on the whole array, however it is chunked."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from tests.support.arrays import ALL_MODES, Case, axes_of, cases, check, forms, one_or_each

DTYPES = ["?", "u1", "i2", "i8", "f4", "f8"]
KINDS = ["erosion", "dilation", "opening", "closing"]
modes = st.sampled_from(ALL_MODES)


def agrees(backend, folder, case, name, atol=0, **options):
    expected = getattr(scipy.ndimage, name)(case.values, **options)
    for array in forms(backend, folder, case.values, case.chunks):
        check(backend, getattr(ga.ndimage, name)(array, **options), expected, array, atol)


@st.composite
def windows(draw, ndim, key="footprint"):
    """Arguments for a box or a footprint. Two pixels an axis keep SciPy within the array."""
    axes = tuple(sorted(draw(axes_of(ndim))))
    shape = tuple(draw(st.integers(1, 7 - ndim)) for _ in axes)
    members = Case(shape, (), "?", draw(st.integers(0, 99))).values | draw(st.booleans())
    members.flat[draw(st.integers(0, members.size - 1))] = True
    origin = [draw(st.integers(-(n // 2), (n - 1) // 2)) for n in shape]
    window = {"size": shape} if key == "footprint" and draw(st.booleans()) else {key: members}
    return window | {"origin": origin, "axes": axes}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["median", "percentile", "minimum", "maximum"])
@given(case=cases(DTYPES, least=2), data=st.data())
def test_rank_filters(reader, tmp_path, name, case, data):
    options = data.draw(windows(case.ndim)) | {"mode": data.draw(modes), "cval": 1}
    if name == "percentile":
        options["percentile"] = data.draw(st.sampled_from([0, 10, 33.3, 99, 100, -20]))
    agrees(reader, tmp_path, case, f"{name}_filter", **options)


@given(case=cases(DTYPES, ndims=[2, 3, 4]), data=st.data())
def test_a_box_takes_a_mode_for_each_axis_and_any_length(reader, tmp_path, case, data):
    axes = data.draw(axes_of(case.ndim))
    size = data.draw(one_or_each(st.sampled_from([1, 2, 5, 70]), len(axes)))
    mode = data.draw(one_or_each(modes, len(axes)))
    agrees(reader, tmp_path, case, "grey_closing", size=size, mode=mode, cval=1, axes=axes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@given(case=cases(DTYPES, least=2), data=st.data())
def test_grey_morphology(reader, tmp_path, kind, case, data):
    options = data.draw(windows(case.ndim)) | {"mode": data.draw(modes), "cval": 1}
    if case.dtype[0] == "f" and "footprint" in options and data.draw(st.booleans()):
        options["structure"] = Case(options["footprint"].shape, (), "f8").values
    agrees(reader, tmp_path, case, f"grey_{kind}", 1e-3 * ("structure" in options), **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@given(case=cases(["?", "?", "i1"]), data=st.data())
def test_binary_morphology(reader, tmp_path, kind, case, data):
    options = data.draw(st.just({}) | windows(case.ndim, "structure"))
    options |= {"iterations": data.draw(st.integers(1, 3)), "brute_force": True}
    options["border_value"] = data.draw(st.integers(0, 1))
    if data.draw(st.booleans()):
        options["mask"] = Case(case.shape, (), "?", 100).values
    agrees(reader, tmp_path, case, f"binary_{kind}", **options)


def test_a_dilation_within_a_mask_runs_until_it_settles(reader):
    mask = Case((30, 30), (), "?", 1).values
    seeds = np.zeros_like(mask)
    seeds[::10, ::10] = True
    expected = scipy.ndimage.binary_dilation(seeds, iterations=-1, mask=mask)
    array, lazy_mask = (da.from_array(reader.xp.asarray(v), n) for v, n in ((seeds, 8), (mask, 11)))
    check(reader, ga.ndimage.binary_dilation(array, None, -1, lazy_mask), expected, array)
    small = dask.config.set({"gpuarrays.block-size": {"cpu": 100, "cuda": 100}})
    with small, pytest.raises(ArgumentError, match="one block"):
        ga.ndimage.binary_dilation(array, iterations=0)


def test_heights_and_constants_saturate_integers(reader):
    pixels = Case((12, 14), (), "u1").values
    for options in ({"structure": np.eye(3) * 90.2}, {"size": 3, "mode": "constant", "cval": 300}):
        exact = scipy.ndimage.grey_dilation(pixels.astype(float), **options)
        found = ga.ndimage.grey_dilation(reader.xp.asarray(pixels), output="u1", **options)
        assert_array_equal(
            reader.host(found), np.rint(exact).clip(0, 255).astype("u1"), strict=True
        )


def test_nan_ranks_last_and_spreads_through_extremes(reader):
    values = Case((15, 15), (), "f4").values
    values[values > 90], values[values < -90] = np.nan, -np.inf
    around = sliding_window_view(np.pad(values, 1, "symmetric"), (3, 3)).reshape(15, 15, 9)
    array = da.from_array(reader.xp.asarray(values), 4)
    check(reader, ga.ndimage.median_filter(array, 3), np.sort(around)[..., 4], array)
    check(reader, ga.ndimage.minimum_filter(array, 3), around.min(axis=-1), array)
    check(reader, ga.ndimage.maximum_filter(array, 3), around.max(axis=-1), array)


def test_a_footprint_keeps_scipys_order_of_axes(device):
    values, members = Case((9, 4, 9), (), "u1").values, np.tri(3, 5, dtype=bool)
    options = {"footprint": members, "origin": (2, -1), "axes": (2, 0)}
    found = ga.ndimage.median_filter(device.xp.asarray(values), **options)
    assert_array_equal(device.host(found), scipy.ndimage.median_filter(values, **options))
    for plane, axes in ((values > 220, (2, 0)), (values[:, 0] > 220, (1, 0))):
        options = {"structure": np.ones((3, 5)), "origin": (1, -1), "axes": axes}
        found = ga.ndimage.binary_dilation(device.xp.asarray(plane), **options)
        assert_array_equal(device.host(found), scipy.ndimage.binary_dilation(plane, **options))


@pytest.mark.parametrize("footprint", [[1, 1, 1, 1], [1, 0, 1, 0, 1]])
def test_a_single_axis(reader, footprint):
    values = Case((20,), (), "f8").values
    expected = scipy.ndimage.median_filter(values[None], footprint=[footprint], origin=(0, 1))[0]
    found = ga.ndimage.median_filter(reader.xp.asarray(values), footprint=footprint, origin=1)
    assert_array_equal(reader.host(found), expected)


def test_the_forms_that_numbers_take():
    values = Case((9, 9), (), "f8").values
    options = {"size": (3.0, 0), "mode": "constant", "cval": np.array(5)}
    expected = scipy.ndimage.maximum_filter(values, **options)
    assert_array_equal(ga.ndimage.maximum_filter(values, **options), expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("median_filter", {}, "size or a footprint"),
        ("median_filter", {"size": (3, 3, 3)}, "3 values for 2 axes"),
        ("median_filter", {"size": 3, "mode": ["wrap", "wrap"]}, "one name"),
        ("percentile_filter", {"percentile": 101, "size": 3}, "percentile"),
        ("minimum_filter", {"footprint": np.zeros((3, 3))}, "no member"),
        ("maximum_filter", {"footprint": np.ones(3)}, "does not suit"),
        ("grey_erosion", {"size": 3, "origin": -2}, "origin"),
        ("grey_opening", {"structure": np.eye(3), "footprint": np.eye(2)}, "structure is"),
        ("binary_erosion", {"iterations": 1.5}, "iterations"),
        ("binary_erosion", {"iterations": 0, "structure": [[1, 0, 1]]}, "never end"),
        ("binary_closing", {"mask": np.ones((2, 2))}, "mask is"),
    ],
)
def test_wrong_arguments_raise_when_the_graph_is_built(name, options, message):
    with pytest.raises(ArgumentError, match=message):
        getattr(ga.ndimage, name)(da.zeros((4, 4)), **options)


def test_complex_values_have_no_order():
    with pytest.raises(ArgumentError, match="real numbers"):
        ga.ndimage.median_filter(da.zeros((4, 4), dtype=complex), 3)


@pytest.mark.parametrize("name", ["white_tophat", "black_tophat"])
@given(case=cases(DTYPES, least=2), data=st.data())
def test_tophats(reader, tmp_path, name, case, data):
    """Where SciPy's integers would wrap round, ours are clipped."""
    options = data.draw(windows(case.ndim)) | {"mode": data.draw(modes), "cval": 1}
    values, function = case.values, getattr(scipy.ndimage, name)
    if values.dtype.kind in "iu":
        held = np.iinfo(values.dtype)
        expected = function(values.astype("i8"), **options).clip(held.min, held.max)
    else:
        expected = function(values, **options)
    for array in forms(reader, tmp_path, values, case.chunks):
        found = getattr(ga.ndimage, name)(array, **options)
        check(reader, found, expected.astype(values.dtype), array, 0)


def test_a_tophat_that_its_dtype_cannot_hold(device):
    values = device.xp.asarray(np.array([-100, 100, -100], "i1"))
    assert ga.ndimage.white_tophat(values, 3).tolist() == [0, 127, 0]
    assert ga.ndimage.white_tophat(values, 3, output="u1").tolist() == [0, 200, 0]
    assert ga.ndimage.black_tophat(values < 0, 3, output="f4").tolist() == [0, 1, 0]
