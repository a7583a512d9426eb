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
from tests.support.arrays import axes_of, cases, forms, one_or_each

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
