"""Workers keep to their device budget."""

import gc
import itertools
import sys
import threading
import time

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import DeviceMemoryError
from tests.support import clusters
from tests.support.clusters import limit_gpu

BUDGET = 40_000_000
SHAPE, CHUNKS = (6000, 6000), (600, 1000)
"""72 MB, in blocks of 1.2 MB."""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return clusters.Store.write(tmp_path_factory.mktemp("store") / "a.zarr", SHAPE)


@pytest.fixture(scope="module", params=clusters.GPUS)
def worker(request, tmp_path_factory):
    """One that spills to disk beyond 50 MB on the host."""
    env = clusters.environment(request.param, tmp_path_factory.mktemp("worker"))
    env["DASK_DISTRIBUTED__WORKER__MEMORY__TARGET"] = str(50e6 / 8e9)
    with (
        clusters.scheduler() as client,
        clusters.dask_workers(client, env, "--nthreads=4", "--memory-limit=8e9"),
    ):
        client.wait_for_workers(1, 120)
        yield request.param, client


@pytest.fixture
def client(worker):
    _, client = worker
    with dask.config.set({"scheduler": client, "gpuarrays.device-budget": BUDGET}):
        yield client
    ask(client, limit_gpu, 0)


def ask(client, function, *arguments):
    (answer,) = client.run(function, *arguments).values()
    return answer


def places(dask_worker):
    data = dask_worker.data
    return {"device": data.device_bytes, "host": len(data.memory), "disk": len(data.disk)}


@pytest.mark.slow
def test_a_level_larger_than_the_gpu_is_persisted_and_used(client, store):
    level = ga.open(store.path, chunks=CHUNKS)[0]
    ask(client, limit_gpu, BUDGET)  # Going over the budget would now be an error.
    kept = level.persist()
    assert int(kept.max().compute()) == store.values.max()
    found = ask(client, places)
    assert 0 < found["device"] <= BUDGET < level.nbytes
    assert found["host"]
    assert ask(client, lambda dask_worker: len(dask_worker.data)) >= level.npartitions

    shifted = ga.map_overlap(lambda b: np.roll(b, 1, 0), kept, (1, 0), "wrap", dtype="u2")
    assert_array_equal(ga.to_numpy(shifted).compute(), np.roll(store.values, 1, 0))
    assert ask(client, places)["disk"]
    kinds = client.map(lambda block: type(block).__module__, client.futures_of(kept))
    assert set(client.gather(kinds)) == {"cupy"}

    del kept, shifted, kinds
    clusters.until(lambda: not any(ask(client, places).values()))


def test_a_block_counts_until_the_steps_that_are_fused_onto_its_read_end(client, store):
    def slowly(block):
        time.sleep(0.3)
        return np.full((1, 1), sys.modules["cupy"].get_default_memory_pool().used_bytes())

    level = ga.open(store.path, chunks=3000)[0]
    used = level.map_blocks(slowly, chunks=(1, 1), meta=np.empty((0, 0), int)).compute()
    assert level.nbytes / 4 <= used.max() <= BUDGET


@pytest.mark.slow
def test_spilled_blocks_are_sent_without_visiting_the_gpu(client, store):
    kept = ga.open(store.path, chunks=CHUNKS)[0].persist()
    futures = sorted(client.futures_of(kept), key=lambda future: future.key)
    client.gather(client.map(len, futures))
    ask(client, limit_gpu, BUDGET)
    blocks = [ga.to_numpy(block) for block in client.gather(futures)]
    assert_array_equal(np.block([blocks[n : n + 6] for n in range(0, 60, 6)]), store.values)


def test_results_of_any_form_come_back_from_the_host_as_they_were(client, store):
    ga.open(store.path)
    values = store.values[:900, :1200].reshape(30, 90, 400)

    def forms(xp_values):
        turned = [xp_values.transpose(order) for order in itertools.permutations(range(3))]
        odd = (xp_values[::-2, 1:, ::3], xp_values[:0], xp_values[1:2, 0, 0].reshape(()))
        return {"turned": turned, (1, 2): odd, "host": np.arange(3), "mask": xp_values > 9}

    def describe(value):
        if isinstance(value, np.ndarray) or hasattr(value, "__cuda_array_interface__"):
            return type(value).__module__, value.dtype, value.shape, ga.to_numpy(value).tobytes()
        return type(value), [*map(describe, value.values() if isinstance(value, dict) else value)]

    def spill(dask_worker):
        dask_worker.data.spill_while(lambda: True)
        dask_worker.data.evict()
        return dask_worker.data.device_bytes

    result = client.submit(lambda v: forms(sys.modules["cupy"].asarray(v)), client.scatter(values))
    before = client.submit(describe, result, pure=False).result()
    assert ask(client, places)["device"] < 2 * values.nbytes  # The views share their memory.
    assert ask(client, spill) == 0
    assert client.submit(describe, result, pure=False).result() == before
    for found, expected in zip(result.result()["turned"], forms(values)["turned"], strict=True):
        assert_array_equal(ga.to_numpy(found), expected)


@pytest.mark.parametrize("needs", ["reading", "restoring", "computing"])
def test_a_gpu_that_is_full_of_views_is_emptied_for_any_task(client, store, needs):
    """As when another program has taken most of it."""

    def views(n):
        return sys.modules["cupy"].asarray(np.full((1000, 4000), n, "u2"))[::-1, 1:]

    def spill(dask_worker):
        dask_worker.data.spill_while(lambda: True)

    with dask.config.set({"gpuarrays.device-budget": 10 * BUDGET}):
        part = ga.open(store.path, chunks=2400)[0][:2400, :2400]
        jobs = {
            "reading": lambda: client.compute(ga.to_numpy(part)),
            "restoring": lambda: client.submit(ga.to_numpy, spilled),
            "computing": lambda: client.submit(
                lambda v: sys.modules["cupy"].asarray(v).get(), sent
            ),
        }
        (spilled,) = client.futures_of(part.persist()) if needs == "restoring" else [None]
        sent = client.scatter(store.values[:2400, :2400], hash=False)
        clusters.until((spilled or sent).done)
        client.run(spill)
        ask(client, limit_gpu, BUDGET)
        held = client.map(views, range(4), pure=False)
        clusters.until(lambda: all(view.done() for view in held))
        assert_array_equal(jobs[needs]().result(), store.values[:2400, :2400])
    assert ask(client, places)["device"] < 4 * 8e6
    for n, view in enumerate(client.gather(held)):
        assert_array_equal(ga.to_numpy(view), np.full((1000, 3999), n))


def test_a_result_that_contains_itself_is_left_to_pickle(client, store):
    def loop():
        value = {"block": sys.modules["cupy"].asarray(np.arange(3))}
        value["self"] = value
        return value

    ga.open(store.path)
    assert client.submit(len, client.submit(loop)).result(60) == 2


def test_a_block_that_can_never_fit_is_an_error(client, store):
    whole = ga.open(store.path, chunks=-1)[0]
    sizes = r"68\.66 MiB cannot fit the device budget of 38\.15 MiB.*gpuarrays\.device-budget"
    with pytest.raises(DeviceMemoryError, match=rf"^worker .*{sizes}"):
        whole.max().compute()
    with dask.config.set({"gpuarrays.device-budget": 2 * BUDGET}):
        ga.open(store.path)
        ask(client, limit_gpu, BUDGET)
        with pytest.raises(
            DeviceMemoryError, match=r"allocating [\d,]+ bytes.*76\.29 MiB.*chunks="
        ):
            whole.max().compute()
    with pytest.raises(DeviceMemoryError, match="allocating"):
        client.submit(lambda: sys.modules["cupy"].empty(2 * BUDGET, "u1")).result()
    kept = ga.open(store.path, chunks=CHUNKS)[0].persist()
    with pytest.raises(DeviceMemoryError, match="to_numpy"):
        kept.compute()
    assert int(kept.max().compute()) == store.values.max()


def test_a_failed_task_holds_no_memory(client, store):
    def stray(dask_worker):
        import cupy

        return cupy.get_default_memory_pool().used_bytes() - dask_worker.data.device_bytes

    def fail():
        block = sys.modules["cupy"].empty(1 << 20, "u1")
        return len(block) // 0

    kept = ga.open(store.path, chunks=CHUNKS)[0].persist()
    client.run(gc.collect)
    client.run(gc.disable)
    try:
        ask(client, limit_gpu, BUDGET)
        assert isinstance(client.submit(fail).exception(), ZeroDivisionError)
        assert isinstance(client.submit(len, client.futures_of(kept)).exception(), MemoryError)
        clusters.until(lambda: ask(client, stray) == 0, 10)
    finally:
        client.run(gc.enable)


def test_a_task_within_a_task_is_tried_again_alone(client, store):
    def attempts():
        import cupy

        from gpuarrays.runtime.memory import reserve
        from gpuarrays.workers.tasks import task

        calls = []

        @task
        def inner():
            calls.append("inner")
            if len(calls) < 3:
                cupy.empty(2 * BUDGET, "u1")

        @task
        def outer():
            with reserve("cuda", 1):
                calls.append("outer")
                inner()

        outer()
        return calls

    ga.open(store.path)
    ask(client, limit_gpu, BUDGET)
    assert client.submit(attempts).result() == ["outer", "inner"] * 2


def test_threads_refuse_such_a_block_too(kernels, store):
    with dask.config.set({"gpuarrays.device-budget": BUDGET}):
        level = kernels.open(store.path, chunks=-1)[0]
        with pytest.raises(DeviceMemoryError, match=r"^a block of 68\.66 MiB"):
            level.compute()
        assert_array_equal(kernels.host(level[:100]), store.values[:100])


def test_spilling_from_threads_loses_nothing(client, store):
    ga.open(store.path)

    def churn(dask_worker):
        import cupy

        data, wrong = dask_worker.data, []

        def use(thread):
            for n in range(60):
                data[thread, n % 5] = cupy.asarray(np.full(1 << 20, n, "u1"))
                data.spill_while(lambda n=n: n % 3 == 0 and data.device_bytes > 4 << 20)
                if n >= 4 and data[thread, (n - 4) % 5].get()[-1] != n - 4:
                    wrong.append((thread, n))
            for n in range(5):
                del data[thread, n]

        threads = [threading.Thread(target=use, args=[n]) for n in range(4)]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
        return wrong, [key for key in data if isinstance(key[0], int)]

    assert ask(client, churn) == ([], [])


def test_an_fft_larger_than_the_gpu(worker, client, store):
    if worker[0] == "stand-in":
        pytest.skip("the stand-in has no cuFFT")
    level = ga.open(store.path, chunks=CHUNKS)[0]
    ask(client, limit_gpu, BUDGET)
    spectrum = ga.fft.rfft2(level.astype("f4").persist()).persist()
    assert spectrum.nbytes > 3 * BUDGET
    expected = np.fft.rfft2(store.values)
    assert_allclose(ga.to_numpy(spectrum).compute(), expected, atol=1e-6 * abs(expected).max())
