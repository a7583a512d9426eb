"""`ga.cluster`, and the main job on its workers."""

import importlib
import json
import os
import pickle
import signal
import socket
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
from benchmarks.harness import slides
from gpuarrays.deploy import local
from gpuarrays.deploy.plan import WorkerPlan, plan_workers
from gpuarrays.errors import (
    ArgumentError,
    ClusterError,
    ClusterWarning,
    CorruptTileError,
    CorruptTileWarning,
    DeviceError,
)
from gpuarrays.runtime import gpus
from gpuarrays.runtime.gpus import visible_gpus, why_no_gpu
from tests.support import clusters, files

TWO = {"n_workers": 2, "threads_per_worker": 2, "dashboard_address": None}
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_blocks_and_errors_cross_between_workers(device, tmp_path, monkeypatch):
    for absent in ("rmm", "numba"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    broken, _ = files.jpeg_tiff(tmp_path / "b.tif", change=lambda s: s.__setitem__(3, b"junk"))
    with ga.cluster(device=device.device, **TWO) as client:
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


@pytest.mark.slow
def test_an_analysis_across_two_workers(device, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")

    def analyse(rgb):
        grey = ga.color.rgb2gray(rgb)
        labels, count = ga.ndimage.label(ga.ndimage.median_filter(grey, 3) > 0.5)
        spectrum = ga.fft.fftshift(ga.fft.rfft2(grey))
        arrays = (labels, count, spectrum, ga.stats.percentile(grey, [5, 50]))
        return ga.ndimage.measure(labels, rgb), *map(ga.to_numpy, arrays)

    small = dask.config.set({"gpuarrays.block-size": {"cpu": "50 kB", "cuda": "50 kB"}})
    with small, ga.cluster(device=device.device, **TWO) as client:
        level = device.open(path, chunks=64)[0]
        results = [dask.compute(*analyse(array)) for array in (level, level.persist())]
        received = client.run(lambda dask_worker: dask_worker.state.transfer_incoming_count_total)
    assert all(received.values())
    for result in results:
        for found, expected in zip(result, analyse(pixels), strict=True):
            assert_allclose(found, expected, atol=1e-8)


@pytest.mark.slow
def test_a_cluster_is_local_takes_settings_and_cleans_up(tmp_path):
    settings = {"gpuarrays.device-budget": np.int64(3e9), "temporary-directory": tmp_path}
    settings |= {"optimization.fuse.active": False, "callback": print}
    with pytest.raises(KeyboardInterrupt), dask.config.set(settings), ga.cluster() as client:  # noqa: PT012
        assert client.cluster is None  # Scaling it would start workers that are not pinned.
        assert not any(client.run(lambda: dask.config.get("optimization.fuse.active", 1)).values())
        assert any(tmp_path.iterdir())
        budgets = client.run(lambda: dask.config.get("gpuarrays.device-budget"))
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        workers += [worker.parent() for worker in workers]
        listening = {
            connection.laddr.ip
            for process in (psutil.Process(), *workers)
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        raise KeyboardInterrupt
    assert set(budgets.values()) == {3 * 10**9}
    assert why_no_gpu() or len(budgets) == len(visible_gpus())
    assert listening == {"127.0.0.1"}
    assert clusters.have_ended(workers)
    assert dask.config.get("scheduler", None) is None


@pytest.mark.slow
def test_two_clusters_close_in_any_order_even_with_a_stuck_worker(monkeypatch):
    monkeypatch.setattr(local, "plan_workers", lambda *_: [WorkerPlan(1, "0")])
    older = ga.cluster(dashboard_address=None)
    with pytest.warns(ClusterWarning, match="earlier ga.cluster"):
        newer = ga.cluster(dashboard_address=None)
    (stuck,) = map(psutil.Process, older.run(os.getpid).values())
    stuck.suspend()
    stuck.parent().kill()
    older.close()
    newer.shutdown()
    clusters.until(lambda: clusters.have_ended([stuck]), 10)
    assert dask.delayed(abs)(-1).compute() == 1


@pytest.mark.slow
def test_a_forked_child_leaves_the_workers_alone():
    script = """
        import gc, os, gpuarrays as ga

        with ga.cluster(device="cpu", n_workers=1, dashboard_address=None) as client:
            before = client.run(os.getpid)
            if not os.fork():
                client.close()
                gc.collect()
                os._exit(0)
            os.wait()
            print(client.run(os.getpid) == before)
    """
    result = clusters.attempt_script(script, None, timeout=120)
    assert result.stdout == "True\n", result.stderr


BUSY = """
    import time, gpuarrays as ga

    client = ga.cluster(device="cpu", n_workers=1, dashboard_address=None)
    client.submit(lambda: print("busy", flush=True) or time.sleep(600)).result()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "how"), [("starting", "SIGINT"), ("busy", "SIGINT"), ("busy", "SIGKILL")]
)
def test_no_worker_outlives_its_script(when, how):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with clusters.started(clusters.python(BUSY), **pipes) as script:
        if when == "busy":
            assert script.stdout.readline() == "busy\n"
        family = clusters.until(lambda: psutil.Process(script.pid).children(recursive=True))
        script.send_signal(getattr(signal, how))
        assert script.wait(60)
        clusters.until(lambda: clusters.have_ended(family))


@pytest.mark.parametrize(
    ("visible", "count", "expected"),
    [
        (None, None, ["0", "1", "MIG-dddd", "MIG-eeee"]),
        ("1, 0", None, ["1", "0"]),
        ("GPU-bb,MIG-eeee,MIG-GPU-cccc/1/0", None, ["GPU-bbbb", "MIG-eeee", "MIG-dddd"]),
        ("2", None, ["MIG-dddd", "MIG-eeee"]),
        ("0,0,7,1", None, ["0"]),
        ("1,0", 1, ["1"]),
        ("1,0", 3, ["1", "0", "1"]),
        ("GPU-", 1, [None]),
        ("-1", 1, [None]),
        ("", 1, [None]),
    ],
)
def test_which_worker_gets_which_gpu(monkeypatch, visible, count, expected):
    monkeypatch.setitem(
        sys.modules, "pynvml", importlib.import_module("tests.support.stand_in.pynvml")
    )
    monkeypatch.setitem(sys.modules, "cupy", importlib.import_module("tests.support.stand_in.cupy"))
    monkeypatch.setattr(gpus, "_installed", gpus._installed.__wrapped__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    plans = plan_workers("auto", count, None)
    assert [plan.gpu for plan in plans] == expected
    assert [plan.sharers for plan in plans] == [expected.count(gpu) for gpu in expected]


PINNED = """
    import json, os, time, urllib.request, gpuarrays as ga
    from bokeh.client import pull_session
    from tests.support import clusters

    def at_birth():
        with open("/proc/self/environ") as variables:
            return dict(v.partition("=")[::2] for v in variables.read().split("\\0"))

    with ga.cluster(security=True) as client:
        seen = client.run(lambda: at_birth()["CUDA_VISIBLE_DEVICES"])
        assert all(a.startswith("tls://127.0.0.1:") for a in [client.scheduler.address, *seen])

        def shown():
            with pull_session(url=client.dashboard_link.replace("/status", "/gpu")) as page:
                data = page.document.select_one({"name": "gpu_memory_histogram"}).renderers[0]
                data = data.data_source.data
                return set(data["worker"]) == set(seen) and (data["memory"], data["utilization"])

        print(json.dumps([sorted(seen.values()), *clusters.until(shown)]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("gpu", clusters.GPUS)
def test_workers_are_born_pinned_behind_tls_and_show_on_the_dashboard(gpu, tmp_path):
    pytest.importorskip("bokeh")
    uuids = ["GPU-bbbb", "MIG-dddd"] if gpu == "stand-in" else [visible_gpus()[0].uuid]
    shortened = ",".join(uuid[:-2] for uuid in uuids)
    env = clusters.environment(gpu, tmp_path, CUDA_VISIBLE_DEVICES=shortened)
    pinned, memory, use = json.loads(clusters.run_script(PINNED, env))
    assert pinned == uuids
    assert all(size > 0 for size in memory)
    assert gpu == "cuda" or (sorted(memory), use) == ([1 << 28, 1 << 30], [50, 50])


def test_a_cluster_that_cannot_start_says_why(monkeypatch, tmp_path):
    wrong = [("n_workers", 0), ("threads_per_worker", 1.5), ("scheduler_port", 99999)]
    for name, value in [*wrong, *(("memory_limit", limit) for limit in ("much", -1, 32))]:
        with pytest.raises(ArgumentError, match=repr(value)):
            ga.cluster(**{name: value}, dashboard_address=None)
    with dask.config.set({"gpuarrays.device-budget": "lots"}), pytest.raises(ArgumentError):
        ga.cluster()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(DeviceError):
        ga.cluster(device="cuda")
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ClusterError, match="in use"),
    ):
        ga.cluster(scheduler_port=taken.getsockname()[1], dashboard_address=None)
    (tmp_path / "file").touch()
    with pytest.raises(
        ClusterError, match=r"worker cpu0-\S+ did not start.*Not a directory.*below"
    ):
        ga.cluster(n_workers=1, local_directory=tmp_path / "file/below", dashboard_address=None)
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(ClusterError, match="exited"):
        ga.cluster(dashboard_address=None)


def test_the_graph_of_a_huge_slide_is_small(tmp_path):
    path = slides.index_only(tmp_path / "huge.tif")
    for device in ("cpu", "cuda"):
        smooth = ga.ndimage.gaussian_filter(ga.open(path, device=device)[0], 4, axes=(0, 1))
        tasks = dict(dask.optimize(smooth.sum())[0].dask)
        assert len(tasks) > 80
        assert sum(len(pickle.dumps(task)) for task in tasks.values()) < 5e6
