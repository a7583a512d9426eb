"""OpenCL drivers, which pip does not install."""

import importlib
import os

import pytest

from gpuarrays.errors import DeviceError
from gpuarrays.kernels import OpenCLKernel

PLATFORMS = ["portable", pytest.param("nvidia", marks=pytest.mark.gpu)]
BROKEN_POCL = {"POCL_EXTRA_BUILD_FLAGS": "-Dkernel=?", "PYOPENCL_CTX": "portable"}
"""The environment of a process whose driver lists a device, and builds no kernel for it."""


def need(request, platform, *modules):
    """A queue on that platform. Without one the test skips, unless the run was to have it."""
    try:
        for module in ("pyopencl", *modules):
            importlib.import_module(module)
        return OpenCLKernel("kernel void k() {}", "k", {}, platform=platform).queue
    except (ModuleNotFoundError, DeviceError) as error:
        reason = str(error)
    on_gpu = request.node.get_closest_marker("gpu")
    required = request.config.getoption("--gpu") if on_gpu else os.getenv("GPUARRAYS_TEST_OPENCL")
    return (pytest.fail if required else pytest.skip)(reason)
