import os
import shutil
import signal
import tracemalloc
import zlib
from collections import defaultdict
from pathlib import Path

import dask
import hypothesis
import numpy as np
import pytest

import gpuarrays as ga
from gpuarrays.runtime.gpus import why_no_gpu
from tests.support import shim
from tests.support.backends import Backend

pytest_plugins = ["tests.support.servers"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# A background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

QUICK_CASES = 4


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail, not skip, if there is no GPU")
    parser.addoption(
        "--quick",
        action="store_true",
        help=f"leave out tests marked slow, and all but {QUICK_CASES} cases of each other test",
    )
    parser.addoption(
        "--sanitizer",
        choices=["memcheck", "racecheck"],
        help="suit this tool of compute-sanitizer: see docs/development.md",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--quick"):
        return
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        if not item.get_closest_marker("slow"):
            cases[item.function, bool(item.get_closest_marker("gpu"))].append(item)
    kept = {item for each in cases.values() for item in each[:QUICK_CASES]}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if reason := why_no_gpu():
        (pytest.fail if item.config.getoption("--gpu") else pytest.skip)(f"no GPU: {reason}")
    if tool := item.config.getoption("--sanitizer"):
        _suit_the_sanitizer(tool, item.function)


def _suit_the_sanitizer(tool, test):
    import cupy

    if tool == "memcheck":
        cupy.cuda.set_allocator(_allocate_alone)
    dask.config.set(num_workers=1)
    # A test's own `@settings` would override a profile.
    if own := getattr(test, "_hypothesis_internal_use_settings", None):
        test._hypothesis_internal_use_settings = hypothesis.settings(own, max_examples=5)


def _allocate_alone(size):
    from cupy import cuda

    try:
        return cuda.MemoryPointer(cuda.Memory(size), 0)
    except cuda.runtime.CUDARuntimeError as error:
        raise cuda.memory.OutOfMemoryError(size, 0) from error


def _backend(name, monkeypatch):
    if name == "cuda":
        import cupy

        return Backend("cuda", cupy)
    if name == "shim":
        if not shutil.which("g++"):
            pytest.skip("the host shim needs g++")
        shim.install(monkeypatch)
    return Backend("cpu" if name == "cpu" else "cuda", np)


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", CUDA])
def device(request, monkeypatch):
    """Each real device."""
    return _backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "shim", CUDA])
def reader(request, monkeypatch):
    """Each way to work: on the host, by the kernels' source on the host, and on the GPU."""
    return _backend(request.param, monkeypatch)


@pytest.fixture(params=["shim", CUDA])
def kernels(request, monkeypatch):
    """Each way to run the kernels."""
    return _backend(request.param, monkeypatch)


@pytest.fixture
def no_help_from_the_host():
    with dask.config.set({"gpuarrays.fallback.codec": "raise"}):
        yield


@pytest.fixture
def reads(monkeypatch):
    """The name of the level, and the region, of each read that the test makes."""
    made, read = [], ga.reader.read

    def note(file, level, region, *others):
        made.append((level.name, region))
        return read(file, level, region, *others)

    monkeypatch.setattr("gpuarrays.reader.read", note)
    return made


@pytest.fixture
def peak_memory(device, request):
    """As `peak_device_memory`, on either device. It counts from when it is requested."""
    if device.device == "cuda":
        yield request.getfixturevalue("peak_device_memory")
    else:
        tracemalloc.start()
        yield lambda: tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


@pytest.fixture
def peak_device_memory():
    """A function that gives the most bytes that CuPy arrays made in the test held at once."""
    import cupy

    pool, sizes = cupy.cuda.MemoryPool(), [0]

    def allocate(size):
        memory = pool.malloc(size)
        sizes.append(pool.used_bytes())
        return memory

    cupy.cuda.set_allocator(allocate)
    yield lambda: max(sizes)
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("GPUARRAYS_TEST_DATA")):
        pytest.skip("GPUARRAYS_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    path = tmp_path_factory.mktemp("sample") / "sample.tif"
    ga.write_sample(path)
    return path
