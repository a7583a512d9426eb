"""Workers die, and CUDA contexts are lost, and the results are the same."""

import os
import signal

import dask
import numpy as np
import pytest
import scipy.ndimage
from distributed import KilledWorker, WorkerPlugin
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ClusterWarning
from gpuarrays.graph.objects import number_objects
from tests.support import clusters, files, zarrs


class KillOnce(WorkerPlugin):
    """The first worker to finish so many tasks of a kind dies, with others under way."""

    name = "kill"

    def __init__(self, prefix, count, flag):
        self.prefix, self.count, self.flag = prefix, count, flag

    def transition(self, key, start, finish, **_):
        if (start, finish) == ("executing", "memory") and self.prefix in str(key):
            self.count -= 1
            if not self.count:
                self.flag.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_killed_worker_changes_no_result(device, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif", (512, 768, 3))
    smooth = scipy.ndimage.gaussian_filter(pixels, 3, axes=(0, 1), output="f8")
    small = dask.config.set({"gpuarrays.block-size": {"cpu": "200 kB", "cuda": "200 kB"}})

    def filtering(level):
        found = ga.ndimage.gaussian_filter(level.persist(), 3, axes=(0, 1), output="f8")
        assert_allclose(ga.to_numpy(found).compute(), smooth)

    def transforming(level):
        found = ga.to_numpy(ga.fft.rfft2(level[..., 1])).compute()
        assert_allclose(found, np.fft.rfft2(pixels[..., 1]), atol=1e-6)

    def numbering(level):
        labels, _ = ga.ndimage.label(level[..., 1] > 128)
        found = ga.to_numpy(number_objects(labels * -3, "i4")[0]).compute()
        assert_array_equal(found, scipy.ndimage.label(pixels[..., 1] > 128)[0])

    def converting(level):
        ga.to_zarr(level, tmp_path / "a.zarr", axes="yxc", levels=4, **zarrs.SMALL)
        _, levels = zarrs.read(tmp_path / "a.zarr")
        assert_array_equal(levels[0], pixels.transpose(2, 0, 1))
        zarrs.check_means(levels)
        assert not [*tmp_path.glob("*.partial"), *tmp_path.rglob("draft-*")]

    options = {"n_workers": 2, "threads_per_worker": 2, "dashboard_address": None}
    with small, ga.cluster(device=device.device, **options) as client:
        jobs = {filtering: "filter", transforming: "fft", numbering: "values", converting: "level"}
        for job, prefix in jobs.items():
            client.wait_for_workers(2, 120)
            before = set(client.nthreads())
            client.register_plugin(KillOnce(prefix, 12, tmp_path / prefix))
            job(ga.open(path, chunks=64)[0])
            assert len(before - set(client.nthreads())) == 1


@pytest.mark.slow
def test_a_worker_restarts_when_its_context_is_lost(gpu, store, tmp_path):
    def once(block):
        if not (flag := tmp_path / "flag").exists():
            flag.touch()
            clusters.lose_context()
        return block

    def always(block):
        clusters.lose_context()
        return block.get()

    restarts = r"worker \S+ on \S+ restarts after a CUDA error: cudaErrorIllegalAddress"
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        clusters.scheduler() as client,
        clusters.dask_workers(client, clusters.environment(gpu, tmp_path), "--nthreads=2"),
        dask.config.set(scheduler=client),
    ):
        client.wait_for_workers(1, 120)
        level, pids = ga.open(store.path, chunks=200)[0], set(client.run(os.getpid).values())
        with pytest.raises(ZeroDivisionError):
            level.map_blocks(lambda block: 1 // 0, meta=level._meta).compute()
        assert set(client.run(os.getpid).values()) == pids

        with pytest.warns(ClusterWarning, match=restarts):  # In a task.
            found = ga.to_numpy(level.map_blocks(once, meta=level._meta)).compute()
        assert_array_equal(found, store.values)

        (block,) = client.futures_of(level[:200, :200].persist())
        block.result()
        client.run(clusters.lose_context)
        with pytest.warns(ClusterWarning, match=restarts):  # As a block is sent.
            assert_array_equal(ga.to_numpy(block.result()), store.values[:200, :200])
        del block

        with pytest.warns(ClusterWarning, match=restarts), pytest.raises(KilledWorker):
            level[:200, :200].map_blocks(always, meta=store.values[:0, :0]).compute()
        assert_array_equal(ga.to_numpy(level).compute(), store.values)


@pytest.mark.slow
def test_a_restarted_worker_of_ours_has_its_key_and_its_socket_again(gpu, store, tmp_path):
    script = """
        import os, sys, pytest, gpuarrays as ga
        from tests.support import clusters

        with ga.cluster(n_workers=1, dashboard_address=None) as client:
            level, before = ga.open(sys.argv[1])[0], client.run(os.getpid)
            client.run(clusters.lose_context)
            with pytest.warns(ga.errors.ClusterWarning, match="restarts"):
                total = ga.to_numpy(level).compute().sum()
            listeners = client.run(lambda dask_worker: len(dask_worker.listeners))
            print(total, client.run(os.getpid) != before, *listeners.values())
    """
    result = clusters.attempt_script(script, clusters.environment(gpu, tmp_path), store.path)
    assert result.stdout == f"{store.values.sum()} True 2\n", result.stderr


def test_a_worker_with_no_nanny_leaves_instead(gpu, store, tmp_path):
    env = clusters.environment(gpu, tmp_path)
    with (
        clusters.scheduler() as client,
        clusters.dask_workers(client, env, "--no-nanny") as process,
        dask.config.set(scheduler=client),
    ):
        client.wait_for_workers(1, 120)
        level = ga.open(store.path)[0]
        level.max().compute()
        client.run(clusters.lose_context)
        with pytest.warns(ClusterWarning, match="no nanny"):  # noqa: PT031
            _kept = level.persist()
            assert process.wait(60) == 0


@pytest.mark.slow
def test_a_worker_in_the_users_process_never_ends_it(gpu, store, tmp_path):
    script = """
        import sys, distributed, pytest, gpuarrays as ga
        from tests.support import clusters

        with distributed.Client(processes=False, protocol="tcp", silence_logs=50, **clusters.LOCAL):
            level = ga.open(sys.argv[1])[0]
            level.max().compute()
            clusters.lose_context()
            with pytest.raises(RuntimeError, match="(?i)illegal"):
                level.min().compute()
        print("still here")
    """
    result = clusters.attempt_script(script, clusters.environment(gpu, tmp_path), store.path)
    assert result.stdout == "still here\n", result.stderr
