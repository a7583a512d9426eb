"""Loading CuPy."""

import importlib
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuarrays as ga
from gpuarrays.runtime.gpus import load_cupy


@pytest.mark.gpu
def test_threads_that_need_the_same_new_kernel_compile_it_once(sample, monkeypatch):
    import cupy

    level = ga.open(sample, device="cuda", chunks=1024)[0]
    word, compiled = f"v{uuid.uuid4().hex}", []
    compile_source = cupy.cuda.compiler._compile_using_nvrtc_no_warning

    def counting(source, *args, **kwargs):
        compiled.append(word in source)
        return compile_source(source, *args, **kwargs)

    monkeypatch.setattr(cupy.cuda.compiler, "_compile_using_nvrtc_no_warning", counting)
    kernel = cupy.ElementwiseKernel("uint8 x", f"uint8 {word}", f"{word} = x")
    level.map_blocks(lambda block: kernel(block), meta=level._meta).compute(num_workers=8)
    assert sum(compiled) == 1


def test_only_different_kernels_compile_side_by_side(monkeypatch):
    cupy, both = importlib.import_module("tests.support.stand_in.cupy"), threading.Barrier(2)
    running = []

    def compile_module(source):
        running.append(source)
        both.wait(30)
        time.sleep(0.002)
        count = running.count(source)
        running.remove(source)
        return count

    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(cupy.cuda.compiler, "_compile_module_with_cache", compile_module)
    wrapped = load_cupy.__wrapped__().cuda.compiler._compile_module_with_cache
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(wrapped, "aaaabbbb")) == [1] * 8
