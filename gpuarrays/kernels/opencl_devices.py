"""Finding and choosing OpenCL devices."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpuarrays._util.optional import require
from gpuarrays._util.process import per_process
from gpuarrays.errors import ArgumentError, DeviceError
from gpuarrays.kernels.reports import DeviceReport

Choice = int | str | None

_REMEDY = "for a driver that runs on the CPU, install Debian's PoCL: apt install pocl-opencl-icd"

_first_user: int | None = None
"""The process that started the drivers. Unlike other state, this has to outlast a fork."""


def opencl() -> Any:
    """PyOpenCL, for a caller that is about to use a driver."""
    global _first_user
    module = require("pyopencl", "'gpuarrays[opencl]'")
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        # PoCL would wait for ever on its parent's threads.
        raise DeviceError(
            "OpenCL was in use before this process was forked, and does not survive that; "
            "start processes with the 'spawn' method"
        )
    return module


def as_choice(name: str, value: Any) -> Choice:
    if value is None or isinstance(value, str) or (type(value) is int and value >= 0):
        return value
    raise ArgumentError(f"{name} must be an index or part of a name, not {value!r}")


def all_devices() -> list[Any]:
    return [device for platform in _platforms() for device in _devices_of(platform)]


def queue_for(platform: Choice, device: Choice) -> Any:
    """This process's queue on a device. Only if neither is given does PYOPENCL_CTX count."""
    setting = os.environ.get("PYOPENCL_CTX", "") if platform is device is None else ""
    return _chosen_queue(platform, device, setting)


@per_process()
def _chosen_queue(platform: Choice, device: Choice, setting: str) -> Any:
    asked = f"PYOPENCL_CTX={setting!r}" if setting else f"{platform=}, {device=}"
    if setting:
        first, _, second = setting.partition(":")
        platform, device = _from_text(first), _from_text(second.split(",")[0])
    platforms = _matching(_platforms(), platform)
    if devices := [each for one in platforms for each in _matching(_devices_of(one), device)]:
        devices.sort(key=lambda each: not each.type & opencl().device_type.GPU)
        best = next((each for each in devices if not _fault_of(each)), devices[0])
        check_driver(best)
        return _queue_on(best)
    found = [
        f"{number}:{index} is {each.name!r} on {one.name!r}"
        for number, one in enumerate(_platforms())
        for index, each in enumerate(_devices_of(one))
    ]
    if not found:
        raise DeviceError(f"there is no OpenCL device; {_REMEDY}")
    raise DeviceError(f"no OpenCL device answers to {asked}; {'; '.join(found)}")


def check_driver(device: Any) -> None:
    if fault := _fault_of(device):
        raise DeviceError(
            f"the OpenCL driver of {device.name} cannot build an empty kernel ({fault}); {_REMEDY}"
        )


@per_process()
def _fault_of(device: Any) -> str | None:
    """The PoCL on PyPI lists processors that its compiler does not know, such as AMD's Zen 5."""
    cl = opencl()
    try:
        cl.Program(_queue_on(device).context, "kernel void empty(void) {}").build(cache_dir=False)
    except cl.Error as error:
        lines = str(error).splitlines()
        return next((line for line in lines if "error" in line), lines[0])
    return None


@per_process()
def _queue_on(device: Any) -> Any:
    """However a device was named it has one context, so that kernels can share arrays."""
    return opencl().CommandQueue(opencl().Context([device]))


def _from_text(text: str) -> Choice:
    """Nothing means the first, as in PyOpenCL. A long number is a name, such as 4090."""
    text = text.strip() or "0"
    return int(text) if text.isdecimal() and len(text) < 3 else text


def _matching(items: Sequence[Any], choice: Choice) -> Sequence[Any]:
    if isinstance(choice, int):
        return items[choice : choice + 1]
    # One of Intel's platforms has the whole name of another in its own.
    named = [each for each in items if each.name == choice]
    return named or [each for each in items if (choice or "").lower() in each.name.lower()]


def _platforms() -> list[Any]:
    with suppress(opencl().Error):  # That is how the loader says that there are none.
        return list(opencl().get_platforms())
    return []


def _devices_of(platform: Any) -> list[Any]:
    with suppress(opencl().Error):
        return list(platform.get_devices())
    return []


def describe(device: Any) -> DeviceReport:
    types, siblings = opencl().device_type, _devices_of(device.platform)
    whole = device
    while whole not in siblings:
        whole = whole.parent_device
    return DeviceReport(
        platform=device.platform.name,
        index=siblings.index(whole),
        name=device.name,
        version=device.version,
        kind="gpu" if device.type & types.GPU else "cpu" if device.type & types.CPU else "other",
        compute_units=device.max_compute_units,
        memory_bytes=device.global_mem_size,
        shared_bytes=device.local_mem_size,
        max_group=device.max_work_group_size,
        float64="cl_khr_fp64" in device.extensions,
    )
