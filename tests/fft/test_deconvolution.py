"""Richardson-Lucy gives scikit-image's values, in whatever blocks and rounds it runs."""

import math
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from skimage.restoration import richardson_lucy

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, DeviceMemoryError, GPUArraysWarning
from gpuarrays.fft import deconvolution
from gpuarrays.fft.rounds import plan_rounds
from tests.support.arrays import Case, blocks_of, cases, check, counting, forms, from_file, tasks_in
from tests.support.backends import Backend


def positive(*shape, dtype="f8"):
    return np.random.default_rng(sum(shape)).uniform(0.1, 1, shape).astype(dtype)


def rounds_in(array):
    return sum(name.startswith("round-") for name in array.dask.layers)


@settings(max_examples=40)
@given(
    case=cases(["u1", "u2", "f4", "f8"], [1, 2, 3, 4]),
    size=st.sampled_from(["600 B", "2 kB", "1 MB"]),
    num_iter=st.integers(0, 5),
    data=st.data(),
)
def test_scikit_images_values(device, tmp_path, case, size, num_iter, data):
    lengths = [data.draw(st.sampled_from([1, 2, 3, 4, 7])) for _ in case.shape]
    if case.ndim == 4:
        lengths[data.draw(st.integers(0, 3))] = 1
    values, psf = abs(case.values), positive(*lengths)
    expected = richardson_lucy(values, psf, num_iter, clip=False)
    near = 300 * np.finfo(expected.dtype).eps * expected.max()
    for array in forms(device, tmp_path, values, case.chunks):
        with blocks_of(size):
            found = ga.fft.richardson_lucy(array, device.xp.asarray(psf), num_iter, clip=False)
            check(device, found, expected, array, atol=near)


@pytest.mark.parametrize("options", [{}, {"filter_epsilon": 0.4}, {"clip": False}])
@pytest.mark.parametrize(("size", "is_streamed"), [("6 kB", False), ("30 kB", True)])
def test_rounds_change_no_value(device, tmp_path, options, size, is_streamed):
    values, psf = positive(90, 100), positive(5, 4) / 11
    expected = richardson_lucy(values, psf, 7, **options)
    assert expected.max() == 1 or options == {"clip": False}
    for array in forms(device, tmp_path, values, (7, 100)):
        with blocks_of(size):
            found = ga.fft.richardson_lucy(array, psf, 7, **options)
            check(device, found, expected, array, atol=1e-9)
        if isinstance(found, da.Array):
            assert found.npartitions > 1
            assert (rounds_in(found) <= 1) == is_streamed


def test_a_short_job_on_a_file_is_one_task_a_block(device, tmp_path):
    values, psf = positive(128, 128, dtype="f4"), positive(3, 3)
    with blocks_of("8 kB"):
        found = ga.fft.richardson_lucy(from_file(device, tmp_path, values, 32), psf, 2)
    assert tasks_in(found) == found.npartitions > 1
    expected = richardson_lucy(values, psf, 2)[50:70, 3]
    check(device, found[50:70, 3], expected, found, atol=1e-5)


def test_an_image_that_waits_on_the_host_is_computed_once(monkeypatch):
    monkeypatch.setattr(deconvolution, "planned_device", lambda _: "cuda")
    monkeypatch.setattr(deconvolution, "to_device", lambda block, _: block)
    values, psf = positive(20, 30, 40), positive(3, 3, 3)
    array, calls = counting(da.from_array(values, (1, -1, -1)))
    with blocks_of("24 kB"):
        found = ga.fft.richardson_lucy(array, psf, 9, clip=False)
    assert rounds_in(found) > 1
    assert_allclose(ga.to_numpy(found), richardson_lucy(values, psf, 9, clip=False), atol=1e-9)
    assert len(calls) == 20


def test_an_empty_background_stays_empty(device):
    values, psf = np.zeros((60, 70), "f4"), positive(7, 7)
    values[20:30, 25:40] = 4000 * positive(10, 15)
    expected = richardson_lucy(values.astype(float), psf, clip=False).astype("f4")
    found = ga.fft.richardson_lucy(device.xp.asarray(values), psf, clip=False)
    check(device, found, expected, values, atol=1e-4 * expected.max())


@pytest.mark.parametrize("psf", [(15, 15), (31, 15, 15), (1, 65, 65)])
def test_work_and_tasks_grow_as_the_job_does(psf):
    def per_value_and_iteration(edge, iterations):
        shape, reach, room = (edge,) * len(psf), tuple(k - 1 for k in psf), 1 << 25
        plan = plan_rounds(shape, reach, iterations, room, 2)
        assert sum(plan.iterations) == iterations
        assert plan.window_size <= room
        tasks = len(plan.iterations) * math.prod(-(-edge // n) for n in plan.block)
        return np.divide([plan.values_per_pass, tasks * room / iterations], math.prod(shape))

    for edge in (20_000, 200_000) if len(psf) == 2 else (1000, 4000):
        for iterations in (1, 50, 1000):
            assert (per_value_and_iteration(edge, iterations) < 4).all()


def test_counts_are_not_clipped_in_silence(device):
    counts, psf = device.xp.asarray(Case((9, 9), (), "u2").values), np.ones((3, 3))
    with pytest.warns(GPUArraysWarning, match="clip=False") as caught:
        lazy = ga.fft.richardson_lucy(da.from_array(counts), psf, 2)
    assert caught[0].filename == __file__
    assert (device.host(lazy) == 1).all()
    with pytest.warns(GPUArraysWarning, match="clip=False"):
        ga.fft.richardson_lucy(da.from_array(counts).astype("f4"), psf, 2).compute()
    with warnings.catch_warnings(action="error"):
        ga.fft.richardson_lucy(counts / 65535, psf, 2)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_values_that_are_not_finite_are_refused(device, value):
    values = device.xp.ones((9, 9))
    values[3, 4] = value
    with pytest.raises(ArgumentError, match="NaN or infinity"):
        ga.fft.richardson_lucy(values, np.ones((3, 3)))


@pytest.mark.parametrize(
    "options",
    [
        {"psf": np.ones(3)},
        {"psf": np.ones((0, 3))},
        {"psf": np.full((3, 3), np.nan)},
        {"psf": np.ones((3, 3), complex)},
        {"image": da.ones((4, 4), dtype=complex)},
        {"image": da.ones((4,) * 4), "psf": np.ones((2,) * 4)},
        {"num_iter": -1},
        {"num_iter": 2.5},
        {"filter_epsilon": "small"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_wrong_arguments_raise_when_the_graph_is_built(options):
    with pytest.raises(ArgumentError):
        ga.fft.richardson_lucy(**{"image": da.ones((4, 4)), "psf": np.ones((3, 3))} | options)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("route", ["file", "blocks"])
def test_a_volume_larger_than_the_budget(tmp_path, peak_device_memory, route):
    import cupy

    values, psf, budget = Case((96, 320, 320), (), "u1").values, positive(5, 5, 5), 32 << 20
    with dask.config.set({"gpuarrays.device-budget": budget}):
        level = from_file(Backend("cuda", cupy), tmp_path, values, (1, 320, 320)).astype("f4")
        level = level if route == "file" else level.map_blocks(cupy.copy, meta=level._meta)
        lazy = ga.fft.richardson_lucy(level, psf, 5, clip=False)
        found = ga.to_numpy(lazy).compute(num_workers=16)
    assert rounds_in(lazy) > 1
    assert 0 < peak_device_memory() < budget < found.nbytes
    assert_allclose(found, richardson_lucy(values.astype("f4"), psf, 5, clip=False), atol=0.05)


@pytest.mark.gpu
def test_a_psf_too_large_for_the_budget():
    import cupy

    budget = dask.config.set({"gpuarrays.device-budget": "4 MB"})
    with budget, pytest.raises(DeviceMemoryError, match="Crop the psf"):
        ga.fft.richardson_lucy(cupy.ones((60, 60, 60), "f4"), np.ones((41, 41, 41)))
