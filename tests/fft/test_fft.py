"""Transforms equal NumPy's on the whole array, however it is chunked."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import skimage.filters
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from tests.support.arrays import (
    MODES,
    Case,
    axes_of,
    blocks_of,
    cases,
    check,
    counting,
    forms,
    from_file,
)
from tests.support.backends import Backend

REAL = ["u1", "f4", "f8"]
norms = st.sampled_from([None, "ortho", "forward"])
block_sizes = st.sampled_from(["100 B", "800 B", "1 MB"])


def agrees(backend, folder, case, name, block_size, **options):
    values = case.values.real if name.startswith(("rfft", "ihfft")) else case.values
    expected = getattr(np.fft, name)(values, **options)
    near = 30 * np.finfo(expected.dtype).eps * abs(expected).max()
    for array in forms(backend, folder, values, case.chunks):
        with blocks_of(block_size):
            check(backend, getattr(ga.fft, name)(array, **options), expected, array, atol=near)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
@settings(max_examples=20)
@given(case=cases([*REAL, "c8", "c16"], [1, 2, 3], least=2), size=block_sizes, data=st.data())
def test_along_one_axis(device, tmp_path, name, case, size, data):
    axis, n = data.draw(st.integers(-1, case.ndim - 1)), data.draw(st.none() | st.integers(1, 20))
    agrees(device, tmp_path, case, name, size, n=n, axis=axis, norm=data.draw(norms))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fft2", "ifft2", "rfft2", "irfft2"])
@settings(max_examples=15)
@given(case=cases([*REAL, "c8"], least=2), size=block_sizes)
@example(case=Case((40, 40), 10, "f8"), size="800 B")
def test_along_the_last_two(device, tmp_path, name, case, size):
    agrees(device, tmp_path, case, name, size)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
@settings(max_examples=25)
@given(case=cases([*REAL, "c8"], [2, 3, 4], least=2), size=block_sizes, data=st.data())
def test_along_any_axes(device, tmp_path, name, case, size, data):
    options = {
        "axes": (axes := data.draw(st.none() | axes_of(case.ndim))),
        "norm": data.draw(norms),
    }
    if axes and data.draw(st.booleans()):
        options["s"] = [data.draw(st.sampled_from([1, 3, 4, 11])) for _ in axes]
    agrees(device, tmp_path, case, name, size, **options)


@pytest.mark.parametrize("name", ["fftshift", "ifftshift"])
@given(case=cases(["u1", "c8"]), data=st.data())
def test_shifts(device, tmp_path, name, case, data):
    axes = data.draw(st.none() | axes_of(case.ndim))
    expected = getattr(np.fft, name)(case.values, axes)
    for array in forms(device, tmp_path, case.values, case.chunks):
        check(device, getattr(ga.fft, name)(array, axes), expected, array)


def test_a_round_trip_computes_each_block_once_and_exchanges_twice(device):
    values = Case((64, 50), (), "f4").values
    array, calls = counting(da.from_array(device.xp.asarray(values), ((0, 8, 56), 50)))
    with blocks_of("4 kB"):
        back = ga.fft.irfft2(ga.fft.rfft2(array) * 2)
    check(device, back, 2 * values, array, atol=1e-3)
    assert len(calls) == 2
    exchanges = {key[0] for key in back.dask if "piece" in key[0]}
    assert len([name for name in exchanges if name.startswith("ifft")]) == 1


def test_many_slabs_exchange_in_two_rounds(device):
    values = Case((150, 160), (), "c8").values
    array = da.from_array(device.xp.asarray(values), (1, -1))
    with blocks_of("400 B"):
        spectrum = ga.fft.fft2(array)
    assert len(spectrum.dask) < 150 * 160 / 4
    check(device, spectrum, np.fft.fft2(values), array, atol=1)


def test_no_lines(device):
    array = da.from_array(device.xp.zeros((0, 8), "f4"), 4)
    check(device, ga.fft.rfft(array), np.fft.rfft(np.zeros((0, 8), "f4")), array)


def test_a_large_transform_keeps_its_blocks_small_and_its_tasks_few():
    with blocks_of("1 MiB"):
        spectrum = ga.fft.rfft2(da.ones((4096, 4096), dtype="f4", chunks=512))
    assert np.prod(spectrum.chunksize) * spectrum.itemsize <= 4 << 20
    assert len(spectrum.dask) < 1500


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["file", "blocks"])
def test_a_spectrum_twice_the_budget(tmp_path, peak_device_memory, route):
    import cupy

    values, budget = Case((4096, 4096), (), "u1").values, 32 << 20
    expected = abs(np.fft.rfft2(values.astype("f4"))).sum(axis=0, dtype=float)
    with dask.config.set({"gpuarrays.device-budget": budget}):
        level = from_file(Backend("cuda", cupy), tmp_path, values, 512)
        level = level if route == "file" else level.map_blocks(cupy.copy, meta=level._meta)
        spectrum = ga.fft.rfft2(level.astype("f4"))
        found = ga.to_numpy(abs(spectrum)).sum(axis=0, dtype=float).compute(num_workers=4)
    assert 0 < peak_device_memory() < budget < spectrum.nbytes / 2
    assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.gpu
def test_real_rows_are_not_copied_to_complex(peak_device_memory):
    import cupy

    rows = cupy.ones((2048, 1024), "f4")
    spectrum = ga.fft.rfft(rows)
    assert peak_device_memory() < rows.nbytes + 2.1 * spectrum.nbytes
    assert spectrum[:, 0].real.tolist() == [1024] * 2048


@pytest.mark.gpu
def test_threads_share_plans(monkeypatch):
    import cupy
    from cupy.cuda import cufft

    made, plan = [], cufft.Plan1d
    monkeypatch.setattr(cufft, "Plan1d", lambda *given: made.append(given) or plan(*given))
    values = Case((64, 123), (), "f8").values
    found = ga.fft.rfft(da.from_array(cupy.asarray(values), (4, -1))).compute(num_workers=8)
    assert_allclose(found.get(), np.fft.rfft(values), atol=1e-9)
    assert len(made) == 1


@settings(max_examples=60)
@given(case=cases([*REAL, "c8"]), mode=st.sampled_from(["full", "same", "valid"]), data=st.data())
def test_fftconvolve(device, tmp_path, case, mode, data):
    axes = data.draw(st.none() | axes_of(case.ndim))
    shape = [
        data.draw(st.sampled_from([1, 2, 5, 14] if axes is None or axis in axes else [1, length]))
        for axis, length in enumerate(case.shape)
    ]
    kernel = Case(shape, (), data.draw(st.sampled_from(["f4", "f8", "c8"])), 1).values
    inexact = case.values.astype(float) if case.dtype == "u1" else case.values
    try:
        expected = scipy.signal.fftconvolve(inexact, kernel, mode, axes)
    except ValueError:
        with pytest.raises(ArgumentError, match="valid"):
            ga.fft.fftconvolve(case.values, kernel, mode, axes)
        return
    for array in forms(device, tmp_path, case.values, case.chunks):
        found = ga.fft.fftconvolve(array, device.xp.asarray(kernel), mode, axes)
        check(device, found, expected, array, atol=1e-5 * max(1e4, abs(expected).max()))


@given(case=cases(REAL), mode=st.sampled_from(MODES), data=st.data())
def test_bandpass(device, tmp_path, case, mode, data):
    low, high = data.draw(st.sampled_from([(0, 2), (0.6, 1.5), (1, 5)]))
    options = {"mode": mode, "cval": 2.5, "axes": data.draw(axes_of(case.ndim))}
    fine, coarse = (
        scipy.ndimage.gaussian_filter(case.values, sigma, output=float, **options)
        for sigma in (low, high)
    )
    expected = (fine - coarse).astype("f4" if case.dtype == "f4" else "f8")
    for array in forms(device, tmp_path, case.values, case.chunks):
        found = ga.fft.bandpass(array, low, high, **options)
        check(device, found, expected, array, atol=1e4 * np.finfo(expected.dtype).eps)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_nan_and_infinity_go_only_where_the_kernel_reaches(device, tmp_path, mode, dtype):
    values, kernel = Case((40, 37, 2), (), dtype).values, Case((5, 4, 1), (), "f4", 1).values
    kernel[0, :2] = 0
    values[15, 16, 0], values[0, 30, 1], values[33, 3, 1] = np.nan, np.inf, -np.inf
    bad = ~np.isfinite(values)
    expected = scipy.signal.convolve(np.where(bad, 0, values), kernel, mode, "direct")
    expected[scipy.signal.convolve(1 * bad, 1 * (kernel != 0), mode, "direct") > 0] = np.nan
    for chunks in ((16, 16, 1), (40, 9, 2)):
        for array in forms(device, tmp_path, values, chunks):
            check(device, ga.fft.fftconvolve(array, kernel, mode, (0, 1)), expected, array, atol=1)


@pytest.mark.parametrize(("dtype", "weights"), [("f4", "f4"), ("f4", "f8"), ("f8", "f8")])
def test_no_data_values_go_only_where_the_kernel_reaches(device, dtype, weights):
    values = np.random.default_rng(0).random((60, 70)).astype(dtype)
    values[10, 12], values[30:45, 40:50], values[50, 5] = np.finfo(dtype).min, -1e30, -(2**31)
    kernel = np.full((5, 7), 1 / 35, weights)
    expected = scipy.signal.convolve(values.astype(float), kernel, "same", "direct")
    for chunks in (70, 16):
        array = da.from_array(device.xp.asarray(values), chunks)
        assert_allclose(device.host(ga.fft.fftconvolve(array, kernel, "same")), expected, rtol=1e-4)


@pytest.mark.parametrize(("mode", "cval"), [("wrap", 0), ("reflect", 0), ("constant", np.nan)])
def test_a_nan_under_a_bandpass(device, tmp_path, mode, cval):
    values = Case((60, 50), (), "f8").values
    values[2, 30] = np.nan
    fine, coarse = (scipy.ndimage.gaussian_filter(values, s, mode=mode, cval=cval) for s in (1, 2))
    for array in forms(device, tmp_path, values, (16, 20)):
        found = ga.fft.bandpass(array, 1, 2, mode=mode, cval=cval)
        check(device, found, fine - coarse, array, atol=1e-9)


def test_a_bank_of_kernels(device):
    values, bank = Case((20, 20, 1), (), "f8").values, Case((3, 4, 5), (), "f8").values
    array = da.from_array(device.xp.asarray(values), 8)
    for mode in ("full", "same", "valid"):
        expected = scipy.signal.fftconvolve(values, bank, mode, (0, 1))
        check(device, ga.fft.fftconvolve(array, bank, mode, (0, 1)), expected, array, atol=1e-6)


def test_a_wide_bandpass_makes_a_small_graph(sample):
    level = ga.open(sample)[0]
    assert len(pickle.dumps(ga.fft.bandpass(level, 2, 100, axes=(0, 1)))) < 50_000
    with pytest.raises(ArgumentError, match="has channels"):
        ga.fft.bandpass(level, 2, 100)


def test_bandpass_is_scikit_images_difference_of_gaussians():
    values = Case((30, 40), (), "f8").values
    expected = skimage.filters.difference_of_gaussians(values, (1, 2))
    assert_allclose(ga.fft.bandpass(values, (1, 2), mode="nearest"), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fft2", {"axes": (0, 5)}),
        ("fft2", {"s": (4,)}),
        ("fft2", {"s": (0, 4)}),
        ("fftn", {"s": (4.5, 4)}),
        ("fftn", {"s": 4}),
        ("ifft", {"norm": "unit"}),
        ("rfft", {"n": -1}),
        ("rfft", {"axis": (0, 1)}),
        ("fftshift", {"axes": 2}),
        ("fftconvolve", {"in2": np.ones(3)}),
        ("fftconvolve", {"in2": np.ones((3, 3)), "mode": "wrap"}),
        ("fftconvolve", {"in2": np.ones((3, 3)), "axes": 0}),
        ("bandpass", {"low_sigma": 3, "high_sigma": 2}),
        ("bandpass", {"low_sigma": -1}),
    ],
    ids=lambda value: value if isinstance(value, str) else list(value)[-1],
)
def test_wrong_arguments_raise_when_the_graph_is_built(name, options):
    with pytest.raises(ArgumentError):
        getattr(ga.fft, name)(da.zeros((4, 4)), **options)


def test_a_real_transform_refuses_complex_values():
    with pytest.raises(ArgumentError, match="complex"):
        ga.fft.rfft2(da.zeros((4, 4), dtype=complex))
