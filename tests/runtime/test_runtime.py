"""Devices, streams and the memory budget."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import NoneType

import dask
import numpy as np
import pytest
import tifffile

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.runtime import memory
from gpuarrays.runtime.launch_lock import in_turn, waiting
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


def test_a_wrong_setting_is_named(sample):
    wrong = dask.config.set({"gpuarrays.block-size.cpu": "large"})
    with wrong, pytest.raises(ArgumentError, match=r"gpuarrays\.block-size\.cpu"):
        ga.open(sample, device="cpu")


@pytest.mark.gpu
def test_a_freed_block_is_not_reused_under_a_running_kernel(tmp_path):
    """CuPy's per-channel mean is slow, so it is still reading when its block is freed."""
    edge = 4096
    bands = np.repeat(np.uint8([1, 2, 3, 4]), edge)[:, None, None]
    tifffile.imwrite(
        tmp_path / "a.tif", np.broadcast_to(bands, (4 * edge, edge, 3)), tile=(256, 256)
    )
    slide = ga.open(tmp_path / "a.tif", device="cuda")

    def mean(n):
        return slide.read_region((0, n % 4 * edge), (edge, edge)).mean(axis=(0, 1))

    for threads in (1, 8):
        with ThreadPoolExecutor(threads) as pool:
            means = list(pool.map(mean, range(40)))
        assert [m.tolist() for m in means] == [[n % 4 + 1] * 3 for n in range(40)]


@pytest.mark.gpu
def test_a_filter_streams_through_a_small_budget(sample, peak_device_memory):
    budget = 100e6
    with dask.config.set({"gpuarrays.device-budget": budget}):
        level = ga.open(sample, device="cuda")[0]
        smooth = ga.ndimage.gaussian_filter(level, 4, axes=(0, 1), output="float32")
        mean = smooth.mean(dtype="f8").compute(num_workers=8)
    assert 0 < peak_device_memory() < budget < smooth.nbytes / 3
    assert float(mean) == pytest.approx(tifffile.imread(sample).mean(), abs=1e-3)


def test_one_thread_has_the_turn_except_while_it_waits():
    active, both_waiting = [], threading.Barrier(2, timeout=30)

    def work():
        active.append(None)
        time.sleep(0.001)
        assert len(active) == 1
        active.pop()

    def task(n):
        with in_turn():
            work()
            with waiting():
                both_waiting.wait()
                if n % 3 == 0:
                    raise KeyError
            work()

    with ThreadPoolExecutor(8) as pool:
        failures = [future.exception() for future in [pool.submit(task, n) for n in range(30)]]
    assert [type(failure) for failure in failures] == [KeyError, NoneType, NoneType] * 10


@pytest.mark.gpu
def test_threads_that_need_the_same_new_kernel_compile_it_once(sample, monkeypatch):
    import cupy

    level = ga.open(sample, device="cuda", chunks=1024)[0]
    word, compiled = f"v{uuid.uuid4().hex}", []
    compile_source = cupy.cuda.compiler._compile_using_nvrtc_no_warning

    def counting(source, *args, **kwargs):
        compiled.append(word in source)
        return compile_source(source, *args, **kwargs)

    monkeypatch.setattr(cupy.cuda.compiler, "_compile_using_nvrtc_no_warning", counting)
    kernel = cupy.ElementwiseKernel("uint8 x", f"uint8 {word}", f"{word} = x")
    level.map_blocks(lambda block: kernel(block), meta=level._meta).compute(num_workers=8)
    assert sum(compiled) == 1


@pytest.mark.parametrize("name", ga.errors.__all__)
def test_every_error_keeps_its_type_on_the_way_from_a_worker(name):
    from distributed.core import clean_exception, error_message

    error = getattr(ga.errors, name)("the reason")
    _, arrived, _ = clean_exception(error_message(error)["exception"].data)
    assert (type(arrived), str(arrived)) == (type(error), "the reason")
