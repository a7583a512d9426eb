"""Builds an OpenCL kernel, once in each process, and holds it to its declared parameters."""

import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.kernels.grid import Extent
from gpuarrays.kernels.opencl_devices import check_driver, opencl
from gpuarrays.kernels.parameters import Array, element_of, expectation
from gpuarrays.kernels.program import Program, reported
from gpuarrays.kernels.source import own_text

_BUILDS = 256
"""A build keeps its context alive, and a user's contexts may come and go."""
_THREADS = 256
_SEES_SLICES = re.compile(r"\bget_(global_(size|offset|linear_id)|num_groups|group_id)\b")

_INTEGERS = {"char": 1, "short": 2, "int": 4, "long": 8}
_SCALARS = (
    {name: ("i", size) for name, size in _INTEGERS.items()}
    | {f"u{name}": ("u", size) for name, size in _INTEGERS.items()}
    | {"half": ("f", 2), "float": ("f", 4), "double": ("f", 8)}
)
_NUMBERS = {
    f"{name}{width}": number for name, number in _SCALARS.items() for width in ("", 2, 3, 4, 8, 16)
}
_EXTENSIONS = {("f", 2): "cl_khr_fp16", ("f", 8): "cl_khr_fp64"}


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
    if faults := list(_disagreements(function, program, device)):
        raise program.does_not_build(device.name, "\n".join(faults))
    return Build(function, device)


def _disagreements(function: Any, program: Program, device: Any) -> Iterator[str]:
    if function.num_args != (count := len(program.parameters)):
        yield f"the kernel must have {count} parameters, as declared, not {function.num_args}"
        return
    cl = opencl()
    keys, spaces = cl.kernel_arg_info, cl.kernel_arg_address_qualifier
    asked = keys.ADDRESS_QUALIFIER, keys.TYPE_QUALIFIER, keys.TYPE_NAME
    try:
        found = [[function.get_arg_info(index, key) for key in asked] for index in range(count)]
    except cl.Error:  # The driver does not say. It still checks each argument's size.
        return
    types = [name.replace("unsigned ", "u").rstrip("* \0") for _, _, name in found]
    numbers = _NUMBERS | _typedefs(sorted({*types} - {*_NUMBERS}), program, function, device)
    for index, (name, parameter) in enumerate(program.parameters):
        space, qualifiers, _ = found[index]
        if isinstance(parameter, Array):
            const = space == spaces.CONSTANT or qualifiers & cl.kernel_arg_type_qualifier.CONST
            fits = space in (spaces.GLOBAL, spaces.CONSTANT) and bool(const) != parameter.writes
        else:
            fits = space == spaces.PRIVATE
        if not fits or numbers.get(types[index]) not in (None, element_of(parameter.dtype)):
            yield expectation(index, name, parameter)


def _typedefs(
    names: list[str], program: Program, function: Any, device: Any
) -> dict[str, tuple[str, int]]:
    """The numbers that these names stand for. Drivers give only the name, so ask the compiler.

    Each answer is the group size of an empty kernel, which can be read without running it.
    """
    if not names:
        return {}
    cl = opencl()
    known = [
        n for n, number in _NUMBERS.items() if _EXTENSIONS.get(number, "") in device.extensions
    ]
    text = program.text + "".join(f"#undef {name}\n" for name in known)
    for index, name in enumerate(names):
        terms = (f"{n} * __builtin_types_compatible_p({name}, {t})" for n, t in enumerate(known, 1))
        group = f"reqd_work_group_size(1 + {' + '.join(terms)}, 1, 1)"
        text += f"__kernel __attribute__(({group})) void ga_type_{index}(void) {{}}\n"
    key = cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE
    try:
        whole = cl.Program(function.context, text)
        whole.build([*program.options, "-w"], [device], cache_dir=False)
        kernels = (cl.Kernel(whole, f"ga_type_{index}") for index in range(len(names)))
        sizes = [kernel.get_work_group_info(key, device)[0] for kernel in kernels]
    except cl.Error:  # The question is in Clang's dialect.
        return {}
    return {name: _NUMBERS[known[n - 2]] for name, n in zip(names, sizes, strict=True) if n > 1}
