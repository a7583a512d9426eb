"""OpenCL C kernels, through PyOpenCL."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.kernels.arguments import Values, is_opencl
from gpuarrays.kernels.grid import Extent, Grid, Pace
from gpuarrays.kernels.kernel import Kernel, SizeLike
from gpuarrays.kernels.opencl_build import built, for_slices
from gpuarrays.kernels.opencl_devices import all_devices, as_choice, describe, opencl, queue_for
from gpuarrays.kernels.parameters import Array, arrays_among
from gpuarrays.kernels.program import reported
from gpuarrays.kernels.reports import DeviceReport, KernelReport
from gpuarrays.kernels.source import PathLike
from gpuarrays.runtime.arrays import device_of, finish, to_host


class OpenCLKernel(Kernel):
    """An OpenCL C kernel.

    PyOpenCL arrays are used in place, and NumPy arrays are copied to the device and back. CuPy
    arrays go through the host each way, even on one GPU.

    Parameters
    ----------
    source, name, parameters, size, group, macros, include_dirs, options
        As for `Kernel`.
    platform, device
        Each an index or part of a name; a device's index is that on its platform. Of the devices
        that match and whose driver works, the first GPU is taken, or else the first of any kind.
        Without either, ``PYOPENCL_CTX`` is read where the kernel runs.
    queue
        A ``pyopencl.CommandQueue`` to use instead. It cannot be pickled, so workers get a queue of
        their own on the same platform and device.

    Examples
    --------
    >>> code = '''kernel void scale(global float* values, float gain) {
    ...     values[get_global_id(0)] *= gain;
    ... }'''
    >>> parameters = {"values": ReadWrite("float32"), "gain": "float32"}
    >>> OpenCLKernel(code, "scale", parameters, size=Length("values")).launch(values, 2.0)
    """

    _blocks = "cpu"

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        name: str,
        parameters: Mapping[str, Any],
        *,
        size: SizeLike | None = None,
        group: int | Sequence[int] | None = None,
        macros: Mapping[str, Any] | None = None,
        include_dirs: PathLike | Sequence[PathLike] = (),
        options: Sequence[str] = (),
        platform: int | str | None = None,
        device: int | str | None = None,
        queue: Any = None,
    ) -> None:
        super().__init__(
            source,
            name,
            parameters,
            size=size,
            group=group,
            macros=macros,
            include_dirs=include_dirs,
            options=options,
        )
        if queue is not None:
            if not isinstance(queue, opencl().CommandQueue):
                raise ArgumentError(f"queue must be a CommandQueue, not {type(queue).__name__}")
            if platform is not None or device is not None:
                raise ArgumentError("give either a queue, or a platform and a device")
            platform, device = queue.device.platform.name, describe(queue.device).index
        self._choice = as_choice("platform", platform), as_choice("device", device)
        self._queue = queue

    @property
    def queue(self) -> Any:
        """The ``pyopencl.CommandQueue`` that the kernel runs on in this process."""
        return queue_for(*self._choice) if self._queue is None else self._queue

    def report(self) -> KernelReport:
        queue = self.queue
        build = built(self._program, queue.context, queue.device)
        return KernelReport(
            name=self._program.name,
            device=describe(queue.device),
            max_group=build.info("WORK_GROUP_SIZE"),
            group_multiple=build.info("PREFERRED_WORK_GROUP_SIZE_MULTIPLE"),
            shared_bytes=build.info("LOCAL_MEM_SIZE"),
            private_bytes=build.info("PRIVATE_MEM_SIZE"),
            registers=None,
        )

    @staticmethod
    def devices() -> list[DeviceReport]:
        return [describe(device) for device in all_devices()]

    def _run(self, values: Values, threads: Extent, pace: Pace | None) -> None:
        cl, queue = opencl(), self.queue
        arrays = arrays_among(self._parameters)
        with reported(self._program.failed, queue.device.name, cl.Error):
            buffers = {name: _buffer(queue, name, a, values[name]) for name, a in arrays.items()}
            queue.finish()  # It may run its commands out of order.
            self._run_in_place(queue, tuple((values | buffers).values()), threads, pace)
            for name, each in arrays.items():
                if each.writes and values[name].size and not is_opencl(values[name]):
                    _copy_back(queue, buffers[name], values[name])

    def _run_in_place(
        self, queue: Any, arguments: Sequence[Any], threads: Extent, pace: Pace | None
    ) -> None:
        build = built(self._program, queue.context, device := queue.device)
        grid = Grid(threads, self._group or build.group_for(threads))
        if math.prod(grid.group) > (most := device.max_work_group_size):
            reason = f"group={grid.group} has more than the {most} threads that it can take"
            raise self._program.failed(device.name, reason)
        if pace:
            rounded = tuple(np.multiply(grid.groups, grid.group).tolist())
            build = built(for_slices(self._program, rounded), queue.context, device)

        def run(first: Extent, groups: Extent) -> float:
            with build.lock:
                start = time.perf_counter()
                build.run(queue, arguments, grid.group, first, groups)
                return time.perf_counter() - start

        if pace:
            grid.run_in_slices(run, pace, device.max_compute_units)
        else:
            run((0,) * len(threads), grid.groups)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_queue": None}

    def __dask_tokenize__(self) -> object:
        return super().__dask_tokenize__(), self._choice


def _buffer(queue: Any, name: str, parameter: Array, array: Any) -> Any:
    """The array's own memory if that is OpenCL's, and else new memory."""
    cl = opencl()
    if not array.size:
        return None
    if is_opencl(array):
        return _own_buffer(queue, name, array)
    flags = cl.mem_flags.READ_WRITE if parameter.writes else cl.mem_flags.READ_ONLY
    if parameter.reads:
        return cl.Buffer(queue.context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=to_host(array))
    buffer = cl.Buffer(queue.context, flags, array.nbytes)
    # What a kernel leaves out must not come back as some earlier buffer's contents.
    cl.enqueue_fill_buffer(queue, buffer, np.uint8(0), 0, array.nbytes)
    return buffer


def _own_buffer(queue: Any, name: str, array: Any) -> Any:
    if array.context != queue.context:
        raise ArgumentError(
            f"{name} belongs to another OpenCL context; make it on kernel.queue, or make the "
            "kernel with queue="
        )
    array.finish()
    if array.queue is not None:
        array.queue.finish()  # Not every library that writes to an array leaves an event on it.
    if not array.offset:
        return array.base_data
    alignment = queue.device.mem_base_addr_align // 8
    if array.offset % alignment or not hasattr(array.base_data, "get_sub_region"):
        raise ArgumentError(
            f"{name} starts {array.offset} bytes into its memory, and OpenCL can only cut a plain "
            f"buffer at multiples of {alignment}; pass a copy"
        )
    return array.base_data.get_sub_region(array.offset, array.nbytes)


def _copy_back(queue: Any, buffer: Any, array: Any) -> None:
    host = np.empty(array.shape, array.dtype) if device_of(array) == "cuda" else array
    opencl().enqueue_copy(queue, host, buffer)
    if host is not array:
        array.set(host)
        finish(array)
