"""Phase correlation gives scikit-image's shift, error and phase, however the images are chunked."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from skimage.registration import phase_cross_correlation

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, GPUArraysWarning
from tests.support.arrays import Case, blocks_of, cases, forms, from_file
from tests.support.backends import Backend


def register(reference, moving, **options):
    found = ga.fft.phase_cross_correlation(reference, moving, **options)
    is_lazy = isinstance(reference, da.Array) or isinstance(moving, da.Array)
    assert [isinstance(each, da.Array) for each in found] == [is_lazy] * 3
    values = dask.compute(*found)
    assert [(each.shape, each.dtype) for each in values] == [(v.shape, v.dtype) for v in found]
    return values


def assert_same(found, expected):
    near = 3e-3 if expected[0].dtype == "f4" else 1e-7  # An error near 0 is a square root.
    for value, true, tolerance in zip(found, expected, (1e-5, near, near), strict=True):
        assert_allclose(value, true, atol=tolerance, strict=True)


def moved(values, shift):
    """Round and round, with a little noise."""
    result = np.fft.ifftn(scipy.ndimage.fourier_shift(np.fft.fftn(values), shift))
    result += np.random.default_rng(1).normal(0, 5, values.shape)
    if values.dtype.kind == "c":
        return (result * np.exp(0.7j)).astype(values.dtype)
    return result.real.clip(0, 255).astype(values.dtype)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    case=cases(["u1", "f4", "f8", "c8"], [1, 2, 3], least=5),
    size=st.sampled_from(["500 B", "3 kB", "1 MB"]),
    factor=st.sampled_from([1, 2, 2.5, 7, 20]),
    normalization=st.sampled_from(["phase", None]),
)
def test_scikit_images_values(device, tmp_path, case, size, factor, normalization):
    reference = case.values
    moving = moved(reference, np.random.default_rng(case.seed).uniform(-9, 9, case.ndim))
    options = {"upsample_factor": factor, "normalization": normalization}
    expected = phase_cross_correlation(reference, moving, **options)
    pairs = (forms(device, tmp_path, each, case.chunks) for each in (reference, moving))
    for pair in zip(*pairs, strict=True):
        with blocks_of(size):
            assert_same(register(*pair, **options), expected)


@pytest.mark.parametrize("dtypes", [("u1", "f4"), ("f2", "f2"), ("?", "?"), ("f4", "c8")])
def test_images_of_different_kinds(device, dtypes):
    values = Case((1, 21, 30), (), "u1").values // 128
    reference, moving = values.astype(dtypes[0]), np.roll(values, (4, -9), (1, 2)).astype(dtypes[1])
    expected = phase_cross_correlation(reference, moving, upsample_factor=4)
    assert expected[0].tolist() == [0, -4, 9]
    lazy = da.from_array(device.xp.asarray(moving), (1, (0, 8, 13), 7))
    assert_same(register(reference, lazy, upsample_factor=4), expected)
    assert register(lazy, reference)[0].tolist() == [0, 4, -9]


@pytest.mark.parametrize("space", ["real", "Fourier"])
@pytest.mark.parametrize("factor", [1, 10])
@pytest.mark.parametrize("offset", [(25, 3), (-22, 26), (0, -28), (2, -9, 8)])
def test_disambiguating(device, offset, factor, space):
    shape = (40, 48) if len(offset) == 2 else (12, 16, 14)
    scene = np.random.default_rng(0).normal(100, 20, [3 * n for n in shape]).astype("f4")
    middle = tuple(slice(n, 2 * n) for n in shape)
    true = np.add(offset, 0.3 * (factor > 1))
    images = scene[middle], scipy.ndimage.shift(scene, -true)[middle]
    images = images if space == "real" else [*map(np.fft.fftn, images)]
    options = {"upsample_factor": factor, "space": space, "disambiguate": True}
    expected = phase_cross_correlation(*images, **options)
    assert_allclose(expected[0], true, atol=0.25)
    eager = [*map(device.xp.asarray, images)]
    assert_same(register(*eager, **options), expected)
    with blocks_of("8 kB"):
        assert_same(register(*(da.from_array(x, 15) for x in eager), **options), expected)


def test_of_overlaps_that_match_equally_the_largest_is_chosen(device):
    values = device.xp.asarray(Case((20, 30), (), "f4").values)
    with blocks_of("200 B"):
        rolled = device.xp.roll(values, (3, -4), (0, 1))
        assert register(values, rolled, disambiguate=True)[0].tolist() == [-3, 4]


def test_flat_overlaps_are_passed_over(device):
    reference, moving = np.full((2, 40, 40), 7, "f4")
    reference[30:35, 4:9] = moving[2:7, 8:13] = Case((5, 5), (), "f4").values
    found = register(*map(device.xp.asarray, (reference, moving)), disambiguate=True)
    assert found[0].tolist() == [28, -4]
    with pytest.warns(GPUArraysWarning, match="ambiguous"):
        register(*device.xp.ones((2, 8, 8)), disambiguate=True)


def test_the_first_of_equal_peaks_wins(device):
    ones = da.from_array(device.xp.ones((16, 16)), 4)
    with blocks_of("512 B"):
        assert register(ones, ones)[0].tolist() == [0, 0]


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "NaN"), (0, "is 0")])
def test_images_that_cannot_be_aligned(device, value, message):
    spoilt = device.xp.zeros((8, 8))
    spoilt[5, 6] = value
    for moving in (spoilt, da.from_array(spoilt, 4)):
        with pytest.raises(ArgumentError, match=message):
            register(device.xp.eye(8), moving, upsample_factor=3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("factor", [1, 3])
def test_an_overflow_gives_no_shift(device, factor):
    image = device.xp.eye(8, dtype="f4") * 1e20
    with pytest.raises(ArgumentError, match="overflows float32"):
        register(image, da.from_array(image, 4), upsample_factor=factor)


@pytest.mark.parametrize(
    "options",
    [
        {"moving_image": np.ones((4, 5))},
        {"reference_mask": np.ones((4, 4), bool)},
        {"moving_mask": np.ones((4, 4), bool)},
        {"space": "time"},
        {"normalization": "unit"},
        {"upsample_factor": 0},
        {"upsample_factor": 1e5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_wrong_arguments_raise_when_the_graph_is_built(options):
    with pytest.raises(ArgumentError):
        ga.fft.phase_cross_correlation(da.ones((4, 4)), **{"moving_image": np.eye(4)} | options)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("route", ["file", "blocks"])
def test_spectra_larger_than_the_budget(tmp_path, peak_device_memory, route):
    import cupy

    scene, budget = Case((1100, 2400), (), "u1").values, 16 << 20
    with dask.config.set({"gpuarrays.device-budget": budget}):
        level = from_file(Backend("cuda", cupy), tmp_path, scene, 128).astype("f4")
        level = level if route == "file" else level.map_blocks(cupy.copy, meta=level._meta)
        images = level[:1024, :1536], level[40:1064, 800:2336]
        found = ga.fft.phase_cross_correlation(*images, upsample_factor=4, disambiguate=True)
        assert found[0].compute(num_workers=16).tolist() == [40, 800]
    assert 0 < peak_device_memory() < budget
