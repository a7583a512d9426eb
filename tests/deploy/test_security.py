"""`ga.cluster` lets in its owner's programs with no set-up, and nobody else's."""

import asyncio
import os
import re
import shutil
import signal
import socket
import ssl
import stat
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit

import dask
import distributed
import numpy as np
import psutil
import pytest
import zarr
from distributed import Client, Security
from distributed.comm import connect, get_address_host_port
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.deploy.join import find_scheduler
from gpuarrays.deploy.keys import find_key
from gpuarrays.errors import ArgumentError, ClusterError
from tests.support import ROOT, clusters, files

ONE = {"device": "cpu", "n_workers": 1}
QUIET = ONE | {"dashboard_address": None}
ROUTES = ["/", "/status", "/status/ws", "/gpu", "/metrics", "/health", "/json/identity.json"]
ROUTES += ["/info/main/workers.html", "/info/main/logs.html", "/eventstream", "/api/v1"]


@pytest.fixture(autouse=True)
def keys(tmp_path, monkeypatch):
    """The folder of this test's keys."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/gpuarrays/clusters"


def status_of(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return response.status
    except HTTPError as error:
        return error.code


def listening(*processes):
    found = (each for process in processes for each in process.net_connections())
    return {each.laddr.port for each in found if each.status == psutil.CONN_LISTEN}


def family_of(client):
    workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
    return [*workers, *(worker.parent() for worker in workers)]


def greet(address, context=None):
    async def call():
        await (await connect(address, 5, ssl_context=context)).close()

    asyncio.run(call())


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.slow
@pytest.mark.parametrize("dashboard", ["127.0.0.1:0", None])
def test_no_port_serves_a_program_without_the_key(dashboard):
    other = Security.temporary().get_connection_args("client")["ssl_context"]
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in (anonymous, other):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    before = listening(psutil.Process())
    with ga.cluster(dashboard_address=dashboard, **ONE) as client:
        (worker,) = client.scheduler_info()["workers"].items()
        comms = [client.scheduler.address, worker[0], worker[1]["nanny"]]
        comms = {get_address_host_port(address)[1] for address in comms}
        link = urlsplit(client.dashboard_link)
        pages = {link.port: 403, worker[1]["services"]["dashboard"]: 404}
        assert listening(psutil.Process(), *family_of(client)) - before == {*comms, *pages}
        for port in comms:
            for scheme, context in [("tcp", None), ("tls", anonymous), ("tls", other)]:
                with pytest.raises(OSError):  # noqa: PT011
                    greet(f"{scheme}://127.0.0.1:{port}", context)
        wrong = [f"/{'0' * 32}/metrics", link.path[:32] + "/metrics", "/%C3%A9"]
        for port, refusal in pages.items():
            assert {status_of(f"http://127.0.0.1:{port}{to}") for to in ROUTES + wrong} == {refusal}
        assert status_of(f"http://{link.netloc}/sitemap.json") == 403
        assert status_of(client.dashboard_link.replace("/status", "/json/counts.json")) == 200
        assert client.submit(abs, -1).result() == 1


def test_keys_and_scratch_are_private_and_go_with_the_cluster(keys, tmp_path):
    (shared := tmp_path / "dask-scratch-space").mkdir()
    (shared / "planted.py").touch()
    mask = os.umask(0)
    try:
        with dask.config.set({"temporary-directory": tmp_path}), ga.cluster(**QUIET) as client:
            (key,) = keys.iterdir()
            assert (mode_of(keys), mode_of(key)) == (0o700, 0o600)
            secrets = key.read_text().splitlines()[3], client.dashboard_link.split("/")[-2]
            for process in family_of(client):
                shown = f"{process.cmdline()}{process.environ()}"
                assert not any(secret in shown for secret in secrets)
            (own,) = tmp_path.glob("gpuarrays-*")
            scratch = [*client.run(lambda dask_worker: dask_worker.local_directory).values()]
            scratch += [
                client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.local_directory)
            ]
            assert mode_of(own) == 0o700
            assert all(own in Path(folder).parents for folder in scratch)
            with pytest.raises(ModuleNotFoundError):
                client.submit(__import__, "planted").result()
            found = (c.laddr for each in family_of(client) for c in each.net_connections("unix"))
            (sockets,) = {Path(path).parent for path in found if path}
            assert mode_of(sockets) == 0o700
    finally:
        os.umask(mask)
    assert not any(each.exists() for each in (key, sockets, *map(Path, scratch)))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["open", "link", "file"])
def test_a_folder_that_is_not_private_is_not_used(how, keys, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir(0o700)
    keys.parent.mkdir(parents=True)
    for taken in (keys, tmp_path / f"gpuarrays-{os.geteuid()}"):
        if how == "open":
            taken.mkdir()
            taken.chmod(0o777)
        else:
            taken.symlink_to(elsewhere) if how == "link" else taken.touch()
    with ga.cluster(local_directory=tmp_path, **QUIET) as client:
        (scratch,) = client.run(lambda dask_worker: dask_worker.local_directory).values()
        assert mode_of(Path(scratch).parents[1]) == 0o700
        assert not [*taken.glob("*"), *keys.glob("*")]
        with Client(client.scheduler.address, set_as_default=False) as second:
            assert second.submit(abs, -1).result() == 1


@pytest.mark.slow
def test_the_owners_clients_get_in():
    def inside(address):
        with distributed.worker_client() as own, Client(address, set_as_default=False) as plain:
            found = [each.submit(abs, -1) for each in (own, plain, distributed.get_client())]
            return [each.result() for each in found]

    script = """
        import sys, gpuarrays, distributed
        with distributed.Client(sys.argv[1]) as client:
            print(client.submit(abs, -2).result())
    """
    with ga.cluster(**QUIET) as client:
        address = client.scheduler.address
        with Client(address, set_as_default=False) as second:
            assert second.submit(inside, address).result() == [1, 1, 1]
        client.restart()
        assert clusters.run_script(script, None, address.replace("127.0.0.1", "localhost")) == "2\n"
        with pytest.raises(ClusterError, match=f"connect to '{address}'"):
            Client(address.replace("tls", "tcp"))


@pytest.mark.slow
def test_the_owners_commands_get_in_even_by_a_tcp_address(tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    node = [
        *clusters.GPUARRAYS,
        "worker",
        f"tcp://127.0.0.1:{port}",
        "--nworkers=1",
        "--device=cpu",
    ]
    convert = [*clusters.GPUARRAYS, "convert", path, tmp_path / "a.zarr", "--device=cpu"]
    with clusters.started(node, stdout=subprocess.PIPE) as process:
        with ga.cluster(scheduler_port=port, **QUIET) as client:
            assert f"has joined tls://127.0.0.1:{port}" in process.stdout.readline()
            subprocess.run([*convert, f"--scheduler=localhost:{port}"], check=True)
            first, second = client.nthreads()
            block = client.submit(np.arange, 10**6, workers=first)
            assert client.submit(np.sum, block, workers=second).result() == 499_999_500_000
            for each in client.scheduler_info()["workers"].values():
                assert status_of(f"http://127.0.0.1:{each['services']['dashboard']}/metrics") == 404
        assert process.wait(60) == 0
    assert_array_equal(zarr.open_array(tmp_path / "a.zarr/0", mode="r"), pixels.transpose(2, 0, 1))


@pytest.mark.slow
def test_a_command_without_the_key_is_told_at_once(keys, tmp_path, monkeypatch):
    with ga.cluster(**QUIET) as client:
        (key,), address = keys.iterdir(), client.scheduler.address
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
        for scheme in ("tls", "tcp"):
            start = time.monotonic()
            with pytest.raises(ClusterError, match="found only by its owner"):
                find_scheduler(address.replace("tls", scheme), Security(), "client", 200)
            assert time.monotonic() - start < 20
        copied = Security(tls_ca_file=str(key), tls_worker_cert=str(key))
        assert find_scheduler(address, copied, "worker", 60) == (address, copied)


@pytest.mark.slow
def test_what_a_killed_cluster_leaves_misleads_nobody(keys):
    script = """
        import time, gpuarrays as ga
        client = ga.cluster(device="cpu", n_workers=1, dashboard_address=None)
        print(client.scheduler.address, flush=True)
        time.sleep(600)
    """
    with clusters.started(clusters.python(script), stdout=subprocess.PIPE) as process:
        address = process.stdout.readline().strip()
        family = psutil.Process(process.pid).children(recursive=True)
        (socket_file,) = {c.laddr for each in family for c in each.net_connections("unix")} - {""}
        assert find_key(address)
        process.send_signal(signal.SIGKILL)
        clusters.until(lambda: clusters.have_ended(family))
    (stale,) = keys.iterdir()
    assert not Path(socket_file).parent.exists()
    with clusters.scheduler(scheduler_port=get_address_host_port(address)[1]) as plain:
        assert find_scheduler(plain.scheduler.address, Security(), "client", 60)[0][:4] == "tcp:"
    with ga.cluster(**QUIET):
        assert not stale.exists()


def test_keys_of_other_machines_are_told_apart(keys):
    keys.mkdir(0o700, parents=True)
    for name in ("a_b_127.0.0.1_8786", "c_192.0.2.1_8786", "d_192.0.2.2_8786"):
        (keys / f"{name}.pem").touch()
    assert find_key("192.0.2.2:8786")[1].tls_ca_file == str(keys / "d_192.0.2.2_8786.pem")
    for address in ("127.0.0.1:8786", "192.0.2.1:786", "ucx://192.0.2.1:8786", "inproc://a/1/2"):
        assert find_key(address) is None


@pytest.mark.slow
@pytest.mark.parametrize("long_path", [False, True])
def test_blocks_go_round_tls_if_a_socket_can_be_made(device, long_path, tmp_path, monkeypatch):
    def families(server, peer):
        return {comm.stream.socket.family for comm in server.rpc.available[peer]} or {None}

    if long_path:
        (folder := tmp_path / ("long" * 30)).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
    store = clusters.Store.write(tmp_path / "a.zarr")
    with ga.cluster(device=device.device, n_workers=2, dashboard_address=None) as client:
        first, second = client.nthreads()
        blocks = client.persist(device.open(store.path)[0], workers=first)
        assert_array_equal(
            device.host(client.compute(~blocks, workers=second).result()), ~store.values
        )
        used = client.run(lambda dask_worker: families(dask_worker, first), workers=[second])[
            second
        ]
        used |= client.run_on_scheduler(lambda dask_scheduler: families(dask_scheduler, second))
    assert used == {socket.AF_INET if long_path else socket.AF_UNIX}


@pytest.mark.slow
def test_the_way_back(keys):
    with ga.cluster(security=False, **ONE) as client:
        (worker,) = client.scheduler_info()["workers"].values()
        greet(client.scheduler.address)
        assert re.fullmatch(r"http://127.0.0.1:\d+/status", client.dashboard_link)
        assert status_of(client.dashboard_link) == 200
        assert status_of(f"http://127.0.0.1:{worker['services']['dashboard']}/health") == 200
    assert not keys.exists()
    for wrong in ({"host": "tcp://127.0.0.1"}, {"security": "yes"}):
        with pytest.raises(ArgumentError, match="security"):
            ga.cluster(**wrong)


@pytest.mark.slow
@pytest.mark.parametrize("given", ["argument", "settings"])
def test_keys_of_ones_own(given, keys, tmp_path):
    own = Security.temporary()
    (pem := tmp_path / "own.pem").write_text(own.tls_client_key + own.tls_client_cert)
    roles = ("client", "scheduler", "worker")
    settings = {f"distributed.comm.tls.{role}.cert": str(pem) for role in roles}
    settings |= {
        "distributed.comm.tls.ca-file": str(pem),
        "distributed.comm.require-encryption": True,
    }
    options = QUIET | {"security": own} if given == "argument" else QUIET
    with dask.config.set(settings if given == "settings" else {}), ga.cluster(**options) as client:
        with Client(client.scheduler.address, security=own, set_as_default=False) as second:
            assert second.submit(abs, -1).result() == 1
        assert status_of(f"http://{urlsplit(client.dashboard_link).netloc}/health") == 403
    assert not keys.exists()


def test_the_link_follows_dasks_template():
    template = {"distributed.dashboard.link": "/user/me/proxy/{port}/status"}
    with dask.config.set(template), ga.cluster(**QUIET) as client:
        port, secret = re.fullmatch(
            r"/user/me/proxy/(\d+)/(\w+)/status", client.dashboard_link
        ).groups()
        assert status_of(f"http://127.0.0.1:{port}/{secret}/health") == 200
        assert re.findall(r'href="(.*?)"', client._repr_html_()) == [client.dashboard_link]


BROWSE = """
    import sys, gpuarrays as ga
    from playwright.sync_api import sync_playwright
    from tests.support import browser

    with ga.cluster() as client, sync_playwright() as driver:
        flags = browser._QUIET.split()
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        chromium = driver.chromium.launch(executable_path=sys.argv[1], args=flags)
        page = chromium.new_page(viewport={"width": 1600, "height": 900})
        page.set_default_timeout(100_000)
        refused = []
        page.on("response", lambda each: each.status == 403 and refused.append(each.url))
        has = '''text => window.Bokeh?.documents.some(document => [...document.all_models].some(
            model => model.data && JSON.stringify(Object.values(model.data)).includes(text)))'''
        (worker,) = client.nthreads()

        page.goto(client.dashboard_link)
        page.wait_for_function(has, arg=worker)
        kept = client.submit(abs, -1, key="absolute")  # It can reach the page only by websocket.
        page.wait_for_function(has, arg="absolute")
        page.goto(client.dashboard_link.replace("/status", "/gpu"))
        page.wait_for_function(has, arg=worker)
        page.get_by_role("link", name="Info", exact=True).first.click()
        page.get_by_role("link", name=worker).first.click()
        page.wait_for_url("**/info/worker/**")
        page.goto(client.dashboard_link.removesuffix("status"))
        page.wait_for_function(has, arg=worker)
        print([url for url in refused if not url.endswith("/favicon.ico")])
"""


@pytest.mark.slow
def test_the_dashboard_in_a_browser(tmp_path):
    for module in ("bokeh", "playwright"):
        pytest.importorskip(module)
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on the PATH")
    result = clusters.attempt_script(BROWSE, clusters.environment("stand-in", tmp_path), chromium)
    assert (result.returncode, result.stdout) == (0, "[]\n"), result.stderr


@pytest.mark.slow
def test_the_slurm_job_is_closed_too(tmp_path):
    """Its lines run as written, with stand-ins for srun and the host's name."""
    if not shutil.which("openssl"):
        pytest.skip("there is no openssl on the PATH")
    text = (ROOT / "docs/clusters.md").read_text()
    (job,) = re.findall(r"```bash\n(.*?)```", text, re.S)
    first = f"""
        hostname() {{ echo 127.0.0.1; }}
        srun() {{ shift; "$@" --device cpu --nworkers 1; }}
        dask() {{ exec {sys.executable} -m dask "$@"; }}
        gpuarrays() {{ {sys.executable} -m gpuarrays "$@"; }}
    """
    (tmp_path / "scans").mkdir()
    files.jpeg_tiff(tmp_path / "scans/a.svs")
    command = ["bash", "-c", f"{first}\n{job}\necho finished; read -r"]
    env = clusters.environment("none", tmp_path, SLURM_CPUS_PER_TASK="1")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with clusters.started(command, cwd=tmp_path, env=env, **pipes) as process:
        assert "finished\n" in process.stdout
        answers = []
        for port in listening(*psutil.Process(process.pid).children(recursive=True)):
            try:
                answers.append({status_of(f"http://127.0.0.1:{port}{to}") for to in ROUTES})
            except OSError:
                answers.append("hangs up")
        process.communicate("\n", 60)
    assert sorted(map(str, answers)) == ["hangs up"] * 3 + ["{404}"] * 2
    assert process.returncode == 0
    assert len([*tmp_path.glob("converted/*/zarr.json")]) == 1
