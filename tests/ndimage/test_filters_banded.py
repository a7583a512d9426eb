"""The host's route for large blocks equals SciPy. Small tiles stand in for large ones."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.ndimage import banded
from tests.support.arrays import MODES, Case, axes_of, cases, one_or_each

DTYPES = ["?", "u1", "i2", "i8", "f2", "f4", "f8", "c16"]


@pytest.fixture
def calls():
    with mock.patch.object(banded, "correlate", wraps=banded.correlate) as correlate:
        yield correlate.call_args_list


def agrees(case, data, name, argument, **options):
    """However small the array, with several tiles to a block and several panels to a row."""
    options["mode"] = data.draw(one_or_each(st.sampled_from(MODES), len(options["axes"])))
    options["cval"] = data.draw(st.sampled_from([0, -7.5]))
    values = data.draw(st.sampled_from([case.values, np.asfortranarray(case.values)[::-1]]))
    double = np.result_type(values, float)
    expected = getattr(scipy.ndimage, name)(values.astype(double), argument, **options)
    limits = {"_FEWEST_VALUES": 1, "_FEWEST_WEIGHTS": 1, "_MOST_GROWTH": np.inf}
    with mock.patch.multiple(banded, **limits, _TILE=max(1, values.size // 5), _PRODUCT=4096):
        for array in (values, da.from_array(values, case.chunks, name=False)):
            found = np.asarray(getattr(ga.ndimage, name)(array, argument, output=double, **options))
            assert_allclose(found, expected, rtol=0, atol=1e-9, strict=True)


@settings(max_examples=60)
@given(case=cases(DTYPES, ndims=[1, 2, 3]), data=st.data())
def test_gaussian(case, data):
    axes = data.draw(axes_of(case.ndim))
    sigma = data.draw(one_or_each(st.sampled_from([0, 0.1, 1, 2.5]), len(axes)))
    order = data.draw(one_or_each(st.integers(0, 2), len(axes)))
    agrees(case, data, "gaussian_filter", sigma, order=order, axes=axes)


@settings(max_examples=60)
@given(case=cases(DTYPES, ndims=[1, 2, 3, 4]), data=st.data())
def test_uniform(case, data):
    axes = data.draw(axes_of(case.ndim))
    sizes = [data.draw(st.sampled_from([1, 2, 3, 6, 11])) for _ in axes]
    origin = [data.draw(st.integers(-(n // 2), (n - 1) // 2)) for n in sizes]
    agrees(case, data, "uniform_filter", sizes, origin=origin, axes=axes)


@pytest.mark.parametrize(
    ("shape", "sigma"),
    [
        ((601, 599, 3), (4, 4, 0)),
        ((2, 300, 256), (0, 1, 20)),
        ((40, 50, 60), 1),
        ((22_000, 3), (100, 0)),
    ],
)
def test_single_precision_and_integers_rounded_once(calls, shape, sigma):
    pixels = Case(shape, (), "u1").values
    exact = scipy.ndimage.gaussian_filter(pixels, sigma, output="f8")
    found = ga.ndimage.gaussian_filter(pixels, sigma, output="f4")
    assert_allclose(found, exact.astype("f4"), rtol=0, atol=1e-3, strict=True)
    found = ga.ndimage.gaussian_filter(pixels, sigma)
    assert_array_equal(found, np.rint(exact).astype("u1"), strict=True)
    assert len(calls) == 2


def test_a_sum_of_terms(calls):
    values = Case((256, 300), (), "f8").values
    expected = scipy.ndimage.gaussian_laplace(values, 2)
    assert_allclose(ga.ndimage.gaussian_laplace(values, 2), expected, rtol=0, atol=1e-9)
    assert len(calls) == 2


def test_a_mean_that_ties_rounds_to_even(calls):
    pixels = Case((256, 300), (), "u1").values
    sums = scipy.ndimage.correlate(pixels, np.ones((6, 3)), output="i8")
    assert (sums % 18 == 9).any()
    found = ga.ndimage.uniform_filter(pixels, (6, 3))
    assert_array_equal(found, np.rint(sums / 18).astype("u1"), strict=True)
    assert calls


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_spreads_as_in_scipy(value):
    ones = np.ones((256, 300), "f4")
    spotted = ones.copy()
    spotted[100, 100] = value
    for values, options in [(spotted, {}), (ones, {"mode": "constant", "cval": value})]:
        expected = scipy.ndimage.gaussian_filter(values, 2, **options)
        assert_allclose(ga.ndimage.gaussian_filter(values, 2, **options), expected, rtol=1e-5)


def test_openblas_gets_no_more_callers_than_it_has_buffers(monkeypatch):
    values, count = Case((256, 256), (), "f4").values, 100
    expected = ga.ndimage.gaussian_filter(values, (2, 0))
    inside, crowds, matmul = [], [], np.matmul

    def slowly(*arguments, out):
        inside.append(None)
        crowds.append(len(inside))
        time.sleep(0.5)
        inside.pop()
        return matmul(*arguments, out=out)

    monkeypatch.setattr(np, "matmul", slowly)
    with ThreadPoolExecutor(count) as pool:
        for found in pool.map(ga.ndimage.gaussian_filter, [values] * count, [(2, 0)] * count):
            assert_array_equal(found, expected)
    assert 1 < max(crowds) < 64


def test_a_sum_that_overflows_stays_within_the_window():
    values = np.ones((256, 300), "f4")
    values[100:102, 100] = 3e38
    found = ga.ndimage.uniform_filter(values, 5)
    found[98:104, 98:103] = 1
    assert_array_equal(found, 1)
