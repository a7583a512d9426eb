"""A cluster closes quietly, whatever its connections were doing."""

import logging
import subprocess

import pytest
from distributed import Security

from tests.support import clusters

PATIENT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "600s"}


STUCK = """
    import socket, sys, gpuarrays as ga
    from distributed.comm import get_address_host_port
    from tests.support import clusters

    async def stick(dask_worker):
        heartbeat = dask_worker.periodic_callbacks["heartbeat"]
        await clusters.begin_to_connect(dask_worker, heartbeat, lambda: False)

    options = {"device": "cpu", "n_workers": 1, "dashboard_address": None}
    with ga.cluster(security=True, **options) as client:
        socket.create_connection(get_address_host_port(client.scheduler.address)).close()
        client.run(clusters.fail_a_heartbeat)
        clusters.until(lambda: "a real failure" in str(client.get_worker_logs()))
        print("closing", file=sys.stderr, flush=True)
        client.run(stick)
        asking = client._periodic_callbacks["scheduler-info"]
        client.sync(clusters.begin_to_connect, client, asking, lambda: False)
"""


@pytest.mark.slow
def test_only_a_running_cluster_logs_the_connections_that_it_loses(tmp_path):
    result = clusters.attempt_script(STUCK, clusters.environment("none", tmp_path, **PATIENT))
    running, _, closing = result.stderr.partition("closing\n")
    assert (result.returncode, closing) == (0, ""), result.stderr
    assert "TLS handshake failed" in running
    assert "a real failure" in running


@pytest.mark.slow
def test_a_node_finishes_its_calls_before_it_leaves(tmp_path, caplog, monkeypatch):
    async def stick(dask_worker):
        heartbeat = dask_worker.periodic_callbacks["heartbeat"]
        await clusters.begin_to_connect(dask_worker, heartbeat, lambda: not heartbeat.is_running())

    monkeypatch.setattr(logging.getLogger("distributed"), "handlers", [caplog.handler])
    caplog.handler.setLevel(logging.WARNING)
    keys = Security.temporary()
    (pem := tmp_path / "keys.pem").write_text(keys.tls_worker_key + keys.tls_worker_cert)
    node = [*clusters.GPUARRAYS, "worker", "--nworkers=1", f"--tls-ca-file={pem}"]
    env = clusters.environment("none", tmp_path, **PATIENT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with clusters.scheduler(security=keys) as client:
        node += [f"--tls-cert={pem}", client.scheduler.address]
        with clusters.started(node, env=env, **pipes) as process:
            assert process.stdout.readline()
            client.run(stick)
            process.terminate()
            _, errors = process.communicate(timeout=60)
        clusters.until(lambda: not client.nthreads())
    assert (errors, caplog.messages) == ("", [])
