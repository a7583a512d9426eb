"""Where another library lacks an internal that gpuarrays needs, one clear error says so."""

import asyncio
import importlib
import re
import sys
from types import SimpleNamespace

import aiohttp
import dask
import dask.threaded
import distributed
import pytest
import tifffile
import tornado
from distributed.node import ServerNode

import gpuarrays as ga
from gpuarrays._util import process
from gpuarrays.deploy import closing, sockets
from gpuarrays.errors import ClusterError, MissingLibraryError
from gpuarrays.runtime.gpus import load_cupy
from gpuarrays.workers import install, local


def lacking(library, name, error=MissingLibraryError):
    version = tornado.version if library is tornado else library.__version__
    start = re.escape(f"{library.__name__.rpartition('.')[2]} {version} has no ")
    return pytest.raises(error, match=rf"{start}\S*{re.escape(name)}, which gpuarrays needs")


@pytest.mark.parametrize("kind", ["Client", "Scheduler", "Worker"])
def test_the_lists_of_instances(kind, monkeypatch):
    assert all(isinstance(each, getattr(distributed, kind)) for each in local.instances(kind))
    monkeypatch.setattr(distributed, kind, type(kind, (), {}))
    with lacking(distributed, f"{kind}._instances"):
        local.instances(kind)


def worker_without(missing):
    worker = SimpleNamespace()
    for path in set(install._PATCHED) - {missing}:
        owner, _, name = path.rpartition(".")
        setattr(vars(worker).setdefault(owner, SimpleNamespace()) if owner else worker, name, None)
    return worker


@pytest.mark.parametrize("path", install._PATCHED)
def test_the_parts_of_a_worker(path):
    with lacking(distributed, path):
        install._install_on(worker_without(path))


@pytest.mark.parametrize("key", ["result", "actual_exception", "exception", "exception_text"])
def test_the_outcome_of_a_task(key, monkeypatch):
    outcome = getattr(distributed.worker, "RunTaskSuccess" if key == "result" else "RunTaskFailure")
    monkeypatch.delitem(outcome.__annotations__, key)
    with lacking(distributed, key):
        install._install_on(worker_without(None))


def test_the_pool_of_connections(tmp_path):
    server = SimpleNamespace(periodic_callbacks={}, rpc=SimpleNamespace(active=0))
    with lacking(distributed, "rpc._connecting"):
        asyncio.run(closing.drain(server))
    with lacking(distributed, "rpc.connection_args"):
        sockets.connect_through(tmp_path, server)


def test_no_cluster_starts_if_its_dashboard_cannot_be_closed(monkeypatch):
    def start_another_kind(self, *_, **__):
        self.http_server = SimpleNamespace()

    monkeypatch.setattr(ServerNode, "start_http_server", start_another_kind)
    with lacking(tornado, "request_callback", ClusterError):
        ga.cluster(device="cpu")
    monkeypatch.delattr(ServerNode, "start_http_server")
    with lacking(distributed, "Scheduler.start_http_server", ClusterError):
        ga.cluster(device="cpu")


@pytest.mark.parametrize("name", ["default_pool", "pools", "pools_lock"])
def test_the_threads_of_dask(name, monkeypatch):
    monkeypatch.delattr(dask.threaded, name)
    with lacking(dask, name):
        process._forget_dask_threads()


def test_the_compiler_of_cupy(monkeypatch):
    cupy = importlib.import_module("tests.support.stand_in.cupy")
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.delattr(cupy.cuda.compiler, "_compile_module_with_cache")
    with lacking(cupy, "_compile_module_with_cache"):
        load_cupy.__wrapped__()


@pytest.mark.parametrize(
    ("kind", "flag"), [("TiffPage", "is_scanimage"), ("TiffFile", "is_ndtiff")]
)
def test_the_flags_of_a_tiff_file(kind, flag, monkeypatch, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", shape=(8, 8), dtype="u1")
    monkeypatch.delattr(getattr(tifffile, kind), flag)
    with lacking(tifffile, flag):
        ga.open(tmp_path / "a.tif", device="cpu")


def test_the_retries_of_a_session(monkeypatch, web):
    monkeypatch.setattr(aiohttp.ClientSession, "_retry_connection", property(None, print), False)
    unshared = {"skip_instance_cache": True}  # Or later tests would get the crippled session.
    with lacking(aiohttp, "_retry_connection"):
        ga.open(f"{web.url}/a.tif", device="cpu", storage_options=unshared)
