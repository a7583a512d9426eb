"""What a client asks and tells its workers when it opens a slide."""

import asyncio
import os

import dask
import distributed
import psutil
import pytest
import zarr

import gpuarrays as ga
from gpuarrays._util.settings import set_process_overrides
from gpuarrays.errors import ClusterWarning, DeviceError, FallbackError
from gpuarrays.runtime.gpus import visible_gpus
from gpuarrays.runtime.memory import device_budget
from gpuarrays.workers import survey
from tests.support import clusters


def test_workers_share_their_gpu_and_follow_the_clients_settings(
    two_on_one_gpu, tmp_path, monkeypatch
):
    monkeypatch.setattr(survey, "_ANSWER_SECONDS", 120)  # An open does not wait for a slow worker.

    def budgets():
        return visible_gpus()[0].memory, device_budget()

    path = tmp_path / "empty.zarr"
    layout = {"chunks": (100, 100), "compressors": {"id": "bz2"}, "zarr_format": 2}
    zarr.create_array(path, shape=(100_000, 100_000), dtype="u1", **layout)
    with dask.config.set(scheduler=two_on_one_gpu):
        with dask.config.set(
            {"gpuarrays.device-budget": "1 GB", "gpuarrays.fallback.codec": "raise"}
        ):
            with pytest.raises(FallbackError, match=r"^worker .*zarr-python reads it"):
                ga.open(path)[0][:9, :9].compute()
            assert {budget for _, budget in two_on_one_gpu.run(budgets).values()} == {10**9}
        level = ga.open(path)[0]
        assert not ga.to_numpy(level[:9, :9]).compute().any()
    ((memory, budget),) = set(two_on_one_gpu.run(budgets).values())
    assert budget == memory // 4
    assert budget / 64 < level.blocks[0, 0].nbytes <= budget / 48


def test_an_open_mends_settings_and_outlasts_a_stalled_worker(two_on_one_gpu, store, monkeypatch):
    monkeypatch.setattr(survey, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(survey, "_ANSWER_SECONDS", 0.5)
    client, key = two_on_one_gpu, "gpuarrays.device-budget"
    with dask.config.set({"scheduler": client, key: "3 GB"}):
        ga.open(store.path)
        client.run(set_process_overrides, {})  # As a restart would.
        stalled = psutil.Process(min(client.run(os.getpid).values()))
        stalled.suspend()
        try:
            assert ga.open(store.path).device == "cuda"
        finally:
            stalled.resume()
        clusters.until(lambda: set(client.run(device_budget).values()) == {3 * 10**9})


def test_an_asynchronous_client_is_not_ignored_in_silence(two_on_one_gpu, store):
    async def main():
        async with distributed.Client(two_on_one_gpu.scheduler.address, asynchronous=True):
            with pytest.warns(ClusterWarning, match="asynchronous.*device="):
                ga.open(store.path)

    asyncio.run(main())


def test_a_task_or_a_forked_child_opens_slides_for_itself(two_on_one_gpu, store, tmp_path):
    def corner(path):
        return type(ga.open(path).read_region((0, 0), (9, 9))).__module__

    assert two_on_one_gpu.submit(corner, store.path).result() == "cupy"
    script = """
        import os, sys, warnings, distributed, gpuarrays as ga

        warnings.simplefilter("ignore", DeprecationWarning)
        with distributed.Client(sys.argv[1]):
            if not os.fork():
                print(ga.open(sys.argv[2]).device, flush=True)
                os._exit(0)
            os.wait()
    """
    env, address = clusters.environment("none", tmp_path), two_on_one_gpu.scheduler.address
    assert clusters.run_script(script, env, address, store.path, timeout=120) == "cpu\n"


def test_a_worker_that_lacks_the_gpu_says_so(store, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_FIRST_WORKER_SECONDS", 0.1)
    with clusters.scheduler() as client, dask.config.set(scheduler=client):
        with pytest.warns(ClusterWarning, match="no worker yet.*wait_for_workers"):
            ga.open(store.path)
        with clusters.dask_workers(client, clusters.environment("none", tmp_path), "--name=plain"):
            client.wait_for_workers(1, 120)
            name = rf"worker plain \(tcp://\S+\) on {os.uname().nodename}"
            assert ga.open(store.path).device == "cpu"
            with pytest.raises(DeviceError, match=f"^{name}: device 'cuda' cannot be used"):
                ga.open(store.path, device="cuda")[0].sum().compute()
            strict = dask.config.set({"gpuarrays.fallback.device": "raise"})
            with strict, pytest.raises(FallbackError, match=f"{name} has no GPU"):
                ga.open(store.path)


def test_a_worker_that_lacks_gpuarrays_is_named(store, tmp_path):
    env = clusters.environment("none", tmp_path)
    (tmp_path / "absent/sitecustomize.py").write_text("import sys; sys.modules['gpuarrays'] = None")
    with (
        clusters.scheduler() as client,
        clusters.dask_workers(client, env, "--no-nanny"),
        dask.config.set(scheduler=client),
    ):
        client.wait_for_workers(1, 120)
        with pytest.warns(ClusterWarning, match=r"worker tcp://\S+: gpuarrays does not run there"):
            assert ga.open(store.path).device == "cpu"
