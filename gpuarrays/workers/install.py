"""Equips the dask workers of this process for CuPy blocks, whoever started them.

A worker is equipped when a client opens a slide, and when one of our tasks or a block arrives. So a
cluster needs no set-up, and nothing is left on its scheduler.
"""

import math
import threading
from functools import partial
from typing import Any

from gpuarrays._util.process import local_workers
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.runtime.memory import bytes_for_results, spill_when_full
from gpuarrays.workers.serialize import SENDING, STORING, pickle_cupy_arrays
from gpuarrays.workers.spill import DeviceBuffer
from gpuarrays.workers.supervise import supervise

_SERIALISING = ("tcp", "tls", "ws")
"""The other protocols hand CuPy arrays over as they are."""

_lock = threading.Lock()


def equip() -> None:
    pickle_cupy_arrays()
    for worker in local_workers():
        if not isinstance(worker.data, DeviceBuffer) and not why_no_gpu():
            with _lock:
                if not isinstance(worker.data, DeviceBuffer):
                    _equip(worker)


def _equip(worker: Any) -> None:
    # dask-cuda's device_memory_limit holds too.
    theirs = getattr(getattr(worker.data, "device_buffer", None), "n", math.inf)
    buffer = DeviceBuffer(worker.data, lambda: min(bytes_for_results(), theirs))
    worker.memory_manager.data = worker.state.data = buffer
    worker.metrics["gpu_results_bytes"] = lambda _: buffer.device_bytes
    worker.executor.submit = partial(worker.executor.submit, supervise)
    if worker.address.startswith(_SERIALISING):
        worker.handlers["get_data"] = SENDING.on(worker.handlers["get_data"])
        worker.handlers["gather"] = STORING.on(worker.handlers["gather"])
        worker.gather_dep = STORING.on(worker.gather_dep)
    spill_when_full()
