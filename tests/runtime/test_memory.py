"""The device memory budget."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import dask
import numpy as np
import pytest
import tifffile

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.runtime import memory
from gpuarrays.runtime.memory import Ledger


def test_tasks_in_flight_keep_to_the_budget():
    ledger, lock, running, seen = Ledger(), threading.Lock(), [], []

    def task(size):
        with ledger.reserve(size, budget=100):
            with lock:
                running.append(size)
                seen.append(list(running))
            time.sleep(0.002)
            with lock:
                running.remove(size)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(task, [30, 30, 250, 60, 30] * 10))
    assert all(sum(sizes) <= 100 or sizes == [250] for sizes in seen)
    assert len(seen) == 50


def test_a_task_does_not_wait_for_itself():
    ledger, depths = Ledger(), []
    for _ in range(2):
        with ledger.reserve(80, budget=100), ledger.reserve(80, budget=100):
            depths.append(2)
    assert depths == [2, 2]


def test_a_task_that_waits_for_another_does_not_hold_it_up_for_ever(monkeypatch):
    monkeypatch.setattr(memory, "_PATIENCE_SECONDS", 0.3)
    ledger = Ledger()

    def other():
        with ledger.reserve(80, budget=100):
            return "done"

    with ThreadPoolExecutor(1) as pool, ledger.lingering():
        with ledger.reserve(80, budget=100):
            later = pool.submit(other)
            with pytest.raises(TimeoutError):
                later.result(0.7)
        assert later.result(30) == "done"


def test_a_task_that_has_blocks_in_hand_goes_first():
    ledger, order = Ledger(), []

    def task(size, first):
        with ledger.reserve(size, budget=100, first=first):
            order.append(size)

    with ThreadPoolExecutor(3) as pool, ledger.reserve(80, budget=100):
        for count, arguments in enumerate([(30, False), (95, True), (10, False)], 2):
            future = pool.submit(task, *arguments)
            while len(ledger.threads) < count and not future.done():
                time.sleep(0.001)
    assert (order[0], sorted(order)) == (95, [10, 30, 95])


def test_a_task_that_goes_first_does_not_block_what_a_running_one_waits_for(monkeypatch):
    monkeypatch.setattr(memory, "_PATIENCE_SECONDS", 0.1)
    ledger = Ledger()

    def task(size, first):
        with ledger.reserve(size, budget=100, first=first):
            return size

    with ThreadPoolExecutor(2) as pool, ledger.reserve(50, budget=100):
        large = pool.submit(task, 95, True)
        while len(ledger.threads) < 2:
            time.sleep(0.001)
        assert pool.submit(task, 10, False).result(20) == 10
        assert not large.done()
    assert large.result() == 95


def test_a_wrong_setting_is_named(sample):
    wrong = dask.config.set({"gpuarrays.block-size.cpu": "large"})
    with wrong, pytest.raises(ArgumentError, match=r"gpuarrays\.block-size\.cpu"):
        ga.open(sample, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("then", [lambda array: array, ga.to_numpy], ids=["device", "host"])
def test_a_filter_streams_through_a_small_budget(sample, peak_device_memory, then):
    budget = 100e6
    with dask.config.set({"gpuarrays.device-budget": budget}):
        level = ga.open(sample, device="cuda")[0]
        smooth = ga.ndimage.gaussian_filter(level, 4, axes=(0, 1), output="float32")
        mean = then(smooth).mean(dtype="f8").compute(num_workers=8)
    assert 0 < peak_device_memory() < budget < smooth.nbytes / 3
    assert float(mean) == pytest.approx(tifffile.imread(sample).mean(), abs=1e-3)


@pytest.mark.gpu
def test_a_users_function_keeps_to_the_budget_while_it_compiles(sample, peak_device_memory):
    import cupy

    root = cupy.ElementwiseKernel("float64 x", "float64 y", "y = sqrt(x)", f"new_{uuid4().hex}")
    with dask.config.set({"gpuarrays.device-budget": (budget := 100e6)}):
        level = ga.open(sample, device="cuda")[0]
        roots = level.map_blocks(lambda block: root(block + 1.0), meta=cupy.empty((0, 0, 0)))
        mean = roots.mean().compute(num_workers=16)
    assert 0 < peak_device_memory() < budget
    assert float(mean) == pytest.approx(np.sqrt(tifffile.imread(sample) + 1.0).mean())
