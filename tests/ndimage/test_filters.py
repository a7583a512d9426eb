"""Linear filters equal SciPy on the whole array, however it is chunked."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from tests.support.arrays import ALL_MODES, MODES, Case, axes_of, cases, check, forms, one_or_each

DTYPES = ["u1", "i2", "f4", "f8"]
modes, cvals = st.sampled_from(ALL_MODES), st.sampled_from([0, -7.5])


def agrees(backend, folder, case, name, *arguments, **options):
    values = case.values
    double = np.result_type(values, *(a for a in arguments if np.iscomplexobj(a)), float)
    expected = getattr(scipy.ndimage, name)(values.astype(double), *arguments, **options)
    for array in forms(backend, folder, values, case.chunks):
        found = getattr(ga.ndimage, name)(array, *arguments, output=double, **options)
        assert getattr(found, "chunks", None) == getattr(array, "chunks", None)
        check(backend, found, expected, array, atol=1e-11 * max(1e5, abs(expected).max()))


@settings(max_examples=60)
@given(
    case=cases(DTYPES, ndims=[2]),
    sigma=one_or_each(st.sampled_from([0, 0.1, 1, 2.5, 15]), 2),
    options=st.fixed_dictionaries(
        {"mode": one_or_each(modes, 2), "cval": cvals},
        optional={"order": one_or_each(st.integers(0, 2), 2), "radius": st.integers(0, 5)},
    ),
)
@example(case=Case((21, 31), (10, 10), "u1"), sigma=1, options={"mode": "wrap"})
def test_gaussian(reader, tmp_path, case, sigma, options):
    agrees(reader, tmp_path, case, "gaussian_filter", sigma, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gaussian_laplace", "gaussian_gradient_magnitude"])
@given(case=cases(DTYPES), data=st.data())
def test_gaussian_derivatives(reader, tmp_path, name, case, data):
    sigma = data.draw(one_or_each(st.sampled_from([0, 0.7, 3]), case.ndim))
    options = {"mode": data.draw(one_or_each(modes, case.ndim)), "cval": data.draw(cvals)}
    agrees(reader, tmp_path, case, name, sigma, truncate=3, **options)


@pytest.mark.parametrize("name", ["sobel", "prewitt"])
@given(case=cases(DTYPES), data=st.data())
def test_edge_filters(reader, tmp_path, name, case, data):
    options = {"mode": data.draw(one_or_each(modes, case.ndim)), "cval": data.draw(cvals)}
    agrees(reader, tmp_path, case, name, data.draw(st.integers(-2, 1)), **options)


@given(case=cases([*DTYPES, "c16"], ndims=[1, 2, 3, 4]), data=st.data())
def test_laplace(reader, tmp_path, case, data):
    axes = data.draw(axes_of(case.ndim))
    mode = data.draw(one_or_each(modes, len(axes)))
    agrees(reader, tmp_path, case, "laplace", mode=mode, cval=data.draw(cvals), axes=axes)


@given(case=cases([*DTYPES, "?", "f2"], ndims=[2, 3, 4]), data=st.data())
def test_uniform(reader, tmp_path, case, data):
    axes = data.draw(axes_of(case.ndim))
    sizes = [data.draw(st.sampled_from([1, 2, 3, 6, 41])) for _ in axes]
    origin = [data.draw(st.integers(-(n // 2), (n - 1) // 2)) for n in sizes]
    options = {"mode": data.draw(one_or_each(modes, len(axes))), "cval": data.draw(cvals)}
    agrees(reader, tmp_path, case, "uniform_filter", sizes, origin=origin, axes=axes, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["correlate", "convolve"])
@given(case=cases([*DTYPES, "c8"], least=2), data=st.data())
def test_weights(reader, tmp_path, name, case, data):
    axes = tuple(sorted(data.draw(axes_of(case.ndim))))
    shape = [data.draw(st.integers(1, 6)) for _ in axes]
    weights = Case(shape, (), data.draw(st.sampled_from(["i1", "f8", "c16"]))).values
    weights[abs(weights) < 40] = 0
    origin = [data.draw(st.integers(-(n // 2), (n - 1) // 2)) for n in shape]
    options = {"mode": data.draw(modes), "cval": data.draw(cvals), "origin": origin, "axes": axes}
    agrees(reader, tmp_path, case, name, weights, **options)


@pytest.mark.parametrize("mode", MODES)
def test_weights_many_times_as_long_as_the_array(reader, mode):
    """NumPy's padding is the reference: SciPy reads outside the array here."""
    values, weights = Case((2, 3), (), "f8").values, Case((31, 27), (), "f8").values
    padding = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}.get(mode, mode)
    padded = np.pad(values, [(15, 15), (13, 13)], padding)
    expected = scipy.ndimage.correlate(padded, weights)[15:-15, 13:-13]
    array = da.from_array(reader.xp.asarray(values), 1)
    check(reader, ga.ndimage.correlate(array, weights, mode=mode), expected, array, rtol=1e-9)


def test_tiny_weights_count(reader):
    found = ga.ndimage.convolve(reader.xp.ones((4, 4)), np.full((3, 3), 1e-20))
    assert_allclose(reader.host(found), 9e-20)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gaussian_gradient_magnitude", [2]),
        ("gaussian_gradient_magnitude", [(2, 2, 0)]),
        ("gaussian_laplace", [2]),
        ("sobel", [1]),
        ("prewitt", [0]),
    ],
)
def test_axes_keep_the_colours_apart(device, name, arguments):
    values = Case((20, 24, 3), (), "f8").values
    found = getattr(ga.ndimage, name)(device.xp.asarray(values), *arguments, axes=(0, 1))
    for channel in range(3):
        expected = getattr(scipy.ndimage, name)(values[..., channel], np.ravel(arguments)[0])
        assert_allclose(device.host(found)[..., channel], expected, atol=1e-9)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4"])
@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("gaussian_filter", 2),
        ("gaussian_gradient_magnitude", 1),
        ("sobel", 0),
        ("convolve", np.array([[0.3, 0.17], [0.4141, 0.1159]])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_integers_are_rounded_once_and_saturate(reader, name, argument, dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 40)).astype(dtype)
    array = da.from_array(reader.xp.asarray(pixels), 32)
    exact = getattr(scipy.ndimage, name)(pixels, argument, output="f8")
    expected = np.rint(exact).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    check(reader, getattr(ga.ndimage, name)(array, argument, output=dtype), expected, array)


@pytest.mark.parametrize(("dtype", "real"), [("u1", "f4"), ("i2", "f4"), ("?", "f4"), ("u4", "f8")])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sobel", {}),
        ("prewitt", {"axis": 0}),
        ("laplace", {}),
        ("gaussian_laplace", {"sigma": 1.5}),
        ("gaussian_gradient_magnitude", {"sigma": 0.5}),
        ("gaussian_filter", {"sigma": 1, "order": (0, 1)}),
        ("gaussian_filter", {"sigma": 1, "mode": "constant", "cval": -1e6}),
        ("uniform_filter", {"mode": "constant", "cval": np.nan}),
        ("correlate", {"weights": [[0.5, -0.25]]}),
        ("convolve", {"weights": np.ones((3, 3), int)}),
        ("grey_erosion", {"structure": 90 * np.eye(3)}),
        ("minimum_filter", {"size": 3, "mode": "constant", "cval": -1e6}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_results_that_integers_cannot_hold_are_floats(reader, name, options, dtype, real):
    pixels = Case((30, 40), (), dtype).values
    array = da.from_array(reader.xp.asarray(pixels), 16)
    reference = ("correlate", np.full((3, 3), 1 / 9)) if name == "uniform_filter" else (name,)
    expected = getattr(scipy.ndimage, reference[0])(pixels.astype(float), *reference[1:], **options)
    found = getattr(ga.ndimage, name)(array, **options)
    check(reader, found, expected.astype(real), array, atol=1e-6 * np.nanmax(abs(expected)))


@pytest.mark.parametrize("dtype", ["u1", "?"])
def test_means_and_ranks_keep_the_dtype(dtype):
    pixels, white = da.zeros((9, 9), dtype=dtype), {"mode": "constant", "cval": 1}
    for found in (
        ga.ndimage.gaussian_filter(pixels, 3, **white),
        ga.ndimage.gaussian_filter(pixels, 0.1, radius=9),
        ga.ndimage.gaussian_filter(pixels, 0),
        ga.ndimage.uniform_filter(pixels, 20, **white),
        ga.ndimage.convolve(pixels, np.full((3, 3), 1 / 9, "f4"), **white),
        ga.ndimage.grey_dilation(pixels, structure=np.zeros((3, 3))),
        ga.ndimage.median_filter(pixels, 3, **white),
    ):
        assert found.dtype == dtype


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["gaussian_filter", "gaussian_laplace"])
def test_one_bad_value_in_a_large_block_goes_no_further_than_in_scipy(reader, name, bad):
    values = Case((300, 300), (), "f4").values
    values[100, 150] = bad
    with np.errstate(invalid="ignore"):
        expected = np.isfinite(getattr(scipy.ndimage, name)(values, 2))
    found = getattr(ga.ndimage, name)(reader.xp.asarray(values), 2)
    assert_array_equal(np.isfinite(reader.host(found)), expected)


def test_a_mean_that_ties_rounds_to_even(reader):
    pixels = Case((60, 60), (), "u1").values
    sums = scipy.ndimage.correlate(pixels, np.ones((6, 3)), output="i8")
    assert (sums % 18 == 9).any()
    found = ga.ndimage.uniform_filter(reader.xp.asarray(pixels), (6, 3))
    assert_array_equal(reader.host(found), np.rint(sums / 18).astype("u1"), strict=True)


@pytest.mark.parametrize("given", ["f4", "f8"])
@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "i8", "u8"])
def test_huge_values_saturate(reader, given, dtype):
    step = reader.xp.asarray([[1e30] * 9 + [-1e30] * 9], given)
    low, high = (0, 1) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for function in (ga.ndimage.gaussian_filter, ga.ndimage.median_filter):
        found = reader.host(function(step, 1, output=dtype))
        assert found[0, -1] == low
        assert float(found[0, 0]) == pytest.approx(high)


def test_single_precision_stays_single(reader):
    values = Case((30, 20), (), "f4").values
    array = reader.xp.asarray(values)
    for name, argument in [("gaussian_laplace", 2), ("uniform_filter", 5), ("convolve", np.eye(3))]:
        expected = getattr(scipy.ndimage, name)(values, argument)
        check(reader, getattr(ga.ndimage, name)(array, argument), expected, array, atol=1e-3)


def test_a_nan_stays_within_the_window(reader):
    values = np.ones((20, 20))
    values[5, 5] = np.nan
    found = ga.ndimage.uniform_filter(da.from_array(reader.xp.asarray(values), 7))
    assert np.isnan(reader.host(found)).sum() == 9
    for function in (ga.ndimage.uniform_filter, ga.ndimage.maximum_filter):
        assert reader.host(function(reader.xp.asarray(values), 3, output="i2")).sum() == 400 - 9


def test_complex_values_and_empty_blocks(reader):
    values = Case((12, 9), (), "c16").values
    array = da.from_array(reader.xp.asarray(values), ((0, 5, 0, 7), (9, 0)))
    options = {"mode": "constant", "cval": 2 - 3j}
    expected = scipy.ndimage.gaussian_filter(values, 1, **options)
    check(reader, ga.ndimage.gaussian_filter(array, 1, **options), expected, array, atol=1e-9)


def test_the_other_byte_order():
    values = Case((12, 9), (), "u2").values
    for function in (ga.ndimage.uniform_filter, ga.ndimage.median_filter):
        assert_array_equal(function(values.astype(">u2"), 3), function(values, 3), strict=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaussian_filter", {"sigma": -1}),
        ("gaussian_filter", {"sigma": float("nan")}),
        ("gaussian_filter", {"sigma": (1, 2, 3)}),
        ("gaussian_filter", {"order": -1, "sigma": 1}),
        ("gaussian_filter", {"radius": 1.5, "sigma": 1}),
        ("gaussian_laplace", {"truncate": -1, "sigma": 1}),
        ("laplace", {"mode": "periodic"}),
        ("laplace", {"axes": (0, 2)}),
        ("laplace", {"axes": (0, 0)}),
        ("laplace", {"output": np.zeros((4, 4))}),
        ("laplace", {"output": "text"}),
        ("laplace", {"cval": "white"}),
        ("laplace", {"cval": 1j}),
        ("sobel", {"axis": 2}),
        ("sobel", {"axis": 1, "axes": 0}),
        ("uniform_filter", {"size": -1}),
        ("uniform_filter", {"size": 2.5}),
        ("uniform_filter", {"origin": 2}),
        ("convolve", {"weights": "box"}),
        ("convolve", {"weights": [[np.nan]]}),
        ("convolve", {"mode": ("wrap", "wrap"), "weights": [[1]]}),
        ("correlate", {"axes": None, "weights": [1, 2]}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_wrong_arguments_raise_when_the_graph_is_built(name, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        getattr(ga.ndimage, name)(da.zeros((4, 4)), **options)


def test_a_slide_is_not_an_array(sample):
    with pytest.raises(ArgumentError, match=r"slide\[0\]"):
        ga.ndimage.gaussian_filter(ga.open(sample), 1)
