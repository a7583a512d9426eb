"""Loading CuPy."""

import uuid

import pytest

import gpuarrays as ga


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
