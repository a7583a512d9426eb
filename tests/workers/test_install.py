"""Clusters that the user made, and clients that have no GPU."""

import re

import dask
import distributed
import pytest
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import DeviceMemoryError, MissingLibraryError
from tests.support import clusters, files

LAPTOP = """
    import sys
    sys.modules["cupy"] = sys.modules["cupy_backends"] = None
    import dask, distributed, numpy as np, zarr
    import gpuarrays as ga

    values = zarr.open_array(sys.argv[2])[...]
    with distributed.Client(sys.argv[1]) as client:
        slide = ga.open(sys.argv[2], chunks=200)
        x = slide[0]
        assert slide.device == "cuda"
        assert x.map_blocks(lambda b: np.full(b.shape, "cupy" in str(type(b))), dtype=bool).all()
        for n, y in enumerate([ga.to_numpy(x), x + 1, x.persist() + 2]):
            assert type(result := y.compute()) is np.ndarray and (result == values + n).all()
        assert x.sum().compute() == values.sum()

        def fail():
            import cupy
            raise cupy.cuda.runtime.CUDARuntimeError(1)

        error = client.submit(fail).exception()
        assert isinstance(error, ga.errors.DeviceError) and "CUDARuntimeError" in str(error), error
    assert (slide.read_region((10, 20), (30, 900))[:580] == values[20:, 10:40]).all()
    assert type(slide.thumbnail(64)) is np.ndarray
"""


def test_a_block_passes_through_a_worker_that_never_ran_our_tasks(two_on_one_gpu, store):
    """Opened with no client, so that the workers are not even asked for their GPUs."""
    client, level = two_on_one_gpu, ga.open(store.path, device="cuda", chunks=200)[0]
    first, second = client.nthreads()
    blocks = client.persist(level, workers=first)
    plus_one = client.persist(blocks + 1, workers=second)
    found = client.compute(ga.to_numpy(plus_one * 2), workers=first).result()
    assert_array_equal(found, (store.values + 1) * 2)
    sent = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
    assert min(sent.values()) >= level.nbytes


def test_blocks_arrive_at_a_full_gpu(two_on_one_gpu, store):
    client, (first, second) = two_on_one_gpu, two_on_one_gpu.nthreads()
    with dask.config.set(scheduler=client):
        level = ga.open(store.path, chunks=(600, 400))[0]
    blocks = client.futures_of(client.persist(level, workers=first))
    client.run(clusters.limit_gpu, 1, workers=[second])
    try:
        client.replicate(blocks[0])
        with pytest.raises(DeviceMemoryError):
            client.submit(len, blocks[1], workers=second).result(60)
    finally:
        client.run(clusters.limit_gpu, 0)
    kinds = client.map(lambda block: type(block).__module__, blocks, workers=second)
    assert client.gather(kinds) == ["cupy"] * 2


def test_a_task_that_a_replication_sets_off_gets_plain_blocks(two_on_one_gpu, store):
    client, (first, second) = two_on_one_gpu, two_on_one_gpu.nthreads()
    level = ga.open(store.path, device="cuda", chunks=(600, 400))[0]
    left, right = client.futures_of(client.persist(level, workers=first))
    clusters.until(lambda: left.done() and right.done())

    def refuse(dask_worker, limit):
        before = dask_worker.state.transfer_incoming_count_limit
        dask_worker.state.transfer_incoming_count_limit = limit
        return before

    async def replicate(dask_scheduler):
        await dask_scheduler.gather_on_worker(second, {left.key: [first], "gone": [first]})

    limit = client.run(refuse, limit=0, workers=[second])[second]
    kind = client.submit(lambda block: type(block).__module__, left, workers=second)
    clusters.until(
        lambda: kind.key in client.run(lambda dask_worker: [*dask_worker.state.tasks])[second]
    )
    client.run_on_scheduler(replicate)
    client.run(refuse, limit=limit)
    assert kind.result(60) == "cupy"


def test_a_client_without_cupy_drives_gpu_workers(two_on_one_gpu, store, tmp_path):
    address = two_on_one_gpu.scheduler.address
    clusters.run_script(LAPTOP, clusters.environment("none", tmp_path), address, store.path)


JOB = """
    import sys
    import dask, distributed, numpy as np, scipy.ndimage, tifffile, zarr
    import gpuarrays as ga

    path, out, pixels = sys.argv[1], sys.argv[2], tifffile.imread(sys.argv[1])
    dask.config.set({"gpuarrays.device-budget": "4 MB", "gpuarrays.block-size.cuda": "100 kB"})
    with CLUSTER as cluster, distributed.Client(cluster) as client:
        client.wait_for_workers(COUNT, 120)
        slide = ga.open(path, chunks=128)
        level = slide[0].persist()
        smooth = ga.ndimage.gaussian_filter(level, 2, axes=(0, 1), output="f4").persist()
        expected = scipy.ndimage.gaussian_filter(pixels, 2, axes=(0, 1), output="f8")
        np.testing.assert_allclose(ga.to_numpy(smooth).compute(), expected, atol=1e-3)
        held = client.run(lambda dask_worker: getattr(dask_worker.data, "device_bytes", 0))
        assert max(held.values()) <= 0.4 * 4e6 < smooth.nbytes
        spectrum = ga.to_numpy(ga.fft.rfft2(level[..., 1])).compute()
        np.testing.assert_allclose(spectrum, np.fft.rfft2(pixels[..., 1]), atol=1e-5)
        ga.to_zarr(slide, out, shards="1 MiB")
        assert (zarr.open_array(out + "/0")[...] == pixels.transpose(2, 0, 1)).all()
        print(slide.device, any(held.values()))
"""


def run_job(cluster, count, device, tmp_path):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif", (640, 768, 3))
    script = JOB.replace("CLUSTER", cluster).replace("COUNT", str(count))
    env = clusters.environment("none" if device == "cpu" else "cuda", tmp_path)
    result = clusters.attempt_script(script, env, path, tmp_path / "a.zarr", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == [device, str(device == "cuda")]


@pytest.mark.slow
def test_dask_jobqueue(device, tmp_path):
    """Its local flavour makes the same job script as for SLURM, and runs it here."""
    pytest.importorskip("dask_jobqueue")
    cluster = f"""__import__("dask_jobqueue.local").local.LocalCluster(
        n_workers=1, cores=2, processes=1, memory="4 GB", scheduler_options={clusters.LOCAL},
        worker_extra_args=["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"])"""
    run_job(cluster, 1, device.device, tmp_path)


@pytest.mark.gpu
def test_a_plain_local_cluster(tmp_path):
    cluster = f"distributed.LocalCluster(n_workers=2, threads_per_worker=2, **{clusters.LOCAL})"
    run_job(cluster, 2, "cuda", tmp_path)


@pytest.mark.gpu
def test_dask_cuda(tmp_path):
    pytest.importorskip("dask_cuda")
    run_job(f"__import__('dask_cuda').LocalCUDACluster(**{clusters.LOCAL})", 1, "cuda", tmp_path)


@pytest.mark.slow
def test_a_worker_that_cannot_be_patched_says_so_and_stays(gpu, store, tmp_path):
    def rename(dask_worker):
        dask_worker.handlers["renamed"] = dask_worker.handlers.pop("gather")

    def restore(dask_worker):
        dask_worker.handlers["gather"] = dask_worker.handlers.pop("renamed")
        return type(dask_worker.data).__name__

    level = ga.open(store.path, device="cuda")[0]
    lack = re.escape(f"distributed {distributed.__version__} has no Worker.handlers.gather, ")
    with clusters.workers_on_one_gpu(gpu, tmp_path, 1) as client, dask.config.set(scheduler=client):
        client.run(rename)
        with pytest.raises(MissingLibraryError, match=f"^{lack}"):
            level.max().compute()
        with pytest.raises(MissingLibraryError, match=rf"^worker \S+: {lack}"):
            ga.open(store.path)
        assert set(client.run(restore).values()) == {"SpillBuffer"}
        assert int(level.min().compute()) == store.values.min()
