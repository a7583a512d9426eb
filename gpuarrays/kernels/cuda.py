"""CUDA C kernels, through CuPy."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.errors import ArgumentError
from gpuarrays.kernels.arguments import Values, is_opencl
from gpuarrays.kernels.grid import Extent, Grid, Pace
from gpuarrays.kernels.kernel import Kernel
from gpuarrays.kernels.parameters import Array, element_of, expectation
from gpuarrays.kernels.program import Program, reported
from gpuarrays.kernels.reports import DeviceReport, KernelReport
from gpuarrays.kernels.source import own_text
from gpuarrays.runtime.arrays import device_of, module_for
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.runtime.kernel import COMPILE_OPTIONS, WARP
from gpuarrays.runtime.memory import reserve

_GROUPS = {1: (256,), 2: (32, 8), 3: (32, 4, 2)}
_MOST_GROUPS = (2**31 - 1, 65535, 65535)


class CudaKernel(Kernel):
    """A CUDA C kernel, which runs on CuPy's current device and stream.

    CuPy arrays are used in place, and NumPy arrays are copied to the GPU and back.

    Parameters
    ----------
    source, parameters, size, group, macros, include_dirs, options
        As for `Kernel`.
    name
        The function's name. It need not be ``extern "C"``, and may be such as ``"blur<float>"``.

    Examples
    --------
    >>> code = '''__global__ void scale(float* values, int n, float gain) {
    ...     int i = blockIdx.x * blockDim.x + threadIdx.x;
    ...     if (i < n) values[i] *= gain;
    ... }'''
    >>> parameters = {"values": ReadWrite("float32"), "n": Length("values"), "gain": "float32"}
    >>> CudaKernel(code, "scale", parameters, size="n").launch(values, 2.0)
    """

    _blocks = "cuda"

    def report(self) -> KernelReport:
        gpu = _current_gpu()
        function, _ = _built(self._program, False, gpu)
        return KernelReport(
            name=self._program.name,
            device=_describe(gpu),
            max_group=function.max_threads_per_block,
            group_multiple=WARP,
            shared_bytes=function.shared_size_bytes,
            private_bytes=function.local_size_bytes,
            registers=function.num_regs,
        )

    @staticmethod
    def devices() -> list[DeviceReport]:
        count = 0 if why_no_gpu() else module_for("cuda").cuda.runtime.getDeviceCount()
        return [_describe(gpu) for gpu in range(count)]

    def _run(self, values: Values, threads: Extent, pace: Pace | None) -> None:
        if foreign := [name for name, value in values.items() if is_opencl(value)]:
            raise ArgumentError(f"{foreign[0]} is a PyOpenCL array, which CUDA cannot use")
        cupy, gpu = module_for("cuda"), _current_gpu()
        for name, value in values.items():
            if device_of(value) == "cuda" and value.device.id != gpu:
                raise ArgumentError(f"{name} is on GPU {value.device.id}, but {gpu} is current")
        on_host = {
            name: each
            for name, each in self._parameters.items()
            if isinstance(each, Array) and device_of(values[name]) == "cpu"
        }
        grid = Grid(threads, self._group or _GROUPS[len(threads)], _MOST_GROUPS)
        staged = sum(values[name].nbytes for name in on_host)
        with reserve("cuda", staged) if staged else nullcontext():
            copies = {
                name: cupy.asarray(values[name])
                if each.reads
                else cupy.zeros(values[name].shape, each.dtype)
                for name, each in on_host.items()
            }
            self._run_in_place(tuple((values | copies).values()), grid, pace, gpu)
            for name, each in on_host.items():
                if each.writes:
                    copies[name].get(out=np.asarray(values[name]))

    def _run_in_place(
        self, arguments: Sequence[Any], grid: Grid, pace: Pace | None, gpu: int
    ) -> None:
        cuda, device = module_for("cuda").cuda, _describe(gpu)
        if grid.too_long:
            pace = pace or Pace(math.inf, None)
        function, place = _built(self._program, pace is not None, gpu)
        if math.prod(grid.group) > (most := function.max_threads_per_block):
            reason = f"group={grid.group} has more than the {most} threads that it can take"
            raise self._program.failed(device.name, reason)

        def run(groups: Extent) -> None:
            faults = cuda.driver.CUDADriverError, cuda.runtime.CUDARuntimeError
            with reported(self._program.failed, device.name, *faults):
                function(groups, grid.group, arguments)
                cuda.get_current_stream().synchronize()

        def run_slice(first: Extent, groups: Extent) -> float:
            with _one_slice_at_a_time():
                place.set(np.array([*(*first, 0, 0)[:3], *(*grid.groups, 1, 1)[:3]], np.uint32))
                cuda.get_current_stream().synchronize()  # Earlier work is not the slice's time.
                start = time.perf_counter()
                run(groups)
                return time.perf_counter() - start

        if pace:
            grid.run_in_slices(run_slice, pace, device.compute_units)
        else:
            run(grid.groups)


def _current_gpu() -> int:
    runtime = module_for("cuda").cuda.runtime
    gpu: int = runtime.getDevice()
    runtime.setDevice(gpu)  # A new thread has no context yet, and the driver's calls need one.
    return gpu


def full_text(program: Program, sliced: bool) -> str:
    """The source, between what shows it the whole grid and what checks its parameters."""
    count = len(program.parameters)
    checks = {f"ga_count == {count}": f"the kernel must have {count} parameters, as declared"}
    for index, (name, each) in enumerate(program.parameters):
        test, last = "ga_scalar", each.dtype.itemsize
        if isinstance(each, Array):
            test, last = "ga_array", int(each.writes)
        kind, size = element_of(each.dtype)
        checks[f"ga_at<{index}>::{test}({kind!r}, {size}, {last})"] = expectation(index, name, each)
    return "".join(
        [
            *map(own_text, ["signature.cuh", *["slice.cuh"] * sliced]),
            program.text,
            '#line 1 "parameters"\n',
            f"using ga_kernel = decltype(ga_parameters_of({program.name}));\n",
            *(f'static_assert(ga_kernel::{test}, "{text}");\n' for test, text in checks.items()),
        ]
    )


@per_process()
def _built(program: Program, sliced: bool, gpu: int) -> tuple[Any, Any]:
    """The function, and if it is for slices, the array that tells it its place."""
    cupy = module_for("cuda")
    standard = any(option.lstrip("-").startswith("std") for option in program.options)
    module = cupy.RawModule(
        code=full_text(program, sliced),
        options=program.options if standard else COMPILE_OPTIONS + program.options,
        name_expressions=(program.name,),
    )
    faults = cupy.cuda.compiler.CompileException, cupy.cuda.driver.CUDADriverError
    with reported(program.does_not_build, _describe(gpu).name, *faults):
        function = module.get_function(program.name)
    place = cupy.ndarray((6,), np.uint32, module.get_global("ga_slice")) if sliced else None
    return function, place


@per_process()
def _one_slice_at_a_time() -> threading.Lock:
    """All threads tell a kernel its place through the same constant memory."""
    return threading.Lock()


@per_process()
def _describe(gpu: int) -> DeviceReport:
    properties = module_for("cuda").cuda.runtime.getDeviceProperties(gpu)
    return DeviceReport(
        platform="CUDA",
        index=gpu,
        name=properties["name"].decode(),
        version=f"{properties['major']}.{properties['minor']}",
        kind="gpu",
        compute_units=properties["multiProcessorCount"],
        memory_bytes=properties["totalGlobalMem"],
        shared_bytes=properties["sharedMemPerBlock"],
        max_group=properties["maxThreadsPerBlock"],
        float64=True,
    )
