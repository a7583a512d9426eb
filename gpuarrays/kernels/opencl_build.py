"""Builds an OpenCL kernel, once in each process."""

import re
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.kernels.grid import Extent
from gpuarrays.kernels.opencl_devices import check_driver, opencl
from gpuarrays.kernels.opencl_signature import disagreements
from gpuarrays.kernels.program import Program, reported
from gpuarrays.kernels.source import own_text

_BUILDS = 256
"""A build keeps its context alive, and a user's contexts may come and go."""
_THREADS = 256
_SEES_SLICES = re.compile(r"\bget_(global_(size|offset|linear_id)|num_groups|group_id)\b")


class Build:
    def __init__(self, function: Any, device: Any) -> None:
        self._function, self._device = function, device
        self.lock = threading.Lock()
        """To be held for `run`. OpenCL keeps a launch's arguments in the kernel object."""

    def info(self, name: str) -> Any:
        key = getattr(opencl().kernel_work_group_info, name)
        return self._function.get_work_group_info(key, self._device)

    def group_for(self, threads: Extent) -> Extent:
        """The one that the source requires, or else one that needs no check of bounds."""
        if any(required := self.info("COMPILE_WORK_GROUP_SIZE")):
            return tuple(required[: len(threads)])
        room, group = min(_THREADS, self.info("WORK_GROUP_SIZE")), []
        for count, most in zip(threads, self._device.max_work_item_sizes, strict=False):
            group.append(max(n for n in range(1, min(room, most) + 1) if count % n == 0))
            room //= group[-1]
        return tuple(group)

    def run(
        self, queue: Any, arguments: Sequence[Any], group: Extent, first: Extent, groups: Extent
    ) -> None:
        for index, value in enumerate(arguments):
            self._function.set_arg(index, value)
        offset, size = (tuple(np.multiply(each, group).tolist()) for each in (first, groups))
        opencl().enqueue_nd_range_kernel(queue, self._function, size, group, offset).wait()


def for_slices(program: Program, threads: Extent) -> Program:
    """The same program, unless it asks for something that a slice would answer wrongly."""
    if not _SEES_SLICES.search(program.text):
        return program
    sizes = zip("XYZ", (*threads, 1, 1), strict=False)
    macros = "".join(f"#define GA_SIZE_{axis} {count}UL\n" for axis, count in sizes)
    return replace(program, text=macros + own_text("slice.cl") + program.text)


@per_process(_BUILDS)
def built(program: Program, context: Any, device: Any) -> Build:
    cl = opencl()
    check_driver(device)  # The queue may be the user's, whose source must not take the blame.
    options = ["-cl-kernel-arg-info", *program.options]
    with reported(program.does_not_build, device.name, cl.Error):
        # A binary from PyOpenCL's cache cannot describe its parameters. Drivers have caches too.
        whole = cl.Program(context, program.text).build(options, [device], cache_dir=False)
    if program.name not in (names := [name for name in whole.kernel_names.split(";") if name]):
        raise program.does_not_build(device.name, f"the source has only the kernels {names}")
    function = cl.Kernel(whole, program.name)
    if faults := list(disagreements(function, program, device)):
        raise program.does_not_build(device.name, "\n".join(faults))
    return Build(function, device)
