"""Which GPUs this process may use, and CuPy to use them with.

The GPUs are found through NVML. Asking CUDA would initialise it, and then a forked child could not.
"""

import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from gpuarrays._util.optional import internal
from gpuarrays._util.process import per_process
from gpuarrays.errors import DeviceError

_BY_UUID = ("GPU-", "MIG-")


@dataclass(frozen=True)
class Gpu:
    id: str
    """The value of ``CUDA_VISIBLE_DEVICES`` that selects it."""
    uuid: str
    name: str
    memory: int
    mig: tuple[str, int, int] | None = None
    """For a MIG instance: its GPU's UUID, and the numbers of its GPU and compute instances."""

    def answers_to(self, entry: str) -> bool:
        """A UUID may be cut short. Drivers before 470 knew only the longer MIG name."""
        if self.mig and entry == "MIG-{}/{}/{}".format(*self.mig):
            return True
        return self.uuid.startswith(entry) if entry.startswith(_BY_UUID) else entry == self.id


def visible_gpus() -> list[Gpu]:
    return select(_installed()[0], os.environ.get("CUDA_VISIBLE_DEVICES"))


def select(installed: Sequence[Gpu], visible: str | None) -> list[Gpu]:
    """Apply ``CUDA_VISIBLE_DEVICES``. A GPU that is split stands for its MIG instances."""
    whole = [gpu for gpu in installed if not gpu.mig]
    chosen: dict[str, Gpu] = {}
    for gpu in whole if visible is None else _named(installed, visible):
        parts = [part for part in installed if part.mig and part.mig[0] == gpu.uuid]
        for each in parts or [gpu]:
            chosen.setdefault(each.uuid, each)
    return list(chosen.values())


def _named(installed: Sequence[Gpu], visible: str) -> Iterator[Gpu]:
    """As in CUDA, the list ends at the first unknown entry."""
    for entry in map(str.strip, visible.split(",")):
        found = [gpu for gpu in installed if gpu.answers_to(entry)]
        if len(found) != 1:
            return
        yield replace(found[0], id=found[0].uuid) if entry.startswith(_BY_UUID) else found[0]


def why_no_gpu() -> str | None:
    """Why this process cannot use a GPU, or None if it can."""
    if not sys.modules.get("cupy") and not _has_cupy():
        return "CuPy is not installed; for an NVIDIA GPU, install the cuda12 or cuda13 extra"
    installed, problem = _installed()
    if not installed:
        return problem
    if not visible_gpus():
        return f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} names no GPU here"
    return None


def require_gpu() -> None:
    if reason := why_no_gpu():
        raise DeviceError(f"device 'cuda' cannot be used on {os.uname().nodename}: {reason}")


@per_process()
def load_cupy() -> ModuleType:
    """CuPy, made to compile each kernel once.

    Left alone, every dask thread that needs a new kernel compiles it again. Behind a lock for each
    source, all but the first find it in the disk cache. CuPy has no hook for this, so its private
    function is wrapped.
    """
    cupy, locks = importlib.import_module("cupy"), dict[int, threading.RLock]()
    compile_module = internal("cupy", cupy, "cuda.compiler._compile_module_with_cache")

    def compile_once(source: str, *args: Any, **kwargs: Any) -> Any:
        with locks.setdefault(hash(source), threading.RLock()):
            return compile_module(source, *args, **kwargs)

    cupy.cuda.compiler._compile_module_with_cache = compile_once
    return cupy


@per_process()
def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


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

    def describe_part(handle: object, whole: Gpu) -> Gpu:
        gpu_instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
        compute_instance = pynvml.nvmlDeviceGetComputeInstanceId(handle)
        return replace(describe(handle), mig=(whole.uuid, gpu_instance, compute_instance))

    gpus = []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus.append(whole := describe(handle, index))
            gpus.extend(describe_part(part, whole) for part in _mig_instances(handle))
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
