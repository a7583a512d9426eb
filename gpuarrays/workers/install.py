"""Installs the handling of CuPy blocks on the dask workers of this process, whoever started them.

That happens when a client opens a slide, and when one of our tasks or a block arrives. So a
cluster needs no set-up, and nothing is left on its scheduler. docs/architecture.md says why
distributed's public hooks do not serve.
"""

import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from dask.sizeof import sizeof

from gpuarrays._util.optional import internal, loaded
from gpuarrays.errors import MissingLibraryError
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.runtime.memory import bytes_for_results, spill_when_full
from gpuarrays.workers.local import local_workers
from gpuarrays.workers.serialize import SENDING, STORING, HostCopy
from gpuarrays.workers.spill import DeviceBuffer
from gpuarrays.workers.supervise import supervise

_SERIALISING = ("tcp", "tls", "ws")
"""The other protocols hand CuPy arrays over as they are."""
_PATCHED = (
    *("memory_manager.data", "state.data", "metrics", "executor.submit"),
    *("handlers.get_data", "handlers.gather", "gather_dep"),
)
_READ_BY_SUPERVISE = (
    "RunTaskSuccess.__annotations__.result",
    "RunTaskFailure.__annotations__.actual_exception",
    "RunTaskFailure.__annotations__.exception",
    "RunTaskFailure.__annotations__.exception_text",
)

_lock = threading.Lock()


def install() -> None:
    """Once that is done, or where there is no worker, this costs next to nothing."""
    if loaded("distributed"):
        from distributed.protocol import dask_serialize

        # Its own serialiser imports rmm or numba, and fails without trying pickle if it cannot.
        dask_serialize.register_lazy("cupy", lambda: None)
    for worker in local_workers():
        if not isinstance(worker.data, DeviceBuffer) and not why_no_gpu():
            with _lock:
                if not isinstance(worker.data, DeviceBuffer):
                    _install_on(worker)


def install_while_unpickling() -> None:
    """An error would break the worker's connection here, so it is left for a task to raise."""
    with suppress(MissingLibraryError):
        install()


def _install_on(worker: Any) -> None:
    """It changes nothing unless it can change everything."""
    for path in _PATCHED:
        internal("distributed", worker, path)
    for path in _READ_BY_SUPERVISE:
        internal("distributed", sys.modules["distributed.worker"], path)
    spill_when_full(_spill_results)
    # dask-cuda's device_memory_limit holds too.
    theirs = getattr(getattr(worker.data, "device_buffer", None), "n", math.inf)
    buffer = DeviceBuffer(worker.data, lambda: min(bytes_for_results(), theirs), _Transfer)
    worker.memory_manager.data = worker.state.data = buffer
    worker.metrics["gpu_results_bytes"] = lambda _: buffer.device_bytes
    worker.executor.submit = partial(worker.executor.submit, supervise)
    if worker.address.startswith(_SERIALISING):
        worker.handlers["get_data"] = SENDING.during(worker.handlers["get_data"])
        worker.handlers["gather"] = STORING.during(worker.handlers["gather"])
        worker.gather_dep = STORING.during(worker.gather_dep)


def _spill_results(crowded: Callable[[], bool]) -> None:
    for worker in local_workers():
        if isinstance(worker.data, DeviceBuffer):
            worker.data.spill_while(crowded)


@dataclass(frozen=True)
class _Transfer:
    """Unpickles as its value: with CuPy arrays where there is a GPU, and else with NumPy's."""

    value: object

    def __reduce__(self) -> tuple[Any, ...]:
        value = self.value
        return _receive, (value if isinstance(value, HostCopy) else HostCopy.of(value),)

    def __sizeof__(self) -> int:
        return int(sizeof(self.value))


def _receive(copy: HostCopy) -> object:
    if STORING:
        return copy  # The GPU may be full, and distributed does not recover from an error here.
    if why_no_gpu():
        return copy.on_host()
    # This worker may never run a task of ours, and yet have to pass the value on.
    install_while_unpickling()
    return copy.on_device()
