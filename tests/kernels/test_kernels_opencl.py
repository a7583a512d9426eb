"""OpenCL's devices, queues and arrays, and the manual's examples."""

import os
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, DeviceError, KernelError
from gpuarrays.kernels import Length, OpenCLKernel, ReadOnly, ReadWrite, WriteOnly, opencl_devices
from tests.support import ROOT, clusters, drivers

cl = pytest.importorskip("pyopencl")
arrays = pytest.importorskip("pyopencl.array")

ADD = "kernel void add(constant int* x, global int* y) { y[get_global_id(0)] += x[0]; }"


def add(**options):
    takes = {"x": ReadOnly("i4"), "y": ReadWrite("i4")}
    return OpenCLKernel(ADD, "add", takes, size=Length("y"), **options)


@pytest.fixture(params=drivers.PLATFORMS)
def queue(request):
    return cl.CommandQueue(cl.Context([drivers.need(request, request.param).device]))


@pytest.fixture
def pocl(request):
    return drivers.need(request, "portable").device.platform


def test_pyopencl_arrays_are_used_in_place(queue, monkeypatch):
    x, y = arrays.to_device(queue, np.int32([5])), arrays.to_device(queue, np.zeros(4096, "i4"))
    kernel = add(queue=queue)
    with monkeypatch.context() as patch:
        for name in ("Buffer", "enqueue_copy"):
            patch.delattr(cl, name)
        kernel.launch(x, y)
    kernel.launch(np.int32([1]), y[1024:1031])
    assert kernel.queue is queue
    np.testing.assert_array_equal(y.get(), np.repeat([5, 6, 5], [1024, 7, 3065]))
    with pytest.raises(ArgumentError, match="y starts 4 bytes into"):
        kernel.launch(x, y[1:])
    with pytest.raises(ArgumentError, match="x and y share memory"):
        kernel.launch(y[:1], y)
    with pytest.raises(ArgumentError, match="another OpenCL context"):
        add(platform=queue.device.platform.name).launch(x, y)
    with pytest.raises(ArgumentError, match="which CUDA cannot use"):
        ga.kernels.CudaKernel(ADD, "add", {"y": ReadWrite("i4")}, size=1).launch(y)


def test_work_on_an_arrays_own_queue_comes_first(queue):
    y = arrays.to_device(cl.CommandQueue(queue.context), np.zeros(1 << 22, "i4"))
    for value in range(20):
        cl.enqueue_fill_buffer(y.queue, y.data, np.int32(value), 0, y.nbytes)
    add(queue=queue).launch(np.int32([1]), y)
    assert np.unique(y.get()).tolist() == [20]


def test_a_queue_pickles_as_its_device(queue):
    copy = pickle.loads(pickle.dumps(add(queue=queue)))
    assert copy.queue.device == queue.device
    assert copy.queue is add(platform=queue.device.platform.name, device=0).queue


@pytest.mark.parametrize("time_limit", [None, 1])
def test_without_a_group_no_thread_is_past_the_end(queue, time_limit):
    y = arrays.to_device(queue, np.zeros(2048, "i4"))
    add(queue=queue).launch(np.int32([1]), y, size=1009, time_limit=time_limit)
    np.testing.assert_array_equal(y.get(), np.arange(2048) < 1009)


def test_a_group_that_the_source_requires(queue):
    source = """kernel __attribute__((reqd_work_group_size(4, 1, 1)))
      void k(global const int* x, global int* sums) {
        local int part[4];
        part[get_local_id(0)] = x[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        if (!get_local_id(0)) sums[get_group_id(0)] = part[0] + part[1] + part[2] + part[3];
      }"""
    takes = {"x": ReadOnly("i4"), "sums": WriteOnly("i4")}
    x, sums = np.arange(4000, dtype="i4"), np.empty(1000, "i4")
    OpenCLKernel(source, "k", takes, size=4000, queue=queue).launch(x, sums, time_limit=1)
    np.testing.assert_array_equal(sums, x.reshape(-1, 4).sum(1))
    with pytest.raises(KernelError, match=r"k failed on .*WORK_GROUP_SIZE"):
        OpenCLKernel(source, "k", takes, size=4000, group=8, queue=queue).launch(x, sums)


def test_typedefs_are_held_to_the_declarations(queue):
    source = """typedef REAL real; typedef ulong uint64; typedef float2 pair;
      typedef struct { int x, y; } point;
      kernel void k(global real* a, global const uint64* b, pair c, global const point* d, real e) {
        *a = *b + c.y + d->y + e;
      }"""
    takes = {"a": WriteOnly("f4"), "b": ReadOnly("u8"), "c": "c8", "d": ReadOnly("i4"), "e": "f4"}

    def kernel(real, **change):
        return OpenCLKernel(source, "k", takes | change, size=1, macros={"REAL": real}, queue=queue)

    kernel("float").launch(out := np.zeros(1, "f4"), np.uint64([1]), 2j, np.int32([0, 4]), 8)
    assert out[0] == 15
    doubled = "#define float double\ntypedef float real; kernel void k(global real* a) {}"
    OpenCLKernel(doubled, "k", {"a": WriteOnly("f8")}, queue=queue).report()
    for real in ("double", "int"):
        with pytest.raises(KernelError, match=r":\nparameter 1 .*\nparameter 5 .*$"):
            kernel(real).report()
    with pytest.raises(KernelError, match=r":\nparameter 2 .*\nparameter 3 .*$"):
        kernel("float", b=ReadOnly("i8"), c="f8").report()


def test_the_choice_among_platforms(monkeypatch):
    def platform(name, *kinds):
        devices = [SimpleNamespace(name=f"{name} {n}", type=kind) for n, kind in enumerate(kinds)]
        return SimpleNamespace(name=name, get_devices=lambda: devices)

    cpu, gpu = cl.device_type.CPU, cl.device_type.GPU
    platforms = [platform("Acme", cpu), platform("Acme Graphics", gpu, gpu)]
    faults = {}
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    monkeypatch.setattr(opencl_devices, "_queue_on", lambda device: device.name)
    monkeypatch.setattr(opencl_devices, "_fault_of", lambda device: faults.get(device.name))
    monkeypatch.setattr(opencl_devices, "_chosen_queue", opencl_devices._chosen_queue.__wrapped__)
    assert add(platform="Acme", device=0).queue == "Acme 0"
    assert add(platform="acm").queue == "Acme Graphics 0"
    assert add(device=1).queue == "Acme Graphics 1"
    faults["Acme Graphics 0"] = "no compiler"
    assert add().queue == "Acme Graphics 1"
    faults["Acme Graphics 1"] = "no compiler"
    assert add().queue == "Acme 0"
    with pytest.raises(DeviceError, match=r"Acme Graphics 0 cannot build .*no compiler"):
        add(platform="graphics").report()


def test_a_driver_that_builds_nothing_is_blamed_and_not_the_source(pocl):
    script = """
        import pyopencl as cl
        from gpuarrays.errors import DeviceError
        from gpuarrays.kernels import OpenCLKernel

        pocl = next(each for each in cl.get_platforms() if "Port" in each.name)
        queue = cl.CommandQueue(cl.Context(pocl.get_devices()))
        for choice in ({"platform": "portable"}, {"queue": queue}):
            try:
                OpenCLKernel("kernel void k() {}", "k", {}, **choice).report()
            except DeviceError as error:
                print(error)
    """
    printed = clusters.attempt_script(script, os.environ | drivers.BROKEN_POCL).stdout
    assert len(re.findall(r"cannot build an empty kernel \(.+\); .*pocl-opencl-icd", printed)) == 2


def test_with_no_driver_the_error_names_one(monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", list)
    with pytest.raises(DeviceError, match=r"no OpenCL device; .*apt install pocl-opencl-icd"):
        add(platform="any").report()


def test_the_choice_among_devices(pocl):
    script = """
        import os, sys
        from gpuarrays.errors import DeviceError
        from gpuarrays.kernels import OpenCLKernel

        def chosen(setting, **choice):
            os.environ["PYOPENCL_CTX"] = setting
            try:
                return OpenCLKernel("kernel void k() {}", "k", {}, **choice).queue.device
            except DeviceError as error:
                return str(error)

        import pyopencl
        pocl = pyopencl.get_platforms()[number := int(sys.argv[1])]
        first, second = pocl.get_devices()
        assert chosen("port") == chosen(f"{number}:0,1") == first
        assert chosen("port:1", platform="port") == first
        assert chosen(f"{number}:1") == chosen(f"PORT:{second.name[:5]}") == second
        assert chosen("", platform=number, device=1) == chosen("x", device=second.name) == second
        assert "PYOPENCL_CTX='port:2'" in chosen("port:2")
        assert f"{number}:1 is {second.name!r}" in chosen("", platform="absent")
        print([d.index for d in OpenCLKernel.devices() if d.platform == pocl.name])
    """
    env = os.environ | {"POCL_DEVICES": "basic pthread"}
    platforms = cl.get_platforms()
    printed = clusters.run_script(script, env, platforms.index(pocl), timeout=120)
    assert printed == f"{[0, 1] * sum(each.name == pocl.name for each in platforms)}\n"


def test_wrong_choices(queue):
    for options in ({"queue": 0}, {"queue": queue, "device": 0}, {"device": -1}, {"platform": 1.0}):
        with pytest.raises(ArgumentError):
            add(**options)
    with pytest.raises(DeviceError, match="no OpenCL device answers to platform=None, device=99"):
        add(device=99).report()


def test_a_forked_child_works_or_is_told_why_not(pocl):
    script = """
        import os, signal, warnings
        import numpy as np
        from gpuarrays.errors import DeviceError
        from gpuarrays.kernels import OpenCLKernel, WriteOnly

        warnings.simplefilter("ignore")
        source, takes = "kernel void k(global int* x) { *x = 7; }", {"x": WriteOnly("i4")}
        kernel = OpenCLKernel(source, "k", takes, size=1, platform="portable")

        def run():
            try:
                kernel.launch(x := np.zeros(1, "i4"))
                print(x[0], flush=True)
            except DeviceError as error:
                print("spawn" in str(error), flush=True)

        for _ in range(2):
            if not (child := os.fork()):
                signal.alarm(60)
                run()
                os._exit(0)
            os.waitpid(child, 0)
            run()
    """
    assert clusters.run_script(script, os.environ).split() == ["7", "7", "True", "7"]


def test_the_examples_of_the_manual(device, sample, tmp_path, request, monkeypatch, capsys):
    drivers.need(request, None)
    text = (ROOT / "docs/kernels.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ga, "open", lambda path, real=ga.open: real(sample, device=device.device))
    names = {}
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, names)
    green = device.host(names["green"]).astype("f4")
    expected = np.hypot(*(ndimage.correlate1d(green, [-0.5, 0, 0.5], axis) for axis in (0, 1)))
    for name in ["edges", "cuda_edges"][: 1 + (device.device == "cuda")]:
        np.testing.assert_allclose(device.host(names[name]), expected, rtol=1e-5)
    np.testing.assert_allclose(names["out"][1:-1, 1:-1], expected[1:511, 1:511], rtol=1e-5)
    assert "1.0\nKernelReport(name='slope'" in capsys.readouterr().out
