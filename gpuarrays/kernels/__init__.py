"""Your own CUDA C and OpenCL C kernels, launched directly or over the blocks of an array."""

from gpuarrays.kernels.cuda import CudaKernel
from gpuarrays.kernels.kernel import Kernel
from gpuarrays.kernels.opencl import OpenCLKernel
from gpuarrays.kernels.parameters import Length, ReadOnly, ReadWrite, WriteOnly
from gpuarrays.kernels.reports import DeviceReport, KernelReport

__all__ = [
    "CudaKernel",
    "DeviceReport",
    "Kernel",
    "KernelReport",
    "Length",
    "OpenCLKernel",
    "ReadOnly",
    "ReadWrite",
    "WriteOnly",
]
