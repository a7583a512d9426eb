"""Which GPUs this process may use.

The answer comes from NVML. Asking CUDA would initialise it, and then a forked child could not.
"""

import importlib.util
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gpuarrays.errors import DeviceError
from gpuarrays.model import Device
from gpuarrays.runtime.process import per_process
from gpuarrays.runtime.settings import choice, fall_back


@dataclass(frozen=True)
class Gpu:
    id: str
    """The value of ``CUDA_VISIBLE_DEVICES`` that selects it."""
    uuid: str
    name: str
    memory: int


def visible_gpus() -> list[Gpu]:
    return select(_installed()[0], os.environ.get("CUDA_VISIBLE_DEVICES"))


def select(installed: Sequence[Gpu], visible: str | None) -> list[Gpu]:
    """Apply ``CUDA_VISIBLE_DEVICES`` as CUDA does: the list ends at the first unknown entry."""
    if visible is None:
        return [gpu for gpu in installed if not gpu.id.startswith("MIG-")]
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        by_uuid = entry.startswith(("GPU-", "MIG-"))
        found = [g for g in installed if (g.uuid.startswith(entry) if by_uuid else g.id == entry)]
        if not found:
            break
        chosen.append(replace(found[0], id=found[0].uuid) if by_uuid else found[0])
    return chosen


def why_no_gpu() -> str | None:
    """Why this process cannot use a GPU, or None if it can."""
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed; install the cuda12 or cuda13 extra"
    installed, problem = _installed()
    if not installed:
        return problem
    if not visible_gpus():
        return f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} names no GPU here"
    return None


def require_gpu() -> None:
    if reason := why_no_gpu():
        raise DeviceError(f"device 'cuda' cannot be used on {os.uname().nodename}: {reason}")


def settle(device: str) -> Device:
    """Turn "auto" into a device. "cuda" stands even with no GPU here: workers may have one."""
    choice("device", device, ("auto", "cuda", "cpu"))
    if device == "auto" and (reason := why_no_gpu()):
        fall_back("device", f"using the CPU because {reason}")
        return "cpu"
    return "cpu" if device == "cpu" else "cuda"


@per_process()
def _installed() -> tuple[list[Gpu], str]:
    """The machine's GPUs and MIG instances, and what to say if there are none."""
    try:
        import pynvml
    except ImportError:
        return [], "nvidia-ml-py is not installed; install the cuda12 or cuda13 extra"
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return [], f"no NVIDIA driver answers ({error})"

    def describe(handle: object, index: int | None = None) -> Gpu:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
        except pynvml.NVMLError:  # Shares the host's memory, or is split into MIG instances.
            memory = 0
        name = pynvml.nvmlDeviceGetName(handle)
        return Gpu(uuid if index is None else str(index), uuid, name, memory)

    gpus = []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus.append(describe(handle, index))
            gpus.extend(map(describe, _mig_instances(handle)))
    except pynvml.NVMLError as error:
        return gpus, f"the NVIDIA driver cannot list its GPUs ({error})"
    finally:
        pynvml.nvmlShutdown()
    return gpus, "the NVIDIA driver lists no GPU"


def _mig_instances(handle: object) -> list[object]:
    import pynvml

    instances = []
    with suppress(pynvml.NVMLError):
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError):
                instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
    return instances
