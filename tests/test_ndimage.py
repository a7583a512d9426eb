"""Filters equal SciPy on the whole array, however it is chunked."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import tifffile
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.ndimage import correlate
from tests import files

MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap", "grid-mirror"]


def pair(values):
    return values | st.tuples(values, values)


@settings(max_examples=80)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    chunks=st.tuples(st.integers(4, 20), st.integers(4, 20)),
    dtype=st.sampled_from(["u1", "i2", "f4", "f8"]),
    sigma=pair(st.sampled_from([0, 0.1, 1, 2.5, 15])),
    options=st.fixed_dictionaries(
        {"mode": pair(st.sampled_from(MODES)), "cval": st.sampled_from([0, -7.5])},
        optional={"order": pair(st.integers(0, 2)), "radius": st.integers(0, 5)},
    ),
)
@example(shape=(21, 31), chunks=(10, 10), dtype="u1", sigma=1, options={"mode": "wrap"})
def test_files_arrays_and_blocks_all_equal_scipy(
    device, tmp_path, shape, chunks, dtype, sigma, options
):
    pixels = files.picture(*shape, 1).astype(dtype)
    tifffile.imwrite(path := files.fresh(tmp_path), pixels, tile=(16, 16))
    expected = scipy.ndimage.gaussian_filter(pixels, sigma, output="f8", **options)
    eager = device.xp.asarray(pixels)
    for array in (device.open(path, chunks=chunks)[0], da.from_array(eager, chunks), eager):
        found = ga.ndimage.gaussian_filter(array, sigma, output="f8", **options)
        assert type(found) is type(array)
        assert getattr(found, "chunks", None) == getattr(array, "chunks", None)
        assert_allclose(device.host(found), expected, atol=1e-9 * max(1, abs(expected).max()))
    assert_array_equal(device.host(eager), pixels)


@settings(max_examples=150)
@given(
    shape=st.lists(st.integers(1, 30), min_size=1, max_size=3),
    axis=st.integers(0, 2),
    radius=st.sampled_from([0, 1, 4, 9, 70]),
    mode=st.sampled_from(correlate.MODES),
    dtype=st.sampled_from(["f4", "f8", "c16"]),
)
def test_the_correlation_kernel_equals_scipy(kernels, shape, axis, radius, mode, dtype):
    rng = np.random.default_rng(0)
    real, imaginary = rng.normal(size=(2, *shape))
    values = (real + 1j * imaginary if dtype == "c16" else real).astype(dtype)
    arguments = (rng.normal(size=2 * radius + 1), axis % len(shape))
    found = correlate.correlate1d(kernels.xp.asarray(values), *arguments, mode=mode, cval=2.5)
    expected = scipy.ndimage.correlate1d(values, *arguments, mode=mode, cval=2.5)
    assert_allclose(kernels.host(found), expected, atol=1e3 * np.finfo(dtype).eps, strict=True)


def test_a_chain_on_a_file_is_one_task_for_each_block(device, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")

    def twice(module, array):
        once = module.gaussian_filter(array, 4, axes=(0, 1), output="float32")
        return module.gaussian_filter(once, 2, axes=(-2,), mode="wrap")

    level, expected = device.open(path, chunks=64)[0], twice(scipy.ndimage, pixels)
    assert len(twice(ga.ndimage, level).dask) == level.npartitions
    for array in (level, level.persist(), level.rechunk(50), level + 0):
        found = twice(ga.ndimage, array)
        assert found.dtype == np.float32
        assert_allclose(device.host(found), expected, atol=1e-3)
        assert_allclose(
            device.host(found[60:70, 120:140, 1]), expected[60:70, 120:140, 1], atol=1e-3
        )


def test_an_array_changed_in_place_is_not_taken_for_its_file(device, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    level = device.open(path, chunks=64)[0]
    level[50:90] = pixels[50:90] = 0
    found = ga.ndimage.gaussian_filter(level, 2, output="f8")
    assert_allclose(device.host(found), scipy.ndimage.gaussian_filter(pixels, 2, output="f8"))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4"])
def test_integers_are_rounded_once(device, dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (90, 80)).astype(dtype)
    found = device.host(ga.ndimage.gaussian_filter(da.from_array(device.xp.asarray(pixels), 32), 2))
    expected = np.rint(scipy.ndimage.gaussian_filter(pixels, 2, output="f8")).astype(dtype)
    assert_array_equal(found, expected, strict=True)
    assert abs(found.mean() - pixels.mean()) < 0.1


def test_integers_saturate(device):
    step = device.xp.asarray([[1e30] * 9 + [-1e30] * 9])
    for dtype in ("u1", "i8"):
        found = device.host(ga.ndimage.gaussian_filter(step, 1, output=dtype))
        assert found[0, -1] == np.iinfo(dtype).min
        assert found[0, 0] == pytest.approx(np.iinfo(dtype).max)


def test_complex_values_and_empty_blocks(device):
    values = np.random.default_rng(0).normal(size=(12, 9, 2)).view(complex)[..., 0]
    array = da.from_array(device.xp.asarray(values), ((0, 5, 0, 7), (9, 0)))
    found = ga.ndimage.gaussian_filter(array, 1)
    assert_allclose(device.host(found), scipy.ndimage.gaussian_filter(values, 1))


@pytest.mark.parametrize(
    "options",
    [
        {"sigma": -1},
        {"sigma": float("nan")},
        {"sigma": (1, 2, 3)},
        {"order": -1},
        {"radius": 1.5},
        {"mode": "periodic"},
        {"axes": (0, 2)},
        {"axes": (0, 0)},
        {"output": np.zeros((4, 4))},
        {"output": "text"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_wrong_arguments_raise_when_the_graph_is_built(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        ga.ndimage.gaussian_filter(da.zeros((4, 4)), **{"sigma": 1} | options)


def test_a_slide_is_not_an_array(sample):
    with pytest.raises(ArgumentError, match=r"slide\[0\]"):
        ga.ndimage.gaussian_filter(ga.open(sample), 1)
