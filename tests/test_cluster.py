"""The main job, on real worker processes."""

import os
import subprocess
import sys
import time

import dask
import numpy as np
import psutil
import pytest
import scipy.ndimage
import tifffile
import zarr
from numpy.testing import assert_allclose

import gpuarrays as ga
from gpuarrays.deploy import local
from gpuarrays.errors import ClusterError, CorruptTileError, CorruptTileWarning
from gpuarrays.runtime.gpus import Gpu, visible_gpus, why_no_gpu
from tests import files

JOB = """
import sys
import gpuarrays as ga

with ga.cluster():
    x = ga.open(sys.argv[1])[0]
    y = ga.ndimage.gaussian_filter(x, 4, axes=(0, 1), output="float32")
    power = abs(ga.fft.rfft2(y[:8192, :8192, 1])).mean().compute()
    ga.to_zarr(y, "smooth.ome.zarr", axes="yxc")
print(type(power).__module__, float(power))
"""


@pytest.fixture(params=["generated", "public"])
def scan(request, tmp_path):
    if request.param == "public":
        return request.getfixturevalue("public_data") / "slides/svs/CMU-1-Small-Region.svs"
    return files.jpeg_tiff(tmp_path / "scan.tif", (700, 2200, 3), (256, 256))[0]


def test_the_main_job_as_a_plain_script(device, scan, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.device == "cpu" else {}
    result = subprocess.run(
        [sys.executable, "job.py", scan.resolve()],
        cwd=tmp_path,
        env=os.environ | hidden,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    module, power = result.stdout.split()
    expected = scipy.ndimage.gaussian_filter(tifffile.imread(scan), 4, axes=(0, 1), output="f8")
    assert module == device.xp.__name__
    assert float(power) == pytest.approx(abs(np.fft.rfft2(expected[..., 1])).mean(), rel=1e-4)
    written = zarr.open_array(tmp_path / "smooth.ome.zarr/0", mode="r")[...]
    assert_allclose(written, expected.transpose(2, 0, 1), atol=1e-3)


def test_blocks_and_errors_cross_between_workers(device, tmp_path, monkeypatch):
    for absent in ("rmm", "numba"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    broken, _ = files.jpeg_tiff(tmp_path / "b.tif", change=lambda s: s.__setitem__(3, b"junk"))
    gpu = visible_gpus()[0].id if device.device == "cuda" else None
    with local.running([local.WorkerPlan(2, gpu)] * 2) as client:
        first, second = client.nthreads()
        blocks = client.persist(device.open(path, chunks=64)[0], workers=first)
        smooth = ga.ndimage.gaussian_filter(blocks, 3, axes=(0, 1), output="f8")
        found = client.compute(smooth, workers=second).result()
        with pytest.raises(CorruptTileError, match="tile 3"):
            device.open(broken)[0].sum().compute()
        with pytest.warns(CorruptTileWarning, match="tile 3"):  # noqa: PT031
            device.open(broken, on_error="fill")[0].sum().compute()
            client.submit(time.sleep, 0.5).result()  # Events reach the client in batches.
    expected = scipy.ndimage.gaussian_filter(pixels, 3, axes=(0, 1), output="f8")
    assert_allclose(device.host(found), expected)


def test_an_analysis_across_two_workers(device, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")

    def analyse(rgb):
        grey = ga.color.rgb2gray(rgb)
        labels, count = ga.ndimage.label(ga.ndimage.median_filter(grey, 3) > 0.5)
        spectrum = ga.fft.fftshift(ga.fft.rfft2(grey))
        arrays = (labels, count, spectrum, ga.stats.percentile(grey, [5, 50]))
        return ga.ndimage.measure(labels, rgb), *map(ga.to_numpy, arrays)

    gpu = visible_gpus()[0].id if device.device == "cuda" else None
    small = dask.config.set({"gpuarrays.block-size": {"cpu": "50 kB", "cuda": "50 kB"}})
    with small, local.running([local.WorkerPlan(2, gpu)] * 2) as client:
        level = device.open(path, chunks=64)[0]
        results = [dask.compute(*analyse(array)) for array in (level, level.persist())]
        received = client.run(lambda dask_worker: dask_worker.state.transfer_incoming_count_total)
    assert all(received.values())
    for result in results:
        for found, expected in zip(result, analyse(pixels), strict=True):
            assert_allclose(found, expected, atol=1e-8)


def test_a_cluster_is_local_takes_settings_and_cleans_up():
    setting = dask.config.set({"gpuarrays.device-budget": "3 GB"})
    with pytest.raises(KeyboardInterrupt), setting, ga.cluster() as client:  # noqa: PT012
        budgets = client.run(lambda: dask.config.get("gpuarrays.device-budget"))
        pids = client.run(os.getpid).values()
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = {
            connection.laddr.ip
            for process in family
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        raise KeyboardInterrupt
    assert set(budgets.values()) == {"3 GB"}
    assert why_no_gpu() or len(budgets) == len(visible_gpus())
    assert listening == {"127.0.0.1"}
    assert not any(map(psutil.pid_exists, pids))
    assert dask.config.get("scheduler", None) is None


def test_each_worker_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(local, "why_no_gpu", lambda: None)
    monkeypatch.setattr(local, "visible_gpus", lambda: [Gpu(n, "", "", 0) for n in ("3", "GPU-b")])
    # distributed's monitor would look these made-up GPUs up in the driver.
    with dask.config.set({"distributed.diagnostics.nvml": False}), ga.cluster() as client:
        assigned = client.run(os.getenv, "CUDA_VISIBLE_DEVICES")
    assert sorted(assigned.values()) == ["3", "GPU-b"]


def test_a_worker_that_cannot_start_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(ClusterError, match="exited"), ga.cluster():
        pass
