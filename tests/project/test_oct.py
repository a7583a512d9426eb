"""The example that joins a kernel to an FFT."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.fft

import gpuarrays as ga
from examples.oct import spectra, with_cuda
from gpuarrays.fft import cufft
from gpuarrays.kernels import CudaKernel, OpenCLKernel
from tests.support import ROOT, drivers

RECORDED = spectra.record(37)


def assert_right(profiles):
    expected = spectra.reference(RECORDED)
    np.testing.assert_allclose(profiles, expected, atol=spectra.TOLERANCE * abs(expected).max())
    np.testing.assert_array_equal(abs(profiles).argmax(1), spectra.mirror_depths(len(RECORDED)))


def run(module, **variables):
    command = [sys.executable, "-m", f"examples.oct.{module}"]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, text=True)


def spy(monkeypatch, owner, name, note):
    original = getattr(owner, name)

    def call(*args, **kwargs):
        note(*args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, call)


def test_resampling_sharpens_the_peak():
    plain = abs(np.fft.rfft(spectra.WINDOW * RECORDED)).max(1)
    assert (abs(spectra.reference(RECORDED)).max(1) > 1.5 * plain).all()


@pytest.mark.parametrize("platform", drivers.PLATFORMS)
def test_reikna_transforms_the_buffer_that_the_kernel_wrote(platform, request, monkeypatch):
    queue = drivers.need(request, platform, "reikna")
    import pyopencl as cl

    from examples.oct import with_opencl

    on_device, written, copied = with_opencl.to_device(queue, RECORDED), [], []
    spy(monkeypatch, OpenCLKernel, "_run", lambda _, values, *__: written.append(values["fringes"]))
    spy(monkeypatch, cl, "enqueue_copy", lambda *args: copied.append(args))
    profiles = with_opencl.depth_profiles(on_device)
    assert [each.data for each in written] == [profiles.data]
    assert (profiles.queue, copied) == (queue, [])
    assert_right(profiles.get()[:, :1025])


@pytest.mark.parametrize("platform", drivers.PLATFORMS)
def test_the_opencl_script(platform, request):
    drivers.need(request, platform, "reikna")
    assert run("with_opencl", PYOPENCL_CTX=platform).startswith("1000 profiles differ")


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["eager", "file", "persisted"])
def test_cufft_reads_the_memory_that_the_kernel_wrote(form, tmp_path, monkeypatch):
    import cupy

    RECORDED.tofile(path := tmp_path / "spectra.raw")
    lazy = ga.from_raw(path, RECORDED.shape, "int16", device="cuda", chunks=(10, 2048))
    given = {"eager": cupy.asarray(RECORDED), "file": lazy, "persisted": lazy.persist()}[form]
    written, read = [], []  # They keep the arrays, so that no address is used twice.
    spy(monkeypatch, CudaKernel, "_run", lambda _, values, *__: written.append(values["fringes"]))
    spy(monkeypatch, cufft, "_execute", lambda kind, length, data, *_: read.append(data))
    assert_right(np.asarray(ga.to_numpy(with_cuda.depth_profiles(given))))
    assert len(read) == getattr(given, "npartitions", 1)
    assert sorted(each.data.ptr for each in read) == sorted(each.data.ptr for each in written)


@pytest.mark.parametrize("form", ["eager", "file", "persisted"])
def test_nothing_copies_between_a_kernel_and_a_transform(form, tmp_path, monkeypatch):
    """The same on the host, with a kernel that only notes where it would write."""
    RECORDED.tofile(path := tmp_path / "spectra.raw")
    lazy = ga.from_raw(path, RECORDED.shape, "int16", device="cpu", chunks=(10, 2048))
    given = {"eager": RECORDED, "file": lazy, "persisted": lazy.persist()}[form]
    written, read = [], []
    monkeypatch.setattr(
        CudaKernel, "_run", lambda _, values, *__: written.append(values["fringes"])
    )
    spy(monkeypatch, scipy.fft, "rfft", lambda data, *_: read.append(data))
    np.asarray(with_cuda.depth_profiles(given))
    assert len(read) == getattr(given, "npartitions", 1)
    assert sorted(each.ctypes.data for each in read) == sorted(each.ctypes.data for each in written)


@pytest.mark.gpu
def test_the_cuda_script():
    assert run("with_cuda").count("1000 profiles differ") == 2
