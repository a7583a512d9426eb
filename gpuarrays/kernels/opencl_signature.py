"""Holds an OpenCL kernel to its declared parameters."""

from collections.abc import Iterator
from typing import Any

from gpuarrays.kernels.opencl_devices import opencl
from gpuarrays.kernels.parameters import Array, element_of, expectation
from gpuarrays.kernels.program import Program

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


def disagreements(function: Any, program: Program, device: Any) -> Iterator[str]:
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
