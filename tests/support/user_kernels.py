"""Small kernels for the tests of `ga.kernels`. Through macros, each is both CUDA and OpenCL."""

from dataclasses import dataclass

import dask.array as da
import numpy as np
import pytest

import gpuarrays as ga
from gpuarrays.kernels import CudaKernel, Length, OpenCLKernel, ReadOnly, ReadWrite, WriteOnly
from gpuarrays.kernels.cuda import full_text
from gpuarrays.runtime.kernel import COMPILE_OPTIONS

CUDA = {
    "KERNEL": "__global__",
    "GLOBAL": "",
    "ID(d)": "((d) == 0 ? blockIdx.x * blockDim.x + threadIdx.x"
    " : (d) == 1 ? blockIdx.y * blockDim.y + threadIdx.y : blockIdx.z * blockDim.z + threadIdx.z)",
    "GROUP(d)": "((d) == 0 ? blockIdx.x : (d) == 1 ? blockIdx.y : blockIdx.z)",
    "GROUPS(d)": "((d) == 0 ? gridDim.x : (d) == 1 ? gridDim.y : gridDim.z)",
    "THREADS_X": "(gridDim.x * blockDim.x)",
}
OPENCL = {
    "KERNEL": "kernel",
    "GLOBAL": "global",
    "ID(d)": "get_global_id(d)",
    "GROUP(d)": "get_group_id(d)",
    "GROUPS(d)": "get_num_groups(d)",
    "THREADS_X": "get_global_size(0)",
}

AXPY = """KERNEL void axpy(GLOBAL const float* x, GLOBAL float* y, int n, float a) {
  if (ID(0) < n) y[ID(0)] += a * x[ID(0)];
}"""
AXPY_TAKES = {"x": ReadOnly("f4"), "y": ReadWrite("f4"), "n": Length("y"), "a": "f4"}

CORRELATE = """KERNEL void correlate(GLOBAL const unsigned char* image, GLOBAL const float* weights,
                                     GLOBAL float* out, int h, int w, int c, int side) {
  const int x = ID(0), y = ID(1), r = side / 2;
  if (x < r || y < r || x >= w - r || y >= h - r) return;
  for (int k = 0; k < c; ++k) {
    float sum = 0;
    for (int i = 0; i < side * side; ++i)
      sum += weights[i] * image[((y + i / side - r) * w + x + i % side - r) * c + k];
    out[(y * w + x) * c + k] = sum;
  }
}"""
CORRELATE_TAKES = {
    "image": ReadOnly("u1"),
    "weights": ReadOnly("f4"),
    "out": WriteOnly("f4"),
    **{name: Length("image", axis) for axis, name in enumerate("hwc")},
    "side": Length("weights", 0),
}
WEIGHTS = np.random.default_rng(0).integers(-9, 9, (5, 5)).astype("f4")
HALO = {"depth": (2, 2, 0), "constants": {"weights": WEIGHTS}}
IMAGE = np.random.default_rng(1).integers(0, 256, (24, 32, 3), "u1")


PLACES = """KERNEL void k(GLOBAL int* out, int w, int h, int d) {
  if (ID(0) >= w || ID(1) >= h || ID(2) >= d) return;
  GLOBAL int* own = out + 7 * ((ID(2) * h + ID(1)) * w + ID(0));
  for (int i = 0; i < 3; ++i) own[i] += GROUP(i), own[3 + i] += GROUPS(i);
  own[6] += THREADS_X;
}"""
PLACES_TAKES = {"out": ReadWrite("i4")} | {n: Length("out", 2 - i) for i, n in enumerate("whd")}


DISAGREEMENTS = [
    ({"x": ReadOnly("f8")}, r"1 \(x\) must be a pointer to const float64"),
    ({"x": ReadOnly("i4")}, r"1 \(x\) must be a pointer to const int32"),
    ({"x": WriteOnly("f4")}, r"1 \(x\) must be a pointer to non-const"),
    ({"y": ReadOnly("f4")}, r"2 \(y\) must be a pointer to const"),
    ({"x": "f4"}, r"1 \(x\) must be float32"),
    ({"n": Length("y", dtype="i8")}, r"3 \(n\) must be int64"),
    ({"a": "i4"}, r"4 \(a\) must be int32"),
    ({"a": ReadWrite("f4")}, r"4 \(a\) must be a pointer"),
    ({"more": "f4"}, "must have 5 parameters"),
]


@dataclass(frozen=True)
class Language:
    kind: type
    macros: dict
    choice: dict
    device: str
    """Of the arrays that it is given."""

    def __call__(self, source, name, parameters, macros=None, **options):
        macros = self.macros | (macros or {})
        return self.kind(source, name, parameters, macros=macros, **self.choice, **options)

    def array(self, values):
        if self.device == "cpu":
            return np.array(values)
        import cupy

        return cupy.array(values)

    def lazy(self, values, chunks):
        return da.from_array(self.array(values), chunks, asarray=False)

    def host(self, array):
        array = array.compute() if isinstance(array, da.Array) else array
        assert type(array) is type(self.array([0]))
        return ga.to_numpy(array)

    def axpy(self):
        return self(AXPY, "axpy", AXPY_TAKES, size="n")

    def correlate(self):
        return self(CORRELATE, "correlate", CORRELATE_TAKES, size=("w", "h"), group=(8, 4))


LANGUAGES = {
    "pocl": Language(OpenCLKernel, OPENCL, {"platform": "portable"}, "cpu"),
    "cuda": Language(CudaKernel, CUDA, {}, "cuda"),
    "cuda-numpy": Language(CudaKernel, CUDA, {}, "cpu"),
    "nvidia-opencl-cupy": Language(OpenCLKernel, OPENCL, {"platform": "nvidia"}, "cuda"),
}


def compile_log(kernel, sliced=False):
    """What NVRTC says, with the options that CuPy adds."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    text = full_text(kernel._program, sliced)
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    nvrtc.nvrtcAddNameExpression(program, kernel._program.name.encode())
    options = [*COMPILE_OPTIONS, "-arch=sm_90", "--device-as-default-execution-space"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    return log.decode().strip("\0\n ") or ("" if status == 0 else repr(status))
