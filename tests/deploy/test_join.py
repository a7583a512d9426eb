"""``gpuarrays worker``, and hosts that are network namespaces of a test's own."""

import json
import os
import shutil
import signal
import socket
import subprocess

import psutil
import pytest
from distributed import Client, Security
from typer.testing import CliRunner

from gpuarrays.cli import app
from gpuarrays.errors import ArgumentError, ClusterError
from tests.support import clusters


@pytest.mark.slow
@pytest.mark.parametrize("gpu", clusters.GPUS)
def test_a_node_joins_over_tls_and_leaves_with_its_scheduler(gpu, tmp_path):
    keys, file = Security.temporary(), tmp_path / "scheduler.json"
    (certificate := tmp_path / "cert.pem").write_text(keys.tls_ca_file)
    (key := tmp_path / "key.pem").write_text(keys.tls_worker_key)
    tls = [f"--tls-ca-file={certificate}", f"--tls-cert={certificate}", f"--tls-key={key}"]
    scheduler = [*clusters.DASK_SCHEDULER, *tls]
    node = [*clusters.GPUARRAYS, "worker", file, "--device-budget=1GB", "--nthreads=3", *tls]
    visible = "1,0" if gpu == "stand-in" else "0"
    env = clusters.environment(gpu, tmp_path, CUDA_VISIBLE_DEVICES=visible)

    def describe():
        from gpuarrays.runtime.memory import device_budget

        listening = {c.laddr.ip for c in psutil.Process().net_connections() if not c.raddr}
        return os.environ["CUDA_VISIBLE_DEVICES"], device_budget(), listening

    # The node comes first, as it may in a batch job.
    with (
        clusters.started(node, env=env, stdout=subprocess.PIPE) as process,
        clusters.started([*scheduler, f"--scheduler-file={file}"]),
    ):
        lines = [process.stdout.readline() for _ in visible.split(",")]
        with Client(scheduler_file=file, security=keys, set_as_default=False) as client:
            assert f"has joined {client.scheduler.address} with GPU {visible[0]}" in lines[0]
            assert set(client.nthreads().values()) == {3}
            found = client.run(describe)
            family = psutil.Process(process.pid).children(recursive=True)
            client.shutdown()
        assert process.wait(60) == 0
    assert all(address.startswith("tls://") for address in found)
    assert sorted(found.values()) == [(n, 10**9, {"127.0.0.1"}) for n in sorted(visible.split(","))]
    clusters.until(lambda: clusters.have_ended(family))


def test_a_node_that_is_told_to_stop_takes_its_workers_along(tmp_path):
    env = clusters.environment("none", tmp_path)
    with clusters.scheduler() as client:
        command = [*clusters.GPUARRAYS, "worker", client.scheduler.address, "--nworkers=1"]
        with clusters.started(command, env=env, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline().startswith("Using the CPU, because ")
            family = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
            clusters.until(lambda: clusters.have_ended(family) and not client.nthreads())


def test_a_node_that_cannot_join_says_why(tmp_path):
    def fails(kind, message, *arguments):
        with pytest.raises(kind, match=message):
            CliRunner().invoke(app, ["worker", "--timeout=0", *arguments], catch_exceptions=False)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        fails(ClusterError, f"no scheduler answers at {address}", address)
        fails(ClusterError, "unknown address scheme", f"smoke://{address}")
        fails(ArgumentError, "--device-budget", address, "--device-budget=lots")
        fails(ArgumentError, "TLS files", address, "--tls-ca-file=none", "--tls-cert=none")
        fails(ClusterError, "needs a TLS certificate", f"tls://{address}")
    (other := tmp_path / "other.pem").write_text(Security.temporary().tls_ca_file)
    with clusters.scheduler(security=True) as client:
        own = tmp_path / "own.pem"
        own.write_text(client.security.tls_worker_key + client.security.tls_worker_cert)
        tls = [f"--tls-ca-file={other}", f"--tls-cert={own}", "--timeout=600"]
        fails(ClusterError, "TLS with the scheduler", client.scheduler.address, *tls)
    fails(ClusterError, "No such file", str(tmp_path / "scheduler.json"))


NETWORK = """
    mount -t tmpfs none /run
    hostname near
    ip link set lo up
    ip netns add far
    ip link add near0 type veth peer name far0 netns far
    ip address add 192.0.2.1/24 dev near0
    ip link set near0 up
    ip -n far address add 192.0.2.2/24 dev far0
    ip -n far link set far0 up
    ip -n far link set lo up
    exec "$@"
"""
TWO_HOSTS = """
    import json, subprocess, sys
    from pathlib import Path
    import dask, distributed, numpy as np, gpuarrays as ga
    from tests.support import clusters

    folder = Path(sys.argv[1])
    (folder / "private").mkdir()
    shared, private = (clusters.Store.write(folder / n) for n in ("a.zarr", "private/a.zarr"))
    dask.config.set({"distributed.comm.timeouts": {"tcp": "11s", "connect": "2s"}})
    with ga.cluster(host="192.0.2.1", n_workers=1, dashboard_address=None) as client:
        (near,) = client.nthreads()
        own = 'hostname far && mount -t tmpfs none "$0" && exec "$@"'
        node = ["ip", "netns", "exec", "far", "unshare", "-u", "sh", "-c", own, folder / "private"]
        node += [*clusters.GPUARRAYS, "worker", client.scheduler.address]
        with clusters.started(node, stdout=subprocess.DEVNULL):
            client.wait_for_workers(2, 120)
            (far,) = set(client.nthreads()) - {near}
            slide = ga.open(shared.path, chunks=200)
            loosely = {"workers": far, "allow_other_workers": True}
            blocks = client.persist(slide[0], **loosely)
            up = ga.map_overlap(lambda b: np.roll(b, 1, 0), blocks, (1, 0), "wrap", dtype="u2")
            found = client.compute(ga.to_numpy(up), workers=near).result()
            right = [bool((found == np.roll(shared.values, 1, 0)).all())]
            sent = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)[far]

            hidden = client.compute(ga.open(private.path)[0].max(), workers=far).exception()

            doubled = client.persist(slide[0] * 2, **loosely)
            distributed.wait(doubled)
            assert any(key[0] == doubled.name for key in client.has_what()[far])
            subprocess.run(["ip", "link", "set", "near0", "down"], check=True)
            right.append(bool((ga.to_numpy(doubled).compute() == shared.values * 2).all()))
            left = list(client.nthreads()) == [near]
    error = [isinstance(hidden, FileNotFoundError), str(hidden), *hidden.__notes__]
    print(json.dumps([slide.device, far, right, sent, left, error]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("gpu", clusters.GPUS)
def test_two_hosts_one_of_which_lacks_a_file_and_is_then_cut_off(gpu, tmp_path):
    apart = ["unshare", "--net", "--mount", "--uts", "sh", "-ec", NETWORK, "sh"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("this needs iproute2, and the right to make network namespaces")
    result = subprocess.run(
        [*apart, *clusters.python(TWO_HOSTS, tmp_path)],
        env=clusters.environment(gpu, tmp_path),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    device, far, right, sent, left, (missing, message, note) = json.loads(result.stdout)
    assert (device, right, left, missing) == ("cuda", [True, True], True, True)
    assert far.startswith("tls://192.0.2.2:")
    assert sent > 0
    assert f"({far}) on far: No such file or directory: '{tmp_path}/private/a.zarr" in message
    assert "same path" in note
